// Tensors in memory from hcclMemAlloc, which peers and NICs read in place.
#pragma once

#include <ATen/core/Tensor.h>

#include "clock.h"

namespace hccl::pytorch {

// Its memory goes back to the library with its last view.
at::Tensor Empty(at::IntArrayRef shape, at::ScalarType type);

// For DDP's and FSDP's buffers. FSDP allocates in every call, and fresh pages fault in this rank
// and in each peer that reads them. So freed blocks are kept for reuse.
c10::Allocator& BufferAllocator();
at::Tensor Buffer(int64_t elements, at::ScalarType type);

// The watchdog calls this, and so frees the blocks that have not been reused for a while. With
// `keep` false it frees all, and no more are kept until its next call.
void TrimBuffers(bool keep);

}  // namespace hccl::pytorch
