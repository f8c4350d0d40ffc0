// Passes a new communicator's id from rank 0 to the others, through PyTorch's store.
#pragma once

#include <hccl/hccl.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace hccl::pytorch {

// Returns once all ranks hold the same id.
hcclUniqueId AgreeOnId(c10d::Store& store, int rank, int ranks, std::chrono::milliseconds timeout,
                       const int* abort_flag);

}  // namespace hccl::pytorch
