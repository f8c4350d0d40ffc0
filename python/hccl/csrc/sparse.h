// The sum of sparse tensors, such as the gradients of nn.Embedding(sparse=True).
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "operation.h"

namespace hccl::pytorch {

// `started` counts the group's sparse sums as they start, and so is the same on all ranks.
Operation SparseAllReduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int rank, int ranks,
                          std::shared_ptr<std::atomic<uint64_t>> started);

}  // namespace hccl::pytorch
