// The GPU of a communicator, found as CUDA's runtime would find it.
#pragma once

#include "cuda/driver/driver.h"

namespace hccl::nccl {

struct Gpu {
  CUcontext context;
  int ordinal;
};

// The result has the device's primary context, which is the one that CUDA's runtime uses.
StatusOr<Gpu> GpuNumbered(int ordinal);
// Returns the GPU of this thread's current context, or GPU 0 if there is no context.
StatusOr<Gpu> CurrentGpu();

}  // namespace hccl::nccl
