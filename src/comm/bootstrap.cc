#include "comm/bootstrap.h"

#include <algorithm>

#include "control/own_address.h"

namespace hccl {

StatusOr<Bootstrap> BeginBootstrap(const BootstrapOptions& options, const Config& config) {
  Bootstrap bootstrap = {.config = config};
  Settings& settings = bootstrap.settings;
  const Status misread = ReadSettingsInto(settings);
  if (config.timeout.count() > 0) settings.timeout = config.timeout;
  SetLogLevel(settings.log_level);
  HCCL_ASSIGN_OR_RETURN(bootstrap.session,
                        Session::Open({options.rendezvous_id, options.rank, options.ranks,
                                       settings.timeout, settings.link_timeout}));
  const auto prepare = [&]() -> StatusOr<std::string> {
    HCCL_RETURN_IF_ERROR(options.fault);
    HCCL_RETURN_IF_ERROR(misread);
    HCCL_ASSIGN_OR_RETURN(bootstrap.address,
                          options.rendezvous_id.address.length() > 0
                              ? ListeningAddress(options.rendezvous_id.address, settings)
                              : options.parent->address());
    HCCL_RETURN_IF_ERROR(bootstrap.session->Listen(bootstrap.address));
    if (options.reads_network_config) {
      HCCL_ASSIGN_OR_RETURN(bootstrap.network_config, ReadNetworkConfig(settings));
    }
    HCCL_ASSIGN_OR_RETURN(PeerInfo peer_info,
                          MakePeerInfo(settings, bootstrap.address, bootstrap.network_config));
    if (options.parent != nullptr) peer_info.parent_rank = options.parent->rank();
    peer_info.engines =
        BoundsOfEngines(settings, options.ranks, peer_info.OffersRdma(),
                        options.parent != nullptr ? options.parent->settings().engines : 0);
    return BytesOf(peer_info);
  };
  bootstrap.peer_info = prepare();
  if (!bootstrap.peer_info.ok()) {
    bootstrap.peer_info =
        WithContext(bootstrap.peer_info.status(), FormatText("rank %d cannot start", options.rank));
  }
  return bootstrap;
}

NewCommunicator Assemble(Bootstrap bootstrap, int rank, const std::vector<PeerInfo>& peer_infos,
                         const Communicator* parent) {
  StatusOr<NegotiatedConfig> negotiated = Negotiate(
      peer_infos, bootstrap.network_config, parent != nullptr ? &parent->topology() : nullptr);
  if (!negotiated.ok()) {
    bootstrap.session->Run([&](Member& member) { member.Fail(negotiated.status()); });
    return negotiated.status();
  }
  const Topology& topology = negotiated->topology;
  bootstrap.settings.engines = peer_infos[rank].engines.Count(topology, rank);
  // The ranks that a split leaves out still run on this host.
  const MaySpin around = parent != nullptr ? parent->may_spin() : MaySpin{true, true};
  const MaySpin may_spin = {around.caller && topology.HasCpusFor(rank, 1),
                            around.engine &&
                                topology.HasCpusFor(rank, 1 + bootstrap.settings.engines) &&
                                topology.AffinityOf(rank).cpus.count() > 1};
  return std::make_unique<Communicator>(Communicator::Parts{
      rank, std::move(bootstrap.settings), std::move(bootstrap.config), bootstrap.address, may_spin,
      *std::move(negotiated), std::move(bootstrap.session)});
}

// A spare has no parent to take a network from, so all then look up their places in the network
// config.
NewCommunicator Assemble(Bootstrap bootstrap, const Membership& membership,
                         const Communicator* parent) {
  bootstrap.session->AdoptMembership(membership, parent != nullptr ? &parent->session() : nullptr);
  if (std::any_of(membership.members.begin(), membership.members.end(),
                  [](const MemberInfo& each) { return each.was_spare; })) {
    parent = nullptr;
  }
  std::vector<PeerInfo> peer_infos;
  for (const MemberInfo& each : membership.members) {
    absl::string_view bytes = each.peer_info;
    PeerInfo& peer_info = peer_infos.emplace_back(Take<PeerInfo>(bytes).value_or(PeerInfo{}));
    if (parent != nullptr) continue;
    peer_info.location.job_rank = each.place;
    peer_info.location.job_ranks = membership.place_count;
  }
  const int rank = bootstrap.session->contact().rank;
  return Assemble(std::move(bootstrap), rank, peer_infos, parent);
}

}  // namespace hccl
