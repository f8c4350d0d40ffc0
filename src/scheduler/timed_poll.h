// A store to memory wakes nobody, so a thread that waits for one polls. It sleeps between polls,
// for longer the longer it has waited.
#pragma once

#include "base/running_clock.h"
#include "offload/sleep.h"

namespace hccl {

class TimedPoll {
 public:
  using Clock = RunningClock;

  static constexpr std::chrono::microseconds kLongest{2000};
  // A GPU stands idle for as long as the engine oversleeps.
  static constexpr std::chrono::microseconds kLongestForDevice{100};

  // The time since this or LimitSleep was first called after Reset.
  Clock::duration Waited() {
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point()) since_ = now;
    return now - since_;
  }
  void LimitSleep(Sleeper& sleeper, Clock::duration longest = kLongest) {
    sleeper.WakeWithin(std::clamp<Clock::duration>(Waited() / kPerWait, kShortest, longest));
  }
  void Reset() { since_ = {}; }

 private:
  // A store is noticed within a sixteenth of the time that was waited for it, but no sooner.
  static constexpr int kPerWait = 16;
  static constexpr std::chrono::microseconds kShortest{20};

  Clock::time_point since_;
};

}  // namespace hccl
