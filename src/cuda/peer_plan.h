// A plan in the form that a CUDA stream can run. Its lanes are places in the receivers' buffers,
// and its entries are sorted into steps, between which all ranks wait for each other.
#pragma once

#include <memory>
#include <vector>

#include "base/status.h"
#include "offload/prepared_plan.h"

namespace hccl::cuda {

struct PeerPlan {
  struct Move {
    const Wqe* entry;
    // For each of its operands that is a lane, where the frame lies in the receiver's buffer.
    std::vector<size_t> frames;
  };

  // `barrier` is this rank's plan for a barrier. Each rank's buffer has `buffer_bytes`.
  static StatusOr<std::shared_ptr<const PeerPlan>> For(const Collective& call, const Plan& barrier,
                                                       size_t buffer_bytes);

  PeerPlan(Plan plan, Plan pace)
      : prepared(std::move(plan), false), pacer(std::move(pace), false) {}

  const PreparedPlan prepared;
  // What the engine runs before each step: a barrier whose empty frames carry the call's label.
  const PreparedPlan pacer;
  // These are the steps of one iteration. All ranks have the same number.
  std::vector<std::vector<Move>> steps;
  size_t scratch_offset = 0;  // In this rank's buffer.
};

}  // namespace hccl::cuda
