// Whether this process has loaded a GPU's driver, and so may pass pointers that the CPU cannot
// read.
//
// The loader does not announce new libraries, and asking it would slow a small call. So the answer
// is cached, and a negative one is checked again whenever a plan is compiled and at each tick of a
// watchdog.
#pragma once

#include <atomic>
#include <cstdint>

namespace hccl {

enum class DevicePresence : uint8_t { kAbsent, kUnknown, kPresent };

// src/cuda resolves kUnknown. kPresent is final.
inline std::atomic<DevicePresence> device_presence{DevicePresence::kUnknown};

inline bool MayHaveDeviceDriver() {
  return device_presence.load(std::memory_order_relaxed) != DevicePresence::kAbsent;
}

inline void LookForDeviceDriverAgain() {
  DevicePresence absent = DevicePresence::kAbsent;
  device_presence.compare_exchange_strong(absent, DevicePresence::kUnknown);
}

}  // namespace hccl
