#include "comm/negotiation.h"

#include <bit>
#include <limits>
#include <map>

#include "base/log.h"
#include "control/launcher.h"
#include "control/launcher_variables.h"
#include "control/own_address.h"
#include "transport/transports.h"

namespace hccl {
namespace {

Status CheckSameSettings(const PeerInfo& first, const PeerInfo& peer_info, int rank) {
  const auto differ = [&](const char* name, const std::string& theirs, const std::string& mine) {
    return Error(hcclInvalidUsage,
                 "%s is \"%s\" on rank 0 but \"%s\" on rank %d; set it alike on all", name, theirs,
                 mine, rank);
  };
  if (peer_info.algorithm != first.algorithm) {
    return differ("HCCL_ALGO", first.algorithm.data(), peer_info.algorithm.data());
  }
  if (peer_info.reproducible != first.reproducible) {
    return differ("HCCL_REPRODUCIBLE", first.reproducible ? "1" : "0",
                  peer_info.reproducible ? "1" : "0");
  }
  return CheckSameNetworkConfig(first.network_config, peer_info.network_config, rank);
}

// Ranks with the same transports are alike but for their host, so it is enough to try every rank
// against the first two of each such class.
StatusOr<TransportKind> SlowestTransport(const NegotiatedConfig& negotiated) {
  const int ranks = static_cast<int>(negotiated.transports.size());
  std::map<uint8_t, std::vector<int>> samples;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<int>& sample = samples[negotiated.transports[rank]];
    if (sample.empty() || (sample.size() == 1 && !negotiated.topology.SameHost(sample[0], rank))) {
      sample.push_back(rank);
    }
  }
  TransportKind slowest = TransportKind::kShm;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& [transports, sample] : samples) {
      for (const int other : sample) {
        if (other == rank) continue;
        if (negotiated.TransportsBetween(rank, other) == 0) {
          return Error(hcclInvalidUsage,
                       "HCCL_TRANSPORT leaves rank %d and rank %d, on %s, no transport in common",
                       rank, other,
                       negotiated.topology.SameHost(rank, other) ? "one host" : "different hosts");
        }
        slowest = std::max(slowest, negotiated.TransportBetween(rank, other));
      }
    }
  }
  return slowest;
}

// A description need not name the hosts, and its inner tiers may lie within them.
int SharedMemoryTiers(const NegotiatedConfig& negotiated) {
  const Fabric& fabric = negotiated.topology.fabric();
  for (int tier = 0; tier < std::ssize(fabric.tiers()); ++tier) {
    for (int position = 0; position < fabric.ranks(); ++position) {
      const int first = fabric.GroupAround(tier, position).begin;
      if (first != position &&
          negotiated.TransportBetween(fabric.order()[first], fabric.order()[position]) !=
              TransportKind::kShm) {
        return tier;
      }
    }
  }
  return static_cast<int>(fabric.tiers().size());
}

// What the slowest rank can draw from its host's ports, in bytes a second. A host's ranks share
// them.
int64_t RdmaRate(const std::vector<PeerInfo>& peer_infos) {
  std::map<uint64_t, int> ranks_on;
  for (const PeerInfo& peer_info : peer_infos) ++ranks_on[peer_info.location.host];
  int64_t megabits = std::numeric_limits<int64_t>::max();
  for (const PeerInfo& peer_info : peer_infos) {
    megabits = std::min(megabits, peer_info.rdma_megabits / ranks_on[peer_info.location.host]);
  }
  return megabits * 125'000;
}

// A call goes at the pace of its slowest rank, so more workers than that has engines gain nothing.
Sharing SharingOf(const std::vector<PeerInfo>& peer_infos, const Topology& topology) {
  Sharing sharing = {kMostEngines};
  for (int rank = 0; rank < std::ssize(peer_infos); ++rank) {
    sharing.workers =
        std::min<uint32_t>(sharing.workers, peer_infos[rank].engines.Count(topology, rank));
    sharing.least_bytes =
        std::max(sharing.least_bytes, LeastShareBytes(topology.AffinityOf(rank).core_cache_bytes));
  }
  return sharing;
}

}  // namespace

