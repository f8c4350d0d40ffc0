// A transport's one timer, as a descriptor, so that it wakes a thread that sleeps.
#pragma once

#include "base/fd.h"
#include "base/running_clock.h"

namespace hccl {

class Alarm {
 public:
  using Clock = RunningClock;

  Status Open();
  int fd() const { return timer_.get(); }

  // It rings at the earliest of the times asked for since it was last reset. It may ring sooner,
  // since the clock must be read often, and whoever still waits then asks again.
  void RingBy(Clock::time_point time);
  void Reset();

 private:
  Fd timer_;
  Clock::time_point due_ = Clock::time_point::max();
};

}  // namespace hccl
