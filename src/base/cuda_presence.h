// Whether this process has loaded CUDA's driver, and so may pass pointers that the CPU cannot read.
//
// The loader does not announce new libraries, and asking it would slow a small call. So the answer
// is cached, and a negative one is checked again whenever a plan is compiled and at each tick of a
// watchdog.
#pragma once

#include <atomic>
#include <cstdint>

namespace hccl {

enum class CudaPresence : uint8_t { kAbsent, kUnknown, kPresent };

// src/cuda resolves kUnknown. kPresent is final.
inline std::atomic<CudaPresence> cuda_presence{CudaPresence::kUnknown};

inline bool MayHaveCudaDriver() {
  return cuda_presence.load(std::memory_order_relaxed) != CudaPresence::kAbsent;
}

inline void LookForCudaDriverAgain() {
  CudaPresence absent = CudaPresence::kAbsent;
  cuda_presence.compare_exchange_strong(absent, CudaPresence::kUnknown);
}

}  // namespace hccl