void WidenFor(int64_t rate, Target& target) {
  // A zero-copy frame's credit is out for two round trips, of about 10 µs in a busy fabric.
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

StatusOr<PeerInfo> MakePeerInfo(const Settings& settings, const Address& address,
                                const NetworkConfig& network_config) {
  PeerInfo peer_info = {.transports = settings.AllowedTransports(),
                        .reproducible = settings.reproducible,
                        .network_config = network_config.digests,
                        .address = address};
  for (const TransportKind kind : {TransportKind::kVerbs, TransportKind::kOfi}) {
    if ((peer_info.transports & Bit(kind)) == 0) continue;
    const Status usable = CheckRdma(kind, settings);
    if (usable.ok()) continue;
    // The user has allowed nothing that could take its place.
    if (peer_info.transports < 2 * Bit(kind)) {
      return WithContext(usable, FormatText("HCCL_TRANSPORT asks for %s", Name(kind)));
    }
    Log(LogLevel::kInfo, "not using %s: %s", Name(kind), usable.message());
    peer_info.transports &= ~Bit(kind);
  }
  if ((peer_info.transports & Bit(TransportKind::kVerbs)) != 0) {
    HCCL_ASSIGN_OR_RETURN(const std::vector<RdmaPort> ports, ListRdmaPorts(settings));
    for (const RdmaPort& port : ports)
      peer_info.rdma_megabits += port.fault.empty() ? port.megabits : 0;
  }
  HCCL_ASSIGN_OR_RETURN(const std::string algorithm, ForcedAlgorithm(settings));
  algorithm.copy(peer_info.algorithm.data(), peer_info.algorithm.size() - 1);
  HCCL_ASSIGN_OR_RETURN(peer_info.location, LocalLocation(HostKey(address)));
  std::tie(peer_info.location.job_rank, peer_info.location.job_ranks) = PlaceInJob();
  peer_info.location.job_ranks_on_host = JobRanksOnThisHost();
  HCCL_ASSIGN_OR_RETURN(peer_info.location.job_local_rank, LocalRankInJob());
  return peer_info;
}

uint8_t NegotiatedConfig::TransportsBetween(int a, int b) const {
  const uint8_t both = transports[a] & transports[b];
  return topology.SameHost(a, b) ? both : both & ~Bit(TransportKind::kShm);
}

TransportKind NegotiatedConfig::TransportBetween(int a, int b) const {
  return static_cast<TransportKind>(std::countr_zero(TransportsBetween(a, b)));
}

uint8_t NegotiatedConfig::TransportsOf(int rank) const {
  uint8_t kinds = 0;
  for (int peer = 0; peer < profile.ranks; ++peer) {
    if (peer != rank) kinds |= Bit(TransportBetween(rank, peer));
  }
  return kinds;
}

StatusOr<NegotiatedConfig> Negotiate(const std::vector<PeerInfo>& peer_infos,
                                     const NetworkConfig& network_config, const Topology* parent) {
  const int ranks = static_cast<int>(peer_infos.size());
  std::vector<Location> locations;
  std::vector<uint8_t> transports;
  std::vector<int> parent_ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    HCCL_RETURN_IF_ERROR(CheckSameSettings(peer_infos[0], peer_infos[rank], rank));
    locations.push_back(peer_infos[rank].location);
    transports.push_back(peer_infos[rank].transports);
    parent_ranks.push_back(peer_infos[rank].parent_rank);
  }
  HCCL_ASSIGN_OR_RETURN(Fabric fabric, parent != nullptr ? parent->fabric().Part(parent_ranks)
                                                         : FabricFor(network_config, locations));
  NegotiatedConfig negotiated = {
      Topology(std::move(locations), std::move(fabric)), {}, std::move(transports)};
  HCCL_ASSIGN_OR_RETURN(const TransportKind slowest, SlowestTransport(negotiated));
  const Settings shared = {.algorithm = peer_infos[0].algorithm.data(),
                           .reproducible = peer_infos[0].reproducible};
  HCCL_ASSIGN_OR_RETURN(negotiated.profile,
                        MakeProfile(negotiated.topology.fabric(), negotiated.topology.one_host(),
                                    slowest, negotiated.topology.crowded(), shared));
  negotiated.profile.shared_memory_tiers = SharedMemoryTiers(negotiated);
  negotiated.sharing = SharingOf(peer_infos, negotiated.topology);
  // A description of the network has sized the lanes already, and the simulator follows it.
  if (slowest == TransportKind::kVerbs && !negotiated.topology.fabric().HasKnownNetwork()) {
    WidenFor(RdmaRate(peer_infos) / negotiated.sharing.workers, negotiated.profile.target);
  }
  for (const PeerInfo& peer_info : peer_infos) negotiated.addresses.push_back(peer_info.address);
  return negotiated;
}

}  // namespace hccl
