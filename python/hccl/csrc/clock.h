// The backend's timeouts, toward which time does not count while the process is stopped.
#pragma once

#include "running_clock.h"  // The library's, which python/CMakeLists.txt copies here.

namespace hccl::pytorch {

using Clock = RunningClock;
using Timeout = std::chrono::milliseconds;

// How long work that may never end can delay an exit or the destruction of its group.
constexpr std::chrono::seconds kGrace{2};

// Scripts say "never" with timedelta.max or 0, and the library takes up to a year.
inline Timeout Bounded(Timeout timeout) {
  constexpr Timeout kYear = std::chrono::hours(8760);
  return timeout.count() > 0 ? std::min(timeout, kYear) : kYear;
}

inline Clock::time_point After(Timeout timeout) { return Clock::now() + Bounded(timeout); }

}  // namespace hccl::pytorch
