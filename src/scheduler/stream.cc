#include "scheduler/stream.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "scheduler/scheduler.h"

namespace hccl {
namespace {

Status WaitWhileCapturing() {
  return Error(hcclInvalidUsage,
               "the stream is being captured, so its calls do not run; end the capture, and "
               "launch the graph");
}

}  // namespace

Stream::Stream(std::unique_ptr<DeviceStream> device) : device_(std::move(device)) {
  PrepareToWait();
  helped_.reserve(4);  // Whether a blocking call needs it depends on timing.
}

Status Stream::RunBlocking(StreamRequest& request) {
  before_group_ = submitted_;
  Append(request, /*blocking=*/true);
  return AwaitBlocking(*request.submitter);
}

[[gnu::noinline]] Status Stream::AwaitBlocking(const Submitter& submitter) {
  const auto is_idle = [this, submitted = submitted_] {
    return completions_->finished() == submitted;
  };
  if (!is_idle()) {
    Wait wait = submitter.WaitStyle();
    wait.event = &completions_->advanced();
    WaitUntil(is_idle, wait);
  }
  return completions_->TakeError();
}

[[gnu::noinline]] Status Stream::SubmitTogether(std::span<StreamRequest> requests) {
  Stream* own = nullptr;
  absl::InlinedVector<Stream*, 16> streams;
  for (StreamRequest& request : requests) {
    if (request.stream == nullptr) request.stream = own = this;
    if (std::find(streams.begin(), streams.end(), request.stream) == streams.end()) {
      streams.push_back(request.stream);
    }
  }
  // In one order, so that threads that share streams cannot deadlock.
  std::sort(streams.begin(), streams.end());
  DeviceStream* device = nullptr;
  for (Stream* stream : streams) {
    stream->mutex_.Lock();
    stream->before_group_ = stream->submitted_;
    if (stream->device_ == nullptr) continue;
    stream->DropErrorIfRead();
    device = stream->device();
  }
  {
    const absl::Cleanup unlock = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      for (Stream* stream : streams) stream->mutex_.Unlock();
    };
    for (StreamRequest& request : requests) {
      Capture* capture = request.stream->capture_.get();
      if (capture == nullptr) continue;
      const auto calls = std::ranges::count(requests, request.stream, &StreamRequest::stream);
      HCCL_RETURN_IF_ERROR(capture->Check(request.launch, calls));
      capture->StartGroup();
    }
    // Memory must not run out once some of the calls are under way.
    for (StreamRequest& request : requests) {
      if (request.stream->capture_ != nullptr) continue;
      request.stream->WillHelp(request.submitter->WaitStyle());
    }
    const auto ring = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      for (StreamRequest& request : requests) {
        if (Capture* capture = request.stream->capture_.get(); capture != nullptr) {
          HCCL_RETURN_IF_ERROR(capture->Add(*request.submitter, request.launch));
        } else if (request.submitter != nullptr) {
          request.stream->Append(request, request.stream == own);
        }
      }
      return OkStatus();
    };
    HCCL_RETURN_IF_ERROR(device != nullptr ? device->Enqueue(requests, ring) : ring());
  }
  return own != nullptr ? own->Synchronize() : OkStatus();
}

[[gnu::flatten]] Status Stream::Submit(StreamRequest& request) {
  request.stream = this;
  MutexLock lock(mutex_);
  if (capture_ != nullptr || device_ != nullptr) [[unlikely]] {
    lock.Unlock();
    return SubmitTogether({&request, 1});
  }
  before_group_ = submitted_;
  WillHelp(request.submitter->WaitStyle());
  Append(request, /*blocking=*/false);
  return OkStatus();
}

Status Stream::SubmitCommand(
    absl::FunctionRef<std::shared_ptr<Command>(std::chrono::milliseconds)> make) {
  MutexLock lock(mutex_);
  if (!settings_) {
    HCCL_ASSIGN_OR_RETURN(settings_, ReadSettings());
  }
  std::shared_ptr<Submitter>& scheduler = schedulers_[static_cast<size_t>(settings_->mode)];
  if (scheduler == nullptr) {
    HCCL_ASSIGN_OR_RETURN(scheduler, Scheduler::For(settings_->mode));
  }
  StreamRequest request = {LaunchOf(make(settings_->timeout)), scheduler.get()};
  lock.Unlock();
  return Submit(request);
}

