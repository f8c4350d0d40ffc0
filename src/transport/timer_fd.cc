#include "transport/timer_fd.h"

#include <sys/timerfd.h>

#include <algorithm>

namespace hccl {

Status TimerFd::Open() {
  HCCL_ASSIGN_OR_RETURN(timer_, Fd::Open("cannot create a timer", [] {
                          return timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
                        }));
  return OkStatus();
}

void TimerFd::FireBy(Clock::time_point time) {
  if (time >= due_) return;
  due_ = time;
  constexpr int64_t kSecond = 1'000'000'000;
  // Zero would stop the timer.
  const int64_t ns = std::max<int64_t>(Clock::SleepFor(time).count(), 1);
  const itimerspec setting{.it_value = {ns / kSecond, ns % kSecond}};
  timerfd_settime(timer_.get(), 0, &setting, nullptr);
}

// Setting a timerfd also clears any expiry that has not been read.
void TimerFd::Reset() {
  if (due_ == Clock::time_point::max()) return;
  due_ = Clock::time_point::max();
  const itimerspec never{};
  timerfd_settime(timer_.get(), 0, &never, nullptr);
}

}  // namespace hccl
