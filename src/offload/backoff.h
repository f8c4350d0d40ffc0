// How a thread with nothing to do waits: it spins briefly, then yields, and then really sleeps.
#pragma once

#include <sched.h>

#include <algorithm>
#include <bitset>
#include <chrono>

#include "absl/functional/function_ref.h"

namespace hccl {

class Backoff {
 public:
  // Spinning suits only a thread that has a core to itself.
  explicit Backoff(bool spins) : spins_(spins) {}

  // How many fruitless passes are worth making before the next Pause.
  int passes() const { return spins_ && waited_ < kSpin ? 64 : 1; }

  void Reset() {
    since_ = {};
    waited_ = {};
  }

  // Returns true when it is time to sleep. `contended` says that another thread is at work, perhaps
  // on this core. `takeovers` counts the times that other threads have done this one's work.
  bool Pause(bool contended, absl::FunctionRef<uint64_t()> takeovers) {
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point()) since_ = now;
    waited_ = now - since_;
    if (!contended && passes() > 1) return false;
    if (waited_ >= kStayAwake || now < no_yield_until_) return true;
    const uint64_t takeovers_before = takeovers();
    sched_yield();
    const auto taken_over = static_cast<int64_t>(takeovers() - takeovers_before);
    // If it slept, those threads would wake it for each launch, only to run that themselves.
    if (taken_over > 0) Reset();
    // Yielding to a thread that computes loses a whole time slice, whereas a sleeper that is woken
    // gets the core back at once. A few slow yields are only a peer that was late for its call.
    const Clock::duration lost = Clock::now() - now - taken_over * kExcusedByTakeover;
    slow_yields_ <<= 1;
    slow_yields_[0] = lost > kStayAwake;
    if (slow_yields_[0] && slow_yields_.count() >= kSlowYieldsToBan) {
      no_yield_until_ = now + std::min<Clock::duration>(16 * lost, kLongestBan);
    }
    return false;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kSpin{50};
  // Some twenty times what it costs to be woken.
  static constexpr std::chrono::microseconds kStayAwake{1000};
  // If takeovers are further apart than this, a launch gains more by starting early than the
  // wake-up costs.
  static constexpr std::chrono::microseconds kExcusedByTakeover{200};
  static constexpr std::chrono::milliseconds kLongestBan{200};
  static constexpr size_t kSlowYieldsToBan = 3;

  static inline thread_local std::bitset<8> slow_yields_;  // A bit for each of the latest yields.
  static inline thread_local Clock::time_point no_yield_until_;
  bool spins_;
  Clock::time_point since_;
  Clock::duration waited_{};
};

}  // namespace hccl
