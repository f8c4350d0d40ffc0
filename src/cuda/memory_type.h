// Finds out what type of memory a pointer refers to.
#pragma once

#include <cstdint>

namespace hccl::cuda {

enum class MemoryType : uint8_t { kPageable, kPinned, kManaged, kDevice };

MemoryType MemoryTypeOf(const void* pointer);
// Managed memory counts as GPU memory, because an access by the host would migrate its pages.
inline bool IsOnGpu(const void* pointer) { return MemoryTypeOf(pointer) >= MemoryType::kManaged; }

}  // namespace hccl::cuda
