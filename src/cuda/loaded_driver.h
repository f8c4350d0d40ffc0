// Uses CUDA's driver only if the program has loaded it. A build without CUDA's headers has this
// too.
#pragma once

namespace hccl::cuda {

// Returns null if the driver is not loaded. This never initialises the driver, because the
// program's forked children could then not use CUDA.
void* FindInLoadedDriver(const char* function);

}  // namespace hccl::cuda
