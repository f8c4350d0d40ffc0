// A sequence of launches, on any communicators, that run one after another.
#pragma once

#include <array>
#include <span>

#include "base/mutex.h"
#include "scheduler/capture.h"
#include "scheduler/device_stream.h"

namespace hccl {

class Stream {
 public:
  explicit Stream(std::unique_ptr<DeviceStream> device = nullptr);
  // A completion counter must have nothing pending when it is recycled.
  ~Stream() { Drain().IgnoreError(); }

  DeviceStream* device() const { return device_.get(); }
  const CompletionCounter& completions() const { return *completions_.get(); }

  // Submits one launch, after all earlier ones.
  Status Submit(StreamRequest& request);
  // The same for a command. `make` is given the timeout, and returns the command.
  Status SubmitCommand(absl::FunctionRef<std::shared_ptr<Command>(std::chrono::milliseconds)> make);
  // Keeps a scheduler's engine running for as long as the stream lives.
  void Keep(const std::shared_ptr<Submitter>& scheduler);

  // These three are for a stream that a thread keeps for its blocking calls. No other thread uses
  // it, so the first two take no lock.

  // Returns nothing if it has started none of the calls: see Worker::InLine.
  template <size_t kExtent>
  std::optional<Status> TryRunInLine(const Submitter& submitter,
                                     std::span<InLineCall, kExtent> calls)
      ABSL_NO_THREAD_SAFETY_ANALYSIS;
  // Submits the launch, and waits for it.
  Status RunBlocking(StreamRequest& request) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  // Submits a group: launches that may run side by side, each after its stream's earlier work.
  // Those that have no stream get this one, and are waited for. Clang's thread-safety analysis
  // cannot follow a number of locks that is known only at run time.
  Status SubmitTogether(std::span<StreamRequest> requests) ABSL_NO_THREAD_SAFETY_ANALYSIS;

  // These give the first error since the last one was given, once nothing is pending.
  Status Synchronize();
  // Synchronizes a stream that has a device. It leaves out an error that was read from its
  // communicator.
  Status SynchronizeForReuse();
  // The result is empty while launches are pending.
  std::optional<Status> Query();
  // DeviceStream::Sweep, without waiting. A stream that another thread is using is not idle.
  bool SweepDevice();
  // Synchronize, after dropping a capture that was not ended.
  Status Drain();
  void PauseTimeout(bool paused) { completions_->set_timeout_paused(paused); }

  // In between, launches are recorded, and not run. The stream must have no device.
  Status BeginCapture();
  StatusOr<std::unique_ptr<Capture>> EndCapture();
  // Whether BeginCapture or its device is capturing it.
  bool capturing() {
    const MutexLock lock(mutex_);
    return capture_ != nullptr || (device_ != nullptr && device_->IsCapturing());
  }

 private:
  Status AwaitBlocking(const Submitter& submitter) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  void WillHelp(const Wait& style) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Append(StreamRequest& request, bool blocking) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropErrorIfRead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status AwaitLaunches();
  Status TakeFirstError() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  const std::unique_ptr<DeviceStream> device_;
  Mutex mutex_;
  uint64_t submitted_ ABSL_GUARDED_BY(mutex_) = completions_->finished();
  // The count of finished launches that those now being submitted wait for.
  uint64_t before_group_ ABSL_GUARDED_BY(mutex_) = 0;
  // An error that Synchronize has yet to return, but that no longer fails later launches.
  Status unreported_ ABSL_GUARDED_BY(mutex_);
  // These two say how to wait for the launches that may be pending.
  Runners helped_ ABSL_GUARDED_BY(mutex_);
  bool spins_ ABSL_GUARDED_BY(mutex_) = true;
  std::unique_ptr<Capture> capture_ ABSL_GUARDED_BY(mutex_);
  std::array<std::shared_ptr<Submitter>, 3> schedulers_ ABSL_GUARDED_BY(mutex_);  // By mode.
  // They are read for the first command, which has no communicator to take them from.
  std::optional<Settings> settings_ ABSL_GUARDED_BY(mutex_);
};

template <size_t kExtent>
std::optional<Status> Stream::TryRunInLine(const Submitter& submitter,
                                           std::span<InLineCall, kExtent> calls) {
  if (submitter.in_line_worker() == nullptr) [[unlikely]]
    return std::nullopt;
  {
    Worker::InLine hold(*submitter.in_line_worker(), *completions_, submitted_);
    if (!hold.TryStart(calls, submitter.may_spin().caller)) [[unlikely]]
      return std::nullopt;
    if (hold.queued() == 0) [[likely]]
      return OkStatus();
    submitted_ += hold.queued();
  }
  return AwaitBlocking(submitter);
}

}  // namespace hccl
