#include "compiler/compile.h"

#include "compiler/passes/passes.h"

namespace hccl {

std::vector<Collective> CallsOfRank(const Collective& call, int rank, int ranks) {
  if (call.kind != Kind::kSendRecv) return {call};
  std::vector<Collective> calls = {call, call};
  calls[0].to = (rank + 1) % ranks;
  calls[1].from = (rank + ranks - 1) % ranks;
  calls[0].from = calls[1].to = kNoRank;
  return calls;
}

StatusOr<Plan> Compile(Schedule schedule, const Collective& call, int rank, int ranks,
                       const Target& target, const Fabric* fabric) {
  Draft draft = {std::move(schedule), target, {.call = call, .rank = rank, .ranks = ranks}, fabric};
  // The passes see only the size class, so that all of its counts get the same entries.
  draft.plan.call.count = SizeClassOf(call.count);
  // Before the passes, which take long on the largest plans, and again once they have striped it.
  HCCL_RETURN_IF_ERROR(Slice(draft));
  for (const auto pass : {DropSelfCopies, SplitWideReductions, FuseReceives, FuseSends, Stripe}) {
    pass(draft);
  }
  HCCL_RETURN_IF_ERROR(Lower(draft));
  AssignWireFormats(draft);
  DeriveDependencies(draft);
  MarkLastUses(draft);
  MarkMulticasts(draft);
  MarkZeroCopy(draft);
  HCCL_RETURN_IF_ERROR(Slice(draft));
  draft.plan.SetCount(call.count);
  return std::move(draft.plan);
}

StatusOr<Plan> Compile(const Algorithm& algorithm, const Collective& call, const Group& group,
                       const Target& target) {
  Schedule schedule;
  // Many algorithms have a few steps for each rank, and growing a list costs more than filling it.
  schedule.steps().reserve(3 * group.ranks.size());
  algorithm.build(schedule, call, group);
  schedule.division().sends_partials = !algorithm.folds_in_rank_order;
  StatusOr<Plan> plan =
      Compile(std::move(schedule), call, group.rank(), group.size(), target, group.fabric);
  if (!plan.ok()) return WithContext(plan.status(), algorithm.name);
  plan->algorithm = algorithm.name;
  return plan;
}

}  // namespace hccl
