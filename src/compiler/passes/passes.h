// The compiler's passes, in the order in which they run.
#pragma once

#include "compiler/compile.h"
#include "ir/plan.h"
#include "ir/schedule.h"

namespace hccl {

// A collective on its way from schedule to plan.
struct Draft {
  Schedule schedule;
  Target target;
  Plan plan;  // It starts with only the call, the rank and the number of ranks.
  const Fabric* fabric = nullptr;  // Without one, the ranks are on one switch.
};

// On the schedule.

// Drops the copies that an in-place call makes needless.
void DropSelfCopies(Draft& draft);
// Turns a reduction of more than kMaxOperands sources into a chain that keeps their order.
void SplitWideReductions(Draft& draft);
// Lets a step read a message straight from its slot, in place of a temporary.
void FuseReceives(Draft& draft);
// Lets a step write its result straight into the slots of the sends that follow it.
void FuseSends(Draft& draft);
// Runs a large call on several channels at once, where one lane cannot keep a long link full.
void Stripe(Draft& draft);

// From the schedule to the plan.

// Makes an entry of each step, with its opcode, and gives each temporary a place.
Status Lower(Draft& draft);

// On the plan.

// Marks the lanes that carry the call's wire format, and the values that must be quantized besides.
void AssignWireFormats(Draft& draft);
// Orders the entries that touch the same memory: by flow control within a subgraph, and by SET and
// WAIT between subgraphs.
void DeriveDependencies(Draft& draft);
// Marks the stores to the output that nothing reads again.
void MarkLastUses(Draft& draft);
// Marks the entries that send the same bytes to several peers.
void MarkMulticasts(Draft& draft);
// Marks the entries whose data a peer on the same host may read where it lies.
void MarkZeroCopy(Draft& draft);
// Chooses the slice and the window.
Status Slice(Draft& draft);

// From the entry's operands, and whether it computes.
Opcode OpcodeOf(const Plan& plan, const Wqe& entry);

inline Aliasing AliasingOf(const Plan& plan) {
  return AliasingOf(BlocksOf(plan.call, plan.rank, plan.ranks), plan.rank);
}

}  // namespace hccl
