// The gate between a launch and a CUDA stream. Both only read and write two words of pinned memory,
// so an engine calls no driver, not even to release the stream after a failure.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "offload/gate.h"
#include "scheduler/timed_poll.h"

namespace hccl::cuda {

class FailureTracker;

class StreamGate final : public Gate {
 public:
  struct Words {
    // Segments that may run. The stream writes it, and the launch clears it as it ends.
    alignas(64) uint64_t reached;
    // Segments that have run; the stream waits for at least so many. It may clear the low half to
    // use the gate again. Open sets the high half, which ends every wait for good.
    alignas(64) uint64_t passed;
  };
  using Leases = std::array<std::shared_ptr<const void>, 2>;

  // These are set before the launch is submitted.
  Words* words = nullptr;
  FailureTracker* tracker = nullptr;
  bool has_peers = true;  // Otherwise it runs after an earlier failure too, and passes that on.
  // A launch that is on_device runs once. Until it has ended, these keep its buffers registered.
  Leases leases;

  bool Reached(uint64_t segment) const override;
  Status EarlierFailure() const override;
  Status Check(bool started) override;
  void LimitSleep(Sleeper& sleeper) override {
    poll_.LimitSleep(sleeper, TimedPoll::kLongestForDevice);
  }
  void EndSegment() override;
  void End() override;
  void Fail() override;

  // Any thread may call these.

  bool failed() const { return failed_.load(); }
  // Lets the stream pass a gate that has failed, in every replay too. It may then be gone at once.
  void Open() const { __atomic_fetch_or(&words->passed, kOpen, __ATOMIC_RELEASE); }
  // Whether the stream has come to a gate that has failed, since this was last asked.
  bool TakeArrival() const {
    return __atomic_exchange_n(&words->reached, 0, __ATOMIC_RELAXED) != 0;
  }
  bool ended() const { return __atomic_load_n(&words->passed, __ATOMIC_ACQUIRE) >= segments.count; }
  // The stream will not do its part. One thread at a time may say so.
  void Break(const Status& why);

 private:
  static constexpr uint64_t kOpen = uint64_t{1} << 32;

  TimedPoll poll_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> broken_{false};
  Status breakage_;  // It is written before broken_ is set.
};

}  // namespace hccl::cuda
