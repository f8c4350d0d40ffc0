// The clock for timeouts. It leaves out the time for which this process was stopped, by SIGSTOP, a
// debugger or a cgroup freeze, since that is no delay of whatever the process was waiting for.
//
// The kernel does not report all such stops, so they are inferred: a thread that waits for a
// deadline reads the clock at least every kLongestSleep, and so a much longer gap between any two
// readings in the process is a stop. The clock therefore runs slow while nobody waits on it, and is
// no use for measurements.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace hccl {

class RunningClock {
 public:
  using duration = std::chrono::nanoseconds;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<RunningClock>;
  static constexpr bool is_steady = false;  // It never goes back, but its rate is not constant.

  static constexpr std::chrono::milliseconds kLongestSleep{100};
  // The most that one stop adds to the clock.
  static constexpr std::chrono::milliseconds kLongestGap = 2 * kLongestSleep;

  // For any thread. It takes no lock.
  static time_point now() noexcept {
    for (;;) {
      duration skipped = skipped_.load();
      duration latest = latest_.load();
      const duration time = std::chrono::steady_clock::now().time_since_epoch() - skipped;
      if (latest != duration::zero() && time - latest > kLongestGap) {
        // All threads wake together, and only one of them may subtract the stop.
        if (skipped_.compare_exchange_strong(skipped, skipped + (time - latest - kLongestGap))) {
          latest_.compare_exchange_strong(latest, latest + kLongestGap);
        }
      } else if (skipped_.load() == skipped) {
        // Rare stores keep the cache line shared among threads that poll.
        if (time - latest > kStorePeriod) latest_.compare_exchange_strong(latest, time);
        return time_point(time);
      }
    }
  }

  // How long a thread may sleep before it compares `deadline` with the clock again.
  static duration SleepFor(time_point deadline) {
    const time_point time = now();
    return deadline <= time ? duration::zero() : std::min<duration>(deadline - time, kLongestSleep);
  }

  // Takes the place of `condition.wait_until`, which would sleep too long. Returns `done()`.
  template <typename Condition, typename Lock, typename Predicate>
  static bool WaitUntil(Condition& condition, Lock& lock, time_point deadline, Predicate done) {
    while (!condition.wait_for(lock, SleepFor(deadline), done)) {
      if (now() >= deadline) return false;
    }
    return true;
  }

 private:
  static constexpr std::chrono::milliseconds kStorePeriod{1};

  static inline std::atomic<duration> skipped_{duration::zero()};  // The sum of the stops.
  static inline std::atomic<duration> latest_{duration::zero()};   // A recent reading.
};

}  // namespace hccl
