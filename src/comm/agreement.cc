#include "comm/agreement.h"

#include <bit>
#include <limits>
#include <map>

#include "base/log.h"
#include "control/launcher.h"
#include "control/own_address.h"
#include "transport/transports.h"

namespace hccl {
namespace {

Status CheckSameSettings(const Card& first, const Card& card, int rank) {
  const auto differ = [&](const char* name, const std::string& theirs, const std::string& mine) {
    return Error(hcclInvalidUsage,
                 "%s is \"%s\" on rank 0 but \"%s\" on rank %d; set it alike on all", name, theirs,
                 mine, rank);
  };
  if (card.algorithm != first.algorithm) {
    return differ("HCCL_ALGO", first.algorithm.data(), card.algorithm.data());
  }
  if (card.reproducible != first.reproducible) {
    return differ("HCCL_REPRODUCIBLE", first.reproducible ? "1" : "0",
                  card.reproducible ? "1" : "0");
  }
  return CheckSameNetworkConfig(first.network_config, card.network_config, rank);
}

// Ranks with the same transports are alike but for their host, so it is enough to try every rank
// against the first two of each such class.
StatusOr<TransportKind> SlowestTransport(const Agreement& agreement) {
  const int ranks = static_cast<int>(agreement.transports.size());
  std::map<uint8_t, std::vector<int>> samples;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<int>& sample = samples[agreement.transports[rank]];
    if (sample.empty() || (sample.size() == 1 && !agreement.topology.SameHost(sample[0], rank))) {
      sample.push_back(rank);
    }
  }
  TransportKind slowest = TransportKind::kShm;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& [transports, sample] : samples) {
      for (const int other : sample) {
        if (other == rank) continue;
        if (agreement.TransportsBetween(rank, other) == 0) {
          return Error(hcclInvalidUsage,
                       "HCCL_TRANSPORT leaves rank %d and rank %d, on %s, no transport in common",
                       rank, other,
                       agreement.topology.SameHost(rank, other) ? "one host" : "different hosts");
        }
        slowest = std::max(slowest, agreement.TransportBetween(rank, other));
      }
    }
  }
  return slowest;
}

// What the slowest rank can draw from its host's ports, in bytes a second. A host's ranks share
// them.
int64_t RdmaRate(const std::vector<Card>& cards) {
  std::map<uint64_t, int> ranks_on;
  for (const Card& card : cards) ++ranks_on[card.location.host];
  int64_t megabits = std::numeric_limits<int64_t>::max();
  for (const Card& card : cards) {
    megabits = std::min(megabits, card.rdma_megabits / ranks_on[card.location.host]);
  }
  return megabits * 125'000;
}

}  // namespace

void WidenFor(int64_t rate, Target& target) {
  // A lent frame's credit is out for two round trips, of about 10 µs in a busy fabric.
  const auto in_flight = static_cast<size_t>(rate / 50'000);
  const auto too_narrow = [&] {
    return target.slot_bytes * target.slots * target.stripes < in_flight;
  };
  if (too_narrow()) target.slots = 16;
  while (too_narrow() && target.slot_bytes < (1 << 20)) target.slot_bytes *= 2;
}

Status CheckRdma(TransportKind kind, const Settings& settings) {
  return kind == TransportKind::kVerbs ? DescribeVerbsPorts(settings).status()
                                       : DescribeOfiProvider(settings).status();
}

StatusOr<Card> MakeCard(const Settings& settings, const Address& address,
                        const NetworkConfig& network_config) {
  Card card = {.transports = settings.AllowedTransports(),
               .reproducible = settings.reproducible,
               .network_config = network_config.digests,
               .address = address};
  for (const TransportKind kind : {TransportKind::kVerbs, TransportKind::kOfi}) {
    if ((card.transports & Bit(kind)) == 0) continue;
    const Status usable = CheckRdma(kind, settings);
    if (usable.ok()) continue;
    // The user has allowed nothing that could take its place.
    if (card.transports < 2 * Bit(kind)) {
      return WithContext(usable, FormatText("HCCL_TRANSPORT asks for %s", Name(kind)));
    }
    Log(LogLevel::kInfo, "not using %s: %s", Name(kind), usable.message());
    card.transports &= ~Bit(kind);
  }
  if ((card.transports & Bit(TransportKind::kVerbs)) != 0) {
    HCCL_ASSIGN_OR_RETURN(const std::vector<RdmaPort> ports, ListRdmaPorts(settings));
    for (const RdmaPort& port : ports) card.rdma_megabits += port.fault.empty() ? port.megabits : 0;
  }
  HCCL_ASSIGN_OR_RETURN(const std::string algorithm, ForcedAlgorithm(settings));
  algorithm.copy(card.algorithm.data(), card.algorithm.size() - 1);
  HCCL_ASSIGN_OR_RETURN(card.location, LocalLocation(HostKey(address)));
  std::tie(card.location.job_rank, card.location.job_ranks) = PlaceInJob();
  return card;
}

uint8_t Agreement::TransportsBetween(int a, int b) const {
  const uint8_t both = transports[a] & transports[b];
  return topology.SameHost(a, b) ? both : both & ~Bit(TransportKind::kShm);
}

TransportKind Agreement::TransportBetween(int a, int b) const {
  return static_cast<TransportKind>(std::countr_zero(TransportsBetween(a, b)));
}

uint8_t Agreement::TransportsOf(int rank) const {
  uint8_t kinds = 0;
  for (int peer = 0; peer < profile.ranks; ++peer) {
    if (peer != rank) kinds |= Bit(TransportBetween(rank, peer));
  }
  return kinds;
}

StatusOr<Agreement> Agree(const std::vector<Card>& cards, const NetworkConfig& network_config,
                          const Topology* parent) {
  const int ranks = static_cast<int>(cards.size());
  std::vector<Location> locations;
  std::vector<uint8_t> transports;
  std::vector<int> parent_ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    HCCL_RETURN_IF_ERROR(CheckSameSettings(cards[0], cards[rank], rank));
    locations.push_back(cards[rank].location);
    transports.push_back(cards[rank].transports);
    parent_ranks.push_back(cards[rank].parent_rank);
  }
  HCCL_ASSIGN_OR_RETURN(Fabric fabric, parent != nullptr ? parent->fabric().Part(parent_ranks)
                                                         : FabricFor(network_config, locations));
  Agreement agreement = {
      Topology(std::move(locations), std::move(fabric)), {}, std::move(transports)};
  HCCL_ASSIGN_OR_RETURN(const TransportKind slowest, SlowestTransport(agreement));
  const Settings shared = {.algorithm = cards[0].algorithm.data(),
                           .reproducible = cards[0].reproducible};
  HCCL_ASSIGN_OR_RETURN(agreement.profile,
                        MakeProfile(agreement.topology.fabric(), agreement.topology.one_host(),
                                    slowest, agreement.topology.crowded(), shared));
  // A description of the network has sized the lanes already, and the simulator follows it.
  if (slowest == TransportKind::kVerbs && !agreement.topology.fabric().HasKnownNetwork()) {
    WidenFor(RdmaRate(cards), agreement.profile.target);
  }
  for (const Card& card : cards) agreement.addresses.push_back(card.address);
  return agreement;
}

}  // namespace hccl
