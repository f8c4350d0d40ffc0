// What the verifier proves: the plans of all ranks for one call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"
#include "compiler/compile.h"
#include "ir/plan.h"
#include "ir/relations.h"

namespace hccl {

// An entry of some rank's plan.
struct EntryId {
  int rank = kNoRank;
  uint32_t index = 0;
};

struct Job {
  std::vector<Plan> plans;  // By rank.
  Target target;
  bool folds_in_rank_order = false;
  // For alltoallv: counts[from][to] elements.
  std::vector<std::vector<uint64_t>> counts;

  // For a wire format, by rank: the same number for those whose hops to each other stay exact.
  std::vector<int> exact_group_of;

  std::string network;  // For a counterexample.

  int ranks() const { return static_cast<int>(plans.size()); }
  const Wqe& entry(EntryId id) const { return plans[id.rank].entries[id.index]; }

  // Elements in a block of a rank's input or output.
  uint64_t BlockCount(int rank, Space space, uint32_t block) const;
  // Elements in each block that an entry moves.
  uint64_t CountOf(EntryId id) const;
  // Whether a part of a block of `count` elements has any, in the first iteration. If it has none
  // there, it has none in any.
  bool HasElements(uint64_t count, uint32_t part) const {
    return part * plans[0].slicing.slice < count;
  }

  // "rank 2 #5 SEND in[0+64] -> peer3".
  std::string Show(EntryId id) const;
};

// Whether the entry divides its result by the number of ranks.
bool Divides(const Plan& plan, const Wqe& entry);

template <typename... Args>
Status Counterexample(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return Error(hcclInternalError, format, args...);
}

}  // namespace hccl
