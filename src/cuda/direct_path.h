// GPUDirect RDMA. The engine runs the call's own plan on the GPU's addresses, and the NIC alone
// touches them. Peers see the usual frames, so each rank chooses for itself.
#pragma once

#include <memory>

#include "cuda/stream_op.h"

namespace hccl::cuda {

// Null unless the plan only moves registered memory over verbs links.
std::unique_ptr<StreamOp> DirectOpFor(Communicator& communicator, const Launch& launch);

}  // namespace hccl::cuda
