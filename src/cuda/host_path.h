// The host path. Copy engines copy a segment of each block to a slot of pinned memory, an engine
// runs the call's plan on that slot, and they copy the result back to the GPU. No multiprocessor is
// used.
#pragma once

#include <vector>

#include "cuda/stream_op.h"

namespace hccl::cuda {

class HostPathOp final : public StreamOp {
 public:
  explicit HostPathOp(const Launch& launch);

  size_t PlanSegments(Strategy strategy, bool whole) override;
  void Place(std::byte* staging, Launch& launch) override;
  Status Before(uint64_t segment, CUstream stream) override;
  Status After(uint64_t segment, CUstream stream) override;
  uint64_t ProgressAfter(uint64_t segment) const override {
    return (segment + 1) * gate.segments.iterations;
  }

 private:
  // The input or the output.
  struct Side {
    std::byte* on_gpu;
    uint64_t blocks;
    std::vector<Extent> extents;  // For alltoallv.
    bool moves = false;
    size_t offset = 0;  // In a slot.
  };

  Status Move(const Side& side, bool to_host, uint64_t segment, CUstream stream) const;

  const Slicing slicing_;
  const size_t element_bytes_;
  const uint64_t longest_;  // Elements in a block.
  Side input_;
  Side output_;
  std::optional<Aliasing> aliasing_;
  size_t argument_bytes_ = 0;
  std::byte* slots_ = nullptr;
};

}  // namespace hccl::cuda
