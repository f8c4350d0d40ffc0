#include "compiler/passes/passes.h"

namespace hccl {

uint64_t LargestSlice(const Collective& call, const Division& division, const Target& target) {
  const uint64_t room = target.slot_bytes / division.widest;
  if (!Encodes(call)) return room / division.ElementBytes(call);
  // If some hops are exact, their frames are the largest.
  const uint64_t group_bytes = call.options.wire_tier == 0
                                   ? EncodedBytes(call.options.wire, kWireGroup)
                                   : kWireGroup * division.ElementBytes(call);
  return room / group_bytes * kWireGroup;
}

Slicing SlicingFor(const Collective& call, const Division& division, const Target& target) {
  const uint64_t largest = LargestSlice(call, division, target);
  const bool singly = division.pipelined || (target.copies_in_cache && !Reduces(call.kind));
  // A fused entry holds a frame while it waits for credit. With half of the slots to spare, a ring
  // of such entries always has some.
  const Slicing slicing = {.slice = largest,
                           .parts = static_cast<uint32_t>(division.parts),
                           .window = singly ? 1U : target.slots / 2,
                           .largest = static_cast<uint32_t>(largest),
                           .line = static_cast<uint32_t>(64 / SizeOf(call.type)),
                           .grain = GrainOf(call)};
  return largest == 0 || call.kind == Kind::kAllToAllV ? slicing : slicing.For(call.count);
}

Status Slice(Draft& draft) {
  draft.plan.slicing = SlicingFor(draft.plan.call, draft.schedule.division(), draft.target);
  if (draft.plan.slicing.slice > 0) return OkStatus();
  return Error(hcclInvalidUsage, "a message of %d chunks does not fit a slot of %d bytes",
               draft.schedule.widest(), draft.target.slot_bytes);
}

}  // namespace hccl
