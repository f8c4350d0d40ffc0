#include "comm/links.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/tcp_warning.h"
#include "transport/memlock.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// The innermost that holds both.
int TierBetween(const Fabric& fabric, int a, int b) {
  int index = 0;
  while (fabric.GroupAround(index, fabric.PositionOf(a)).begin !=
         fabric.GroupAround(index, fabric.PositionOf(b)).begin) {
    ++index;
  }
  return index;
}

StatusOr<std::unique_ptr<Transport>> MakeTransport(TransportKind kind, const LinkShape& shape,
                                                   const NegotiatedConfig& negotiated, int rank,
                                                   const Settings& settings) {
  if (kind == TransportKind::kShm) return MakeShmTransport(shape);
  HCCL_ASSIGN_OR_RETURN(RailPlan plan, PlanRails(negotiated, rank, settings));
  if (kind == TransportKind::kVerbs) return MakeVerbsTransport(shape, settings, plan);
  if (kind == TransportKind::kOfi) return MakeOfiTransport(shape, settings, plan);
  HCCL_ASSIGN_OR_RETURN(const std::vector<std::string> nics,
                        NicsOfTiers(settings.tier_nics, negotiated.topology.fabric()));
  const Address& address = negotiated.addresses[rank];
  plan.ports = address.port_choice();
  HCCL_ASSIGN_OR_RETURN(plan.interfaces, FindInterfaces(address.get(), settings.socket_ifname,
                                                        absl::StrJoin(nics, ",")));
  return MakeTcpTransport(shape, settings, plan);
}

}  // namespace

StatusOr<std::vector<std::string>> NicsOfTiers(const std::string& setting, const Fabric& fabric) {
  const std::vector<Tier>& tiers = fabric.tiers();
  std::vector<std::string> nics(tiers.size());
  for (const absl::string_view item : absl::StrSplit(setting, ';', absl::SkipWhitespace())) {
    const std::vector<absl::string_view> sides = absl::StrSplit(item, '=');
    const std::vector<absl::string_view> names =
        absl::StrSplit(sides.back(), absl::ByAnyChar(", "), absl::SkipWhitespace());
    if (sides.size() != 2 || names.empty()) {
      return Error(hcclInvalidArgument,
                   "HCCL_TIER_NICS has \"%s\" where something like rack=mlx5_0,mlx5_1 should be",
                   item);
    }
    const absl::string_view name = absl::StripAsciiWhitespace(sides[0]);
    const auto tier = std::find_if(tiers.begin(), tiers.end(), [&](const Tier& each) {
      return absl::EqualsIgnoreCase(each.name, name);
    });
    if (tier == tiers.end()) {
      return Error(hcclInvalidArgument,
                   "HCCL_TIER_NICS names the tier \"%s\", but the tiers are %s", name,
                   absl::StrJoin(tiers, ", ",
                                 [](std::string* text, const Tier& each) { *text += each.name; }));
    }
    std::string& list = nics[tier - tiers.begin()];
    if (!list.empty()) {
      return Error(hcclInvalidArgument, "HCCL_TIER_NICS names the tier \"%s\" twice", name);
    }
    list = absl::StrJoin(names, ",");
  }
  return nics;
}

StatusOr<RailPlan> PlanRails(const NegotiatedConfig& negotiated, int rank,
                             const Settings& settings) {
  // That many channels are what the longest link needs in flight, and most share one lane.
  RailPlan plan{.rank = rank,
                .local_rank = negotiated.topology.LocalRankOf(rank),
                .shared_windows = negotiated.profile.target.stripes,
                .workers = negotiated.sharing.workers,
                .pinnable_bytes = MemlockLimit()};
  const Fabric& fabric = negotiated.topology.fabric();
  HCCL_ASSIGN_OR_RETURN(const std::vector<std::string> nics,
                        NicsOfTiers(settings.tier_nics, fabric));
  std::vector<uint8_t> tier_of;
  for (int peer = 0; peer < fabric.ranks() && !settings.tier_nics.empty(); ++peer) {
    tier_of.push_back(static_cast<uint8_t>(TierBetween(fabric, rank, peer)));
  }
  if (!tier_of.empty()) plan.nics_for = [nics, tier_of](int peer) { return nics[tier_of[peer]]; };
  // Without GPUDirect the data passes through host memory, so the GPU's PCI switch is no nearer
  // than the rest of its NUMA node.
  plan.distance = [from = negotiated.topology.LocationOf(rank),
                   direct = settings.gpudirect](const std::string& nic) {
    const StatusOr<Machine>& machine = Machine::LocalWithDevices();
    return machine.ok() ? machine->DistanceTo(nic, from.affinity.cpus, from.gpu.data(), direct)
                        : -1;
  };
  return plan;
}

Status PrepareLinks(LinkSet& links, const NegotiatedConfig& negotiated, int rank,
                    const Settings& settings,
                    const std::function<std::chrono::milliseconds()>& timeout, bool may_stay_idle) {
  HCCL_RETURN_IF_ERROR(links.Prepare(
      {.allowed = [&negotiated,
                   rank](int peer) { return negotiated.TransportsBetween(rank, peer); },
       .make =
           [&negotiated, rank, &settings, shape = links.shape()](TransportKind kind) {
             return MakeTransport(kind, shape, negotiated, rank, settings);
           },
       // An operation must still have time to run on the next transport.
       .probe_timeout = [&settings,
                         timeout] { return std::min(settings.link_timeout, timeout() / 2); }}));
  for (int peer = 0; peer < negotiated.profile.ranks; ++peer) {
    if (peer == rank) continue;
    const TransportKind kind = negotiated.TransportBetween(rank, peer);
    if (may_stay_idle && (kind == TransportKind::kShm || kind == TransportKind::kTcp)) continue;
    // If the pair has another transport, it falls back when it first needs its link.
    if (const Status made = links.Need(kind);
        !made.ok() &&
        (links.TransportsTo(peer) == Bit(kind) || ResultOf(made) == hcclInvalidArgument)) {
      return WithContext(made, Name(kind));
    }
  }
  if (!may_stay_idle) WarnOfTcp(negotiated, rank, settings);
  return OkStatus();
}

}  // namespace hccl
