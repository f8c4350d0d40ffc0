// Ties a launch to a device's stream. The launch waits until the stream has reached it, and the
// stream until the launch has ended. Both only read and write two words of memory, so an engine
// calls no driver, not even to release the stream after a failure.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "base/running_clock.h"
#include "base/status.h"
#include "offload/timed_poll.h"

namespace hccl {

class Gate {
 public:
  struct Words {
    // Segments that may run. The stream writes it, and the launch clears it as it ends.
    alignas(64) uint64_t reached;
    // Segments that have run; the stream waits for at least so many. It may clear the low half to
    // use the gate again. Open sets the high half, which ends every wait for good.
    alignas(64) uint64_t passed;
  };

  // The stream and the launch take turns, a segment at a time.
  struct Segments {
    uint64_t count = 1;
    // Each runs this many of the plan's iterations, in whole batches. With 0, it runs all of them
    // on the launch's buffers as they are, and the rest has no meaning.
    uint64_t iterations = 0;
    // The launch's buffers then lie in the first of `slots` slots, which segments use in turn. A
    // slot holds only its segment's part of each block, `pitch` elements apart.
    uint64_t pitch = 0;
    uint64_t slots = 1;
    uint64_t slot_bytes = 0;
  };

  // An observer is told how the launch ends, and decides what a failure does to the device's later
  // work.
  class Observer {
   public:
    virtual void OnSuccess() = 0;
    // It calls Open, now or once the stream is released.
    virtual void OnFailure() = 0;
    // An unread error of work that may have written this launch's input.
    virtual Status EarlierFailure() const = 0;
    // How long the stream may take to reach the launch.
    virtual std::chrono::milliseconds timeout() const = 0;

   protected:
    ~Observer() = default;
  };

  using Leases = std::array<std::shared_ptr<const void>, 2>;

  // These are set before the launch is submitted.
  Words* words = nullptr;
  Observer* observer = nullptr;
  bool has_peers = true;  // Otherwise it runs after an earlier failure too, and passes that on.
  bool captured = false;  // Each replay of a device's graph submits the launch anew.
  Segments segments;
  bool between_gpus = false;  // The launch only paces the stream, which moves the data.
  // The launch's buffers are the device's own. It runs once, and until it has ended or failed,
  // the leases keep them registered.
  bool on_device = false;
  Leases leases;

  // Only the thread that holds the worker calls these.

  bool Reached(uint64_t segment) const {
    // In this order, since an earlier failure is recorded before the stream gets here.
    return __atomic_load_n(&words->reached, __ATOMIC_ACQUIRE) > segment &&
           (segment > 0 || !has_peers || EarlierFailure().ok());
  }
  Status EarlierFailure() const { return observer->EarlierFailure(); }
  void Pass() {
    poll_.Reset();
    waiting_since_ = {};
    __atomic_fetch_add(&words->passed, 1, __ATOMIC_RELEASE);
  }
  // The gate may be destroyed as soon as End or Fail has released the stream.
  void End() {
    if (on_device) leases = {};
    observer->OnSuccess();
    __atomic_store_n(&words->reached, 0, __ATOMIC_RELAXED);
    Pass();
  }
  void Fail() {
    if (failed_.exchange(true)) return;
    if (on_device) leases = {};
    observer->OnFailure();
  }

  // Returns an error if the stream will never reach the launch, or has not within the timeout.
  Status Check(bool started) {
    if (broken_.load()) return breakage_;
    if (started) return OkStatus();
    if (has_peers) HCCL_RETURN_IF_ERROR(EarlierFailure());
    const RunningClock::time_point now = RunningClock::now();
    if (waiting_since_ == RunningClock::time_point()) waiting_since_ = now;
    const std::chrono::milliseconds timeout = observer->timeout();
    if (now - waiting_since_ < timeout) return OkStatus();
    return Error(hcclTimeout, "the CUDA stream has not reached it in %.1f s: earlier work is stuck",
                 std::chrono::duration<double>(timeout).count());
  }
  void LimitSleep(Sleeper& sleeper) { poll_.LimitSleep(sleeper, TimedPoll::kLongestForDevice); }

  // Any thread may call these.

  bool failed() const { return failed_.load(); }
  // Lets the stream pass a gate that has failed, in every replay too. It may then be gone at once.
  void Open() { __atomic_fetch_or(&words->passed, kOpen, __ATOMIC_RELEASE); }
  // Whether the stream has come to a gate that has failed, since this was last asked.
  bool TakeArrival() { return __atomic_exchange_n(&words->reached, 0, __ATOMIC_RELAXED) != 0; }
  bool ended() const { return __atomic_load_n(&words->passed, __ATOMIC_ACQUIRE) >= segments.count; }
  // The stream will not do its part. One thread at a time may say so.
  void Break(const Status& why) {
    if (broken_.load()) return;
    breakage_ = why;
    broken_.store(true);
  }

 private:
  static constexpr uint64_t kOpen = uint64_t{1} << 32;

  TimedPoll poll_;
  RunningClock::time_point waiting_since_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> broken_{false};
  Status breakage_;  // Written before broken_ is set.
};

}  // namespace hccl
