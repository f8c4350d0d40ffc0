// A command that polls memory which a device writes, and submits the launches that it asks for.
#pragma once

#include <atomic>
#include <memory>

#include "scheduler/scheduler.h"
#include "scheduler/stream.h"

namespace hccl {

class Poller : private Command {
 protected:
  // The scheduler calls it until it returns kDone, which it must do soon after stopping() is true.
  virtual Progress Poll() = 0;

  Status StartPolling(Mode mode) {
    HCCL_ASSIGN_OR_RETURN(scheduler_, Scheduler::For(mode));
    // The launch does not own this object, whose destructor must call StopPolling.
    StreamRequest request = {LaunchOf({std::shared_ptr<void>(), static_cast<Command*>(this)}),
                             scheduler_.get()};
    return stream_.Submit(request);
  }
  // Returns an error if the scheduler had abandoned the polling.
  Status StopPolling() {
    stopping_.store(true);
    if (scheduler_ != nullptr) scheduler_->runner()->HandOver();
    return stream_.Drain();
  }
  bool stopping() const { return stopping_.load(); }

  // Only Poll may call these, until StopPolling has returned.

  // The launches that are submitted from now on follow all earlier ones.
  void StartGroup() { before_group_ = submitted_; }
  // Returns false if the doorbell is full.
  bool TrySubmit(Runner& runner, Launch launch) {
    launch.completions = completions_.get();
    launch.after = before_group_;
    launch.for_engine = true;
    const bool accepted = runner.TrySubmitAndWake(launch);
    if (accepted) ++submitted_;
    return accepted;
  }
  bool HasPendingLaunch() const { return completions_->finished() < submitted_; }
  Status TakeError() { return completions_->TakeError(); }

  // It comes after StopPolling, and returns the first error that has not been taken.
  Status AwaitLaunches() {
    WaitUntil([&] { return !HasPendingLaunch(); }, {.event = &completions_->advanced()});
    return TakeError();
  }

 private:
  StatusOr<Progress> Advance(Run& /*run*/) final { return Poll(); }
  void Watch(Run& run, Sleeper& sleeper) final {
    run.poll.LimitSleep(sleeper, TimedPoll::kLongestForDevice);
  }
  std::string Describe() const final { return "a device's requests"; }

  std::atomic<bool> stopping_{false};
  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  uint64_t submitted_ = completions_->finished();
  uint64_t before_group_ = 0;
  std::shared_ptr<Submitter> scheduler_;
  Stream stream_;  // It holds the launch that polls.
};

}  // namespace hccl
