// A sequence of launches, on any communicators, that run one after another.
#pragma once

#include <array>
#include <span>

#include "base/mutex.h"
#include "comm/capture.h"
#include "comm/device_stream.h"

namespace hccl {

class Stream {
 public:
  using Request = StreamRequest;

  explicit Stream(std::unique_ptr<DeviceStream> device = nullptr) : device_(std::move(device)) {
    PrepareToWait();
  }
  // A completion counter must have nothing pending when it is recycled.
  ~Stream() { Drain().IgnoreError(); }

  DeviceStream* device() const { return device_.get(); }
  const CompletionCounter& completions() const { return *completions_.get(); }

  // Submits one launch, after all earlier ones. The stream keeps `sequencer`, if it is given one.
  Status Submit(Submitter& submitter, Launch& launch,
                const std::shared_ptr<Submitter>& sequencer = nullptr);
  // The same for a launch that needs no communicator.
  Status SubmitLocal(Launch& launch);
  // Submits launches that may run side by side, each after its stream's earlier work. Then it waits
  // for those that have no stream.
  static Status SubmitTogether(std::span<Request> requests);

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

  // In between, launches are recorded, and not run.
  Status BeginCapture();
  // Whether BeginCapture or its device is capturing it.
  bool capturing() {
    const MutexLock lock(mutex_);
    return capture_ != nullptr || (device_ != nullptr && device_->IsCapturing());
  }
  StatusOr<std::unique_ptr<Capture>> EndCapture();

 private:
  // The analysis cannot follow a number of locks that is known only at run time.
  static Status SubmitToStreams(std::span<Request> requests) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  void WillHelp(const Wait& style) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Append(Submitter& submitter, Launch& launch, bool blocking)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartGroup() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropErrorIfRead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status AppendAlone(Submitter& submitter, Launch& launch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status AppendOnDevice(Submitter& submitter, Launch& launch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status AwaitLaunches();
  Status Record(const Submitter* submitter, Launch& launch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status TakeFirstError() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  const std::unique_ptr<DeviceStream> device_;
  Mutex mutex_;
  uint64_t submitted_ ABSL_GUARDED_BY(mutex_) = completions_->finished();
  uint64_t before_group_ ABSL_GUARDED_BY(mutex_) = 0;
  Status unreported_
      ABSL_GUARDED_BY(mutex_);  // An error that later launches are not to suffer from.
  // How to wait for the launches that may be pending.
  Workers helped_ ABSL_GUARDED_BY(mutex_);
  bool spins_ ABSL_GUARDED_BY(mutex_) = true;
  std::unique_ptr<Capture> capture_ ABSL_GUARDED_BY(mutex_);
  // There is one for each mode. They must have their engines until the stream's launches have
  // finished.
  std::array<std::shared_ptr<Submitter>, 3> sequencers_ ABSL_GUARDED_BY(mutex_);
  std::optional<Settings> settings_
      ABSL_GUARDED_BY(mutex_);  // Read for the first launch that has no communicator.
};

}  // namespace hccl
