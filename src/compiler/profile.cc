#include "compiler/profile.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/parse.h"

namespace hccl {
namespace {

// A host's ranks may all talk to each other, so slots shrink as they grow in number.
size_t ShmSlotBytes(int ranks) {
  return std::clamp<size_t>(std::bit_floor((size_t{1} << 20) / ranks), 16 << 10, 64 << 10);
}

// What a transport costs.
struct Software {
  int64_t round_ns;    // From sending a small frame until the peer acts on it.
  int64_t message_ns;  // A rank's own work for one message.
  int64_t byte_ps;     // Picoseconds to move a byte.
};

Software SoftwareOf(TransportKind transport, bool crowded) {
  static constexpr std::array<Software, kTransportNames.size()> kTable = {
      {{250, 60, 120}, {2500, 400, 80}, {3000, 600, 80}, {8000, 5000, 400}}};
  Software software = kTable[static_cast<size_t>(transport)];
  // Each round then waits for the scheduler to run the peer.
  if (crowded) software.round_ns += 4000;
  return software;
}

void CompleteLinks(Fabric& fabric, bool one_host, std::optional<TransportKind> slowest,
                   bool crowded) {
  constexpr int64_t kSwitchPs = 500'000;
  for (int index = 0; index < std::ssize(fabric.tiers()); ++index) {
    const Tier& tier = fabric.tiers()[index];
    LinkSpec& link = fabric.link(index);
    if (link.origin == Origin::kMeasured || (link.origin == Origin::kDescribed && !slowest))
      continue;
    // Within one of several hosts, the slowest transport is not the one in use.
    const Software software = SoftwareOf(
        tier.is_host && !one_host ? TransportKind::kShm : slowest.value_or(TransportKind::kVerbs),
        crowded);
    if (link.origin == Origin::kUnknown) {
      link.bandwidth = 1'000'000'000'000 / software.byte_ps;
      link.latency_ps = kSwitchPs / (tier.is_host || one_host ? 2 : 1);
    }
    // A route meets the transport once, where it starts.
    if (fabric.StartsRoutes(index)) {
      link.latency_ps = std::max(link.latency_ps, software.round_ns * 1000);
    }
    link.message_ps = std::max(link.message_ps, software.message_ns * 1000);
  }
}

// A lane's frames last for two round trips of the longest route, and each takes far longer on the
// wire than its message costs. In a torus, most steps move only a fraction of a frame.
Target NetworkTarget(const Fabric& fabric) {
  constexpr Wide kLeastSlot = 128 << 10;
  constexpr Wide kMostSlot = 1 << 20;
  constexpr int kMostSlots = 16;
  Wide in_flight = 0;
  Wide frame = 0;
  Wide rate = 0;
  Wide latency_ps = 0;
  for (int index = 0; index < std::ssize(fabric.tiers()); ++index) {
    const Tier& tier = fabric.tiers()[index];
    const Wide all_links = Wide{tier.link.bandwidth} * tier.link.count;
    if (fabric.StartsRoutes(index)) {
      const int sharers = tier.per_rank ? 1 : fabric.GroupAround(index - 1, 0).size;
      rate = all_links / std::min(tier.link.count, sharers);
      latency_ps = 0;
    }
    rate = std::min(rate, all_links);
    latency_ps += tier.link.latency_ps;
    if (fabric.Groups(index).size() == fabric.Groups(index - 1).size()) continue;
    in_flight = std::max(in_flight, (fabric.grid() ? 64 : 4) * latency_ps * rate / kSecondPs);
    if (!tier.is_host) frame = std::max(frame, 4 * tier.link.message_ps * rate / kSecondPs);
  }
  Target target;
  target.slot_bytes = std::bit_ceil(static_cast<size_t>(
      std::clamp(std::max(frame, in_flight / kMostSlots), kLeastSlot, kMostSlot)));
  if (in_flight > Wide{target.slots} * target.slot_bytes) target.slots = kMostSlots;
  target.stripes = static_cast<int>(
      std::min<Wide>((in_flight - 1) / (Wide{target.slots} * target.slot_bytes) + 1, kChannels));
  return target;
}

}  // namespace

StatusOr<std::string> ForcedAlgorithm(const Settings& settings) {
  if (settings.algorithm.empty()) return std::string();
  const std::vector<const char*> names = AlgorithmNames();
  const StatusOr<size_t> choice = ParseChoice(settings.algorithm, names);
  if (!choice.ok()) return WithContext(choice.status(), "HCCL_ALGO");
  std::string name = names[*choice];
  for (const Algorithm& algorithm : Algorithms()) {
    if (settings.reproducible && name == algorithm.name && Reduces(algorithm.kind) &&
        !algorithm.folds_in_rank_order) {
      return Error(hcclInvalidArgument,
                   "HCCL_ALGO=%s does not reduce in rank order, as HCCL_REPRODUCIBLE=1 demands; "
                   "unset one of them",
                   algorithm.name);
    }
  }
  return name;
}

StatusOr<Profile> MakeProfile(Fabric fabric, bool one_host, std::optional<TransportKind> slowest,
                              bool crowded, const Settings& settings) {
  const bool on_cpus = one_host && (fabric.tiers()[0].is_host || !fabric.HasKnownNetwork());
  CompleteLinks(fabric, one_host, slowest, crowded);
  fabric.link(0).is_memory =
      one_host ? on_cpus && slowest.value_or(TransportKind::kShm) == TransportKind::kShm
               : fabric.tiers()[0].is_host;
  Profile profile = {.ranks = fabric.ranks(),
                     .one_host = one_host,
                     .shared_memory_tiers = slowest == TransportKind::kShm
                                                ? static_cast<int>(fabric.tiers().size())
                                            : fabric.link(0).is_memory ? 1
                                                                       : 0,
                     .target = slowest == TransportKind::kShm ? Target{ShmSlotBytes(fabric.ranks())}
                                                              : NetworkTarget(fabric),
                     .reproducible = settings.reproducible};
  // A step waits a round trip for its first frame to be read, and another stripe fills that gap.
  if (slowest == TransportKind::kVerbs || slowest == TransportKind::kOfi) {
    profile.target.stripes = std::max(profile.target.stripes, 2);
  }
  profile.target.copies_in_cache = slowest == TransportKind::kShm && !crowded;
  profile.links = std::make_shared<const LinkModel>(std::move(fabric), on_cpus);
  HCCL_ASSIGN_OR_RETURN(profile.algorithm, ForcedAlgorithm(settings));
  return profile;
}

StatusOr<Profile> MakeProfile(int ranks, bool one_host, TransportKind slowest, bool crowded,
                              const Settings& settings) {
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  return MakeProfile(Fabric::Flat(order, {.origin = Origin::kUnknown}), one_host, slowest, crowded,
                     settings);
}

}  // namespace hccl
