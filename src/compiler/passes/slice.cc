#include "compiler/passes/passes.h"

namespace hccl {
namespace {

uint64_t CeilDivide(uint64_t a, uint64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

}  // namespace

Slicing SlicingFor(const Collective& call, const Division& division, const Target& target) {
  const uint64_t largest = target.slot_bytes / (division.widest * division.ElementBytes(call));
  const bool singly = division.pipelined || (target.copies_in_cache && !Reduces(call.kind));
  // A fused entry holds a frame while it waits for credit. With half of the slots to spare, a ring
  // of such entries always has some.
  Slicing slicing = {.slice = largest,
                     .parts = static_cast<uint32_t>(division.parts),
                     .window = singly ? 1U : target.slots / 2};
  if (largest == 0 || call.kind == Kind::kAllToAllV) return slicing;

  // Equal slices, of whole cache lines where that leaves no part without work.
  const uint64_t line = 64 / SizeOf(call.type);
  const uint64_t iterations = slicing.IterationsFor(call.count);
  uint64_t slice = std::max<uint64_t>(CeilDivide(call.count, iterations * slicing.parts), 1);
  if (slice > line * slicing.parts) slice = CeilDivide(slice, line) * line;
  slicing.slice = std::min(slice, largest);
  slicing.iterations = slicing.IterationsFor(call.count);
  return slicing;
}

Status Slice(Draft& draft) {
  draft.plan.slicing = SlicingFor(draft.plan.call, draft.schedule.division(), draft.target);
  if (draft.plan.slicing.slice > 0) return OkStatus();
  return Error(hcclInvalidUsage, "a message of %d chunks does not fit a slot of %d bytes",
               draft.schedule.widest(), draft.target.slot_bytes);
}

}  // namespace hccl