void Stream::Keep(const std::shared_ptr<Submitter>& scheduler) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Submitter>& kept = schedulers_[static_cast<size_t>(scheduler->mode())];
  if (kept == nullptr) kept = scheduler;
}

// A program that waits with the device's own calls learns of an error from the communicator. It
// never takes it from here, and may then go on with another communicator.
void Stream::DropErrorIfRead() {
  if (completions_->finished() == submitted_ && completions_->has_error() &&
      !device_->HasUnreadError()) {
    unreported_.Update(completions_->TakeError());
  }
}

Status Stream::BeginCapture() {
  const MutexLock lock(mutex_);
  if (capture_ != nullptr) return Error(hcclInvalidUsage, "the stream is being captured already");
  capture_ = std::make_unique<Capture>();
  return OkStatus();
}

StatusOr<std::unique_ptr<Capture>> Stream::EndCapture() {
  const MutexLock lock(mutex_);
  if (capture_ != nullptr) return std::move(capture_);
  return Error(hcclInvalidUsage, "there is no hcclStreamBeginCapture to end");
}

Status Stream::Drain() {
  MutexLock lock(mutex_);
  capture_.reset();
  lock.Unlock();
  return AwaitLaunches();  // The device's stream may be gone.
}

void Stream::WillHelp(const Wait& style) {
  spins_ &= style.spins;
  for (const std::shared_ptr<Runner>& runner : style.helped) {
    if (std::ranges::count(helped_, runner) == 0) helped_.push_back(runner);
  }
}

void Stream::Append(StreamRequest& request, bool blocking) {
  request.launch.completions = completions_.get();
  request.launch.after = before_group_;
  request.submitter->Submit(request.launch, blocking);
  ++submitted_;
}

Status Stream::Synchronize() {
  if (device_ != nullptr) [[unlikely]] {
    if (Status error = device_->Synchronize(); !error.ok()) {
      const MutexLock lock(mutex_);
      device_->OnError(error);
      return error;
    }
  }
  return AwaitLaunches();
}

Status Stream::SynchronizeForReuse() {
  HCCL_RETURN_IF_ERROR(device_->Synchronize());
  {
    const MutexLock lock(mutex_);
    DropErrorIfRead();
    unreported_ = OkStatus();
  }
  return AwaitLaunches();
}

bool Stream::SweepDevice() {
  if (device_ == nullptr) return true;
  if (!mutex_.TryLock()) return false;
  const MutexLock lock(mutex_, std::adopt_lock);
  return device_->Sweep();
}

Status Stream::AwaitLaunches() {
  MutexLock lock(mutex_);
  if (capture_ != nullptr) return WaitWhileCapturing();
  const uint64_t submitted = submitted_;
  // A copy, since another thread may submit meanwhile.
  const absl::InlinedVector<std::shared_ptr<Runner>, 8> helped(helped_.begin(), helped_.end());
  const Wait wait = {{helped.data(), helped.size()}, spins_, &completions_->advanced()};
  lock.Unlock();
  WaitUntil([&] { return completions_->finished() >= submitted; }, wait);
  lock.Lock();
  return TakeFirstError();
}

std::optional<Status> Stream::Query() {
  AdvanceRunnersWithoutEngine();
  const MutexLock lock(mutex_);
  if (capture_ != nullptr) return WaitWhileCapturing();
  if (device_ != nullptr) {
    const StatusOr<bool> idle = device_->IsIdle();
    if (!idle.ok()) {
      device_->OnError(idle.status());
      return idle.status();
    }
    if (!*idle) return std::nullopt;
  }
  return completions_->finished() == submitted_ ? std::optional(TakeFirstError()) : std::nullopt;
}

Status Stream::TakeFirstError() {
  if (completions_->finished() == submitted_) {
    helped_.clear();
    spins_ = true;
  }
  unreported_.Update(completions_->TakeError());
  if (device_ != nullptr) [[unlikely]]
    unreported_.Update(device_->MarkErrorsRead());
  return std::exchange(unreported_, OkStatus());
}

}  // namespace hccl
