// The ways to copy a large frame. Between cores their speeds differ by up to four times, and which
// is fastest depends on the processor and on how far apart the cores are.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hccl {

enum class CopyMethod : uint8_t {
  kVector,     // Ordinary stores, which first fetch each line from whichever cache has it.
  kString,     // x86's `rep movsb`, which may overwrite whole lines without fetching them.
  kStreaming,  // Non-temporal stores, which bypass the caches.
};
inline constexpr size_t kCopyMethods = 3;

// Below this size, memcpy is as good as any of them.
inline constexpr size_t kLargeCopyBytes = 2048;

}  // namespace hccl
