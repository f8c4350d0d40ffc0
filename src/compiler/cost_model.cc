#include "compiler/cost_model.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "compiler/options.h"

namespace hccl {
namespace {

// On one host, ranks that fit a single entry never need to send partial results of a wider type.
bool MustFoldInRankOrder(const Collective& call, const Profile& profile) {
  const bool widens = PartialBytes(call) > SizeOf(call.type);
  return Reduces(call.kind) &&
         (profile.reproducible || (widens && profile.one_host && profile.ranks <= kMaxOperands));
}

// The objections that need no schedule.
const char* WhyUnsuited(const Algorithm& algorithm, const Collective& call,
                        const Profile& profile) {
  const LinkModel& model = *profile.links;
  const Fabric& fabric = model.fabric();
  // Cutting a host into levels saves nothing unless some of its ranks are nearer than others.
  const bool is_flat_host =
      model.on_cpus() && (fabric.host_levels().empty() || !fabric.tiers()[0].link.is_memory);
  if (algorithm.suits != Suits::kAny && (is_flat_host || !IsSuited(algorithm, fabric))) {
    return algorithm.suits == Suits::kGrids ? "it is for a torus or mesh" : "it is for tiers";
  }
  if (MustFoldInRankOrder(call, profile) && !algorithm.folds_in_rank_order) {
    return profile.reproducible ? "HCCL_REPRODUCIBLE=1 demands rank order"
                                : "it would send partial results of a wider type";
  }
  return nullptr;
}

// The objections that its schedules give.
const char* WhyUnfit(const Cost& cost, const Collective& call, const Profile& profile) {
  if (LargestSlice(call, cost.division, profile.target) == 0) {
    return "its widest message overflows a slot";
  }
  const bool is_too_lossy = cost.casts.mean > AllowedCasts(call.options.wire, profile.ranks);
  return is_too_lossy ? "it would quantize a value too often" : nullptr;
}

// A rank encodes one slice while its links carry others, so the slower of the two sets the pace.
Wide WithCodec(Wide time_ps, const Cost& cost, const Collective& call) {
  return std::max(time_ps, CodecPs(cost, call.count));
}

Wide Estimate(const Cost& cost, const Collective& call, const Profile& profile) {
  return WithCodec(profile.links->Estimate(cost, call, profile.target), cost, call);
}

struct Candidate {
  const Algorithm* algorithm;
  const Cost* cost;
  Wide time_ps;
};
using Candidates = absl::InlinedVector<Candidate, 8>;

// Has the simulator correct the estimates that may be the least, unless only one may.
void SettleCloseContest(Candidates& candidates, const Collective& call, const Profile& profile) {
  // An estimate is seldom off by more than this.
  const auto is_close = [](Wide time_ps, Wide least_ps) { return time_ps * 5 <= least_ps * 8; };
  std::ranges::stable_sort(candidates, {}, &Candidate::time_ps);
  if (candidates.size() < 2 || !is_close(candidates[1].time_ps, candidates[0].time_ps)) return;
  std::optional<Wide> least_ps;
  for (Candidate& each : candidates) {
    if (least_ps && !is_close(each.time_ps, *least_ps)) return;
    each.time_ps = WithCodec(profile.links->Corrected(*each.algorithm, call, profile.target),
                             *each.cost, call);
    least_ps = std::min(each.time_ps, least_ps.value_or(each.time_ps));
  }
}

// The algorithms to which there is no objection, with their times.
Candidates CandidatesFor(const Collective& call, const Profile& profile) {
  const LinkModel& model = *profile.links;
  Candidates candidates;
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind != call.kind || WhyUnsuited(algorithm, call, profile) != nullptr) continue;
    const Cost& cost = model.CostOf(algorithm, call);
    if (WhyUnfit(cost, call, profile) != nullptr) continue;
    candidates.push_back({&algorithm, &cost, Estimate(cost, call, profile)});
  }
  // Simulating is of no use on links whose figures are only assumed, and it leaves out the work of
  // a host's cores.
  if (!model.on_cpus() && model.fabric().HasKnownNetwork() && call.kind != Kind::kAllToAllV) {
    SettleCloseContest(candidates, call, profile);
  }
  return candidates;
}

}  // namespace

int64_t PredictNanoseconds(const Algorithm& algorithm, const Collective& call,
                           const Profile& profile) {
  if (profile.ranks == 1) return 0;
  Wide time_ps = Estimate(profile.links->CostOf(algorithm, call), call, profile);
  for (const Candidate& each : CandidatesFor(call, profile)) {
    if (each.algorithm == &algorithm) time_ps = each.time_ps;
  }
  return static_cast<int64_t>(std::min<Wide>(time_ps / 1000, std::numeric_limits<int64_t>::max()));
}

const char* Objection(const Algorithm& algorithm, const Collective& call, const Profile& profile) {
  const char* unsuited = WhyUnsuited(algorithm, call, profile);
  if (unsuited != nullptr || profile.ranks == 1) return unsuited;
  return WhyUnfit(profile.links->CostOf(algorithm, call), call, profile);
}

const Algorithm& Select(Collective call, const Profile& profile) {
  call.count = SizeClassOf(call.count);
  const std::string_view forced =
      call.options.algorithm != 0 ? AlgorithmNamed(call.options) : profile.algorithm.c_str();
  absl::InlinedVector<const Algorithm*, 8> all;
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind != call.kind) continue;
    if (forced == algorithm.name) return algorithm;
    all.push_back(&algorithm);
  }
  if (all.size() == 1 || profile.ranks == 1) return *all[0];
  const Candidates candidates = CandidatesFor(call, profile);
  HCCL_CHECK(!candidates.empty());
  // Across hosts, a rank with many peers pays for each in connections and buffers. That breaks
  // ties. A further cast has to save about a tenth of the time.
  const auto score = [&](const Candidate& each) {
    return each.time_ps * (8 + each.cost->casts.most) *
           (6400 + (profile.links->on_cpus() ? 0 : std::min<int64_t>(each.cost->peers, 64)));
  };
  return *std::ranges::min_element(candidates, {}, score)->algorithm;
}

}  // namespace hccl
