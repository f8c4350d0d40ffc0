// A transport's one timer. It is a timerfd, so that it can wake a thread that sleeps in epoll.
#pragma once

#include "base/fd.h"
#include "base/running_clock.h"

namespace hccl {

class TimerFd {
 public:
  using Clock = RunningClock;

  Status Open();
  int fd() const { return timer_.get(); }

  // The timer fires at the earliest time requested since the last Reset. It may fire sooner,
  // because RunningClock must be read often, so a caller whose time has not come requests it again.
  void FireBy(Clock::time_point time);
  void Reset();

 private:
  Fd timer_;
  Clock::time_point due_ = Clock::time_point::max();
};

}  // namespace hccl
