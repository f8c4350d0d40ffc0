#include "compiler/cost_model.h"

#include <algorithm>
#include <limits>

namespace hccl {
namespace {

constexpr int64_t kCopyBytePs = 40;

// What reducing a byte costs beyond copying it. Narrow floats are converted both ways.
int64_t ReduceBytePs(const Collective& call) {
  if (!Reduces(call.kind)) return 0;
  if (!IsNarrowFloat(call.type)) return 15;
  return SizeOf(call.type) == 2 ? 45 : 900;
}

// On one host, ranks that fit a single entry never need to send partial results of a wider type.
bool MustFoldInRankOrder(const Collective& call, const Profile& profile) {
  const bool widens = PartialBytes(call) > SizeOf(call.type);
  return Reduces(call.kind) &&
         (profile.reproducible || (widens && profile.one_host && profile.ranks <= kMaxOperands));
}

// The cost's bytes, with inputs and partial results in the types in which they travel.
int64_t WireBytes(const Cost& cost, const Collective& call) {
  const Contents contents = {cost.reduced_bytes - cost.partial_bytes, cost.partial_bytes,
                             cost.bytes - cost.reduced_bytes};
  return static_cast<int64_t>(contents.Bytes(call) / SizeOf(call.type));
}

int64_t PredictOnHost(const Algorithm& algorithm, const Collective& call, const Profile& profile) {
  // Far beyond where the ranking last changes, and low enough that nothing below overflows.
  const uint64_t most_bytes = (uint64_t{1} << 45) / profile.ranks;
  const auto bytes = static_cast<int64_t>(std::min(call.count * SizeOf(call.type), most_bytes));
  const Cost cost = algorithm.cost(profile.ranks, bytes);
  const int64_t wire_bytes = WireBytes(cost, call);
  // Rounds beyond the sender's own messages are other ranks' forwarding of the first slice.
  const int64_t forwarded =
      std::max(cost.rounds - cost.messages, 0L) *
      std::min(wire_bytes / cost.messages, static_cast<int64_t>(profile.target.slot_bytes));
  return cost.rounds * profile.round_ns + cost.messages * profile.message_ns +
         ((wire_bytes + forwarded) * profile.byte_ps + cost.staged_bytes * kCopyBytePs +
          cost.reduced_bytes * ReduceBytePs(call)) /
             1000;
}

// Across hosts, a rank with many peers pays for each in connections and buffers. That breaks ties.
Wide Handicapped(const Algorithm& algorithm, const Collective& call, const Profile& profile) {
  const Wide ns = PredictNanoseconds(algorithm, call, profile);
  if (profile.plain_host || profile.ranks == 1) return ns;
  return ns * (6400 + std::min<int64_t>(profile.links->FanOf(algorithm), 64));
}

}  // namespace

int64_t PredictNanoseconds(const Algorithm& algorithm, const Collective& call,
                           const Profile& profile) {
  if (profile.ranks == 1) return 0;
  if (profile.plain_host && algorithm.cost != nullptr)
    return PredictOnHost(algorithm, call, profile);
  const Wide ns = profile.links->Picoseconds(algorithm, call, profile.target) / 1000;
  return static_cast<int64_t>(std::min<Wide>(ns, std::numeric_limits<int64_t>::max()));
}

const char* Objection(const Algorithm& algorithm, const Collective& call, const Profile& profile) {
  if (algorithm.suits != Suits::kAny &&
      (profile.plain_host || !IsSuited(algorithm, profile.links->fabric()))) {
    return algorithm.suits == Suits::kGrids ? "it is for a torus or mesh" : "it is for tiers";
  }
  if (MustFoldInRankOrder(call, profile) && !algorithm.folds_in_rank_order) {
    return profile.reproducible ? "HCCL_REPRODUCIBLE=1 demands rank order"
                                : "it would send partial results of a wider type";
  }
  const int64_t widest = algorithm.cost != nullptr ? algorithm.cost(profile.ranks, 0).widest
                         : profile.ranks > 1 ? profile.links->TrafficOf(algorithm).division.widest
                                             : 1;
  const Division division = {.sends_partials = !algorithm.folds_in_rank_order};
  return widest * division.ElementBytes(call) > profile.target.slot_bytes
             ? "its widest message overflows a slot"
             : nullptr;
}

const Algorithm& Select(Collective call, const Profile& profile) {
  call.count = SizeClassOf(call.count);
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind == call.kind && profile.algorithm == algorithm.name) return algorithm;
  }
  const Algorithm* best = nullptr;
  Wide best_score = 0;
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind != call.kind || Objection(algorithm, call, profile) != nullptr) continue;
    const Wide score = Handicapped(algorithm, call, profile);
    if (best == nullptr || score < best_score) {
      best = &algorithm;
      best_score = score;
    }
  }
  HCCL_CHECK(best != nullptr);
  return *best;
}

}  // namespace hccl
