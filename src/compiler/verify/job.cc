#include "compiler/verify/job.h"

#include "compiler/print/entry.h"

namespace hccl {

uint64_t Job::BlockCount(int rank, Space space, uint32_t block) const {
  if (plans[rank].call.kind != Kind::kAllToAllV) return plans[rank].call.count;
  return space == Space::kInput ? counts[rank][block] : counts[block][rank];
}

uint64_t Job::CountOf(EntryId id) const {
  const Plan& plan = plans[id.rank];
  if (plan.call.kind != Kind::kAllToAllV) return plan.call.count;
  for (const auto operands : {plan.Sources(entry(id)), plan.Destinations(entry(id))}) {
    for (const Operand& operand : operands) {
      if (operand.space == Space::kInput || operand.space == Space::kOutput) {
        return BlockCount(id.rank, operand.space, operand.index);
      }
    }
  }
  return 0;
}

std::string Job::Show(EntryId id) const {
  return FormatText("rank %d %s", id.rank, FormatEntry(plans[id.rank], id.index));
}

bool Divides(const Plan& plan, const Wqe& entry) {
  return Reduces(plan.call.kind) && plan.call.op == ReduceOp::kAvg && entry.completes;
}

}  // namespace hccl
