// The steps of a proof. Each relies on those before it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "compiler/verify/job.h"

namespace hccl {

// Each plan obeys the format, stays in bounds, and shares no lane or scratch between subgraphs.
Status CheckStructure(const Job& job);

// One way to run the first iteration. Frames meet their own iteration and iterations share no
// memory, so what holds for the first holds for all.
struct Trace {
  std::vector<EntryId> order;
  // For each rank, and each lane source in its Plan::operands: the peer's entry that it hears from.
  std::vector<std::vector<uint32_t>> senders;

  EntryId SenderOf(const Job& job, int rank, const Operand& lane) const {
    return {static_cast<int>(lane.index), senders[rank][&lane - job.plans[rank].operands.data()]};
  }
};

// Two operations back to back finish under the strictest execution, and every frame is the one that
// its receiver expects.
StatusOr<Trace> CheckProgress(const Job& job);

// Just the hops of the wire tier are encoded, all in the same groups of values, and no peer shares
// exact bytes with one that expects encoded ones.
Status CheckWire(const Job& job);

// Under the weakest execution, no entries race, and nobody leaves a barrier before all have come.
Status CheckOrder(const Job& job, const Trace& trace);

// Every output is the right expression of the inputs. Without races, one order stands for all.
// Returns the most casts on the way of any value.
StatusOr<int> CheckData(const Job& job, const Trace& trace);

}  // namespace hccl
