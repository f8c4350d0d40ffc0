// A plan as the cache keeps it and launches carry it: with its lanes numbered.
// It never changes, so any thread may read it. It serves every count of its size class.
#pragma once

#include <vector>

#include "ir/plan.h"
#include "offload/kernels/wire.h"

namespace hccl {

struct PreparedPlan : Plan {
  struct LaneUse {
    int peer;
    int channel;
    bool sends = false;
    bool receives = false;
    bool first_of_peer = false;
  };

  struct LocalLaneUse {
    size_t frames = 0;      // In one iteration.
    size_t unit_bytes = 0;  // Of the largest, for each element of a slice.
  };

  // Stores to the output bypass the cache if it `streams`, where nothing reads them again.
  PreparedPlan(Plan compiled, bool streams);
  PreparedPlan(const PreparedPlan&) = delete;

  // All but the addresses and the count.
  WireReduction ReductionOf(const Wqe& entry) const;
  // Null for an entry that does not compute.
  ReduceKernel KernelOf(const Wqe& entry, const Reduction& reduction) const;

  const uint32_t signature;  // Of its calls' labels.
  const bool streams_output;
  bool has_state = false;  // A run needs scratch, signals or local lanes.
  bool has_multicast = false;
  std::vector<LaneUse> lanes;
  std::vector<LocalLaneUse> local_lanes;
  // For each operand that is a lane, its place in `lanes`, which `local_lanes` continues.
  std::vector<uint32_t> lane_of;
};

}  // namespace hccl
