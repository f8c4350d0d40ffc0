#pragma once

#include "comm/communicator.h"

namespace hccl {

// Tells a new communicator, once it has a handle, of the memory that hcclMemAlloc has given out.
void RegisterAllocations(Communicator& communicator);

// What hcclMemAlloc and hcclMemFree do.
StatusOr<std::span<std::byte>> AllocateShared(size_t bytes);
Status FreeShared(void* pointer);

}  // namespace hccl
