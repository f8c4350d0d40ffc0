#include "comm/arrival.h"

#include <algorithm>

#include "control/own_address.h"

namespace hccl {

StatusOr<Arrival> Arrive(const Approach& approach, const Config& config) {
  Arrival arrival = {.config = config};
  Settings& settings = arrival.settings;
  const Status misread = ReadSettingsInto(settings);
  if (config.timeout.count() > 0) settings.timeout = config.timeout;
  SetLogLevel(settings.log_level);
  HCCL_ASSIGN_OR_RETURN(arrival.session,
                        Session::Open({approach.meeting, approach.rank, approach.ranks,
                                       settings.timeout, settings.link_timeout}));
  const auto prepare = [&]() -> StatusOr<std::string> {
    HCCL_RETURN_IF_ERROR(approach.fault);
    HCCL_RETURN_IF_ERROR(misread);
    HCCL_ASSIGN_OR_RETURN(arrival.address,
                          approach.meeting.address.length() > 0
                              ? ListeningAddress(approach.meeting.address, settings)
                              : approach.parent->address());
    HCCL_RETURN_IF_ERROR(arrival.session->Listen(arrival.address));
    if (approach.reads_network_config) {
      HCCL_ASSIGN_OR_RETURN(arrival.network_config, ReadNetworkConfig(settings));
    }
    HCCL_ASSIGN_OR_RETURN(Card card, MakeCard(settings, arrival.address, arrival.network_config));
    if (approach.parent != nullptr) card.parent_rank = approach.parent->rank();
    return BytesOf(card);
  };
  arrival.card = prepare();
  if (!arrival.card.ok()) {
    arrival.card =
        WithContext(arrival.card.status(), FormatText("rank %d cannot start", approach.rank));
  }
  return arrival;
}

NewCommunicator Assemble(Arrival arrival, int rank, const std::vector<Card>& cards,
                         const Communicator* parent) {
  StatusOr<Agreement> agreement =
      Agree(cards, arrival.network_config, parent != nullptr ? &parent->topology() : nullptr);
  if (!agreement.ok()) {
    arrival.session->Run([&](Member& member) { member.Fail(agreement.status()); });
    return agreement.status();
  }
  // The ranks that a split leaves out still run on this host.
  const Topology& topology = agreement->topology;
  const MaySpin around = parent != nullptr ? parent->may_spin() : MaySpin{true, true};
  const MaySpin may_spin = {around.caller && topology.HasCpusFor(rank, 1),
                            around.engine &&
                                topology.HasCpusFor(rank, 1 + arrival.settings.engines) &&
                                topology.AffinityOf(rank).cpus.count() > 1};
  return std::make_unique<Communicator>(Communicator::Membership{
      rank, std::move(arrival.settings), std::move(arrival.config), arrival.address, may_spin,
      *std::move(agreement), std::move(arrival.session)});
}

// A spare has no parent to take a network from, so all then look up their places in the network
// config.
NewCommunicator Assemble(Arrival arrival, const Seating& seating, const Communicator* parent) {
  arrival.session->TakeSeat(seating, parent != nullptr ? &parent->session() : nullptr);
  if (std::any_of(seating.seats.begin(), seating.seats.end(),
                  [](const Seated& each) { return each.was_spare; })) {
    parent = nullptr;
  }
  std::vector<Card> cards;
  for (const Seated& each : seating.seats) {
    absl::string_view bytes = each.card;
    Card& card = cards.emplace_back(Take<Card>(bytes).value_or(Card{}));
    if (parent != nullptr) continue;
    card.location.job_rank = each.place;
    card.location.job_ranks = seating.place_count;
  }
  const int rank = arrival.session->contact().rank;
  return Assemble(std::move(arrival), rank, cards, parent);
}

}  // namespace hccl
