#include "comm/stream.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "base/process.h"
#include "comm/blocking_call.h"

namespace hccl {
namespace {

Status WaitWhileCapturing() {
  return Error(hcclInvalidUsage,
               "the stream is being captured, so its calls do not run; end the capture, and "
               "launch the graph");
}

}  // namespace

Status Stream::SubmitTogether(std::span<Request> requests) {
  if (requests.empty()) return OkStatus();
  if (std::ranges::all_of(requests, [&](const Request& request) {
        return request.stream == nullptr && request.submitter == requests[0].submitter;
      })) {
    return RunBlocking(*requests[0].submitter, requests);
  }
  return SubmitToStreams(requests);
}

[[gnu::noinline]] Status Stream::SubmitToStreams(std::span<Request> requests) {
  Stream* own = nullptr;
  absl::InlinedVector<Stream*, 16> streams;
  for (Request& request : requests) {
    if (request.stream == nullptr) request.stream = own = &PerThread<Stream>();
    if (std::find(streams.begin(), streams.end(), request.stream) == streams.end()) {
      streams.push_back(request.stream);
    }
  }
  // In one order, so that threads that share streams cannot deadlock.
  std::sort(streams.begin(), streams.end());
  DeviceStream* device = nullptr;
  for (Stream* stream : streams) {
    stream->mutex_.Lock();
    stream->StartGroup();
    if (stream->device_ != nullptr) device = stream->device();
  }
  {
    const absl::Cleanup unlock = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      for (Stream* stream : streams) stream->mutex_.Unlock();
    };
    for (Request& request : requests) {
      Capture* capture = request.stream->capture_.get();
      if (capture == nullptr) continue;
      const auto calls = std::ranges::count(requests, request.stream, &Request::stream);
      HCCL_RETURN_IF_ERROR(capture->Check(request.launch, calls));
      capture->StartGroup();
    }
    // Memory must not run out once some of the calls are under way.
    for (Request& request : requests) {
      if (request.stream->capture_ != nullptr) continue;
      request.stream->WillHelp(request.submitter->WaitStyle(request.stream == own));
    }
    const auto ring = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      for (Request& request : requests) {
        if (Capture* capture = request.stream->capture_.get(); capture != nullptr) {
          HCCL_RETURN_IF_ERROR(capture->Add(request.submitter, request.launch));
        } else if (request.submitter != nullptr) {
          request.stream->Append(*request.submitter, request.launch, request.stream == own);
        }
      }
      return OkStatus();
    };
    HCCL_RETURN_IF_ERROR(device != nullptr ? device->Enqueue(requests, ring) : ring());
  }
  return own != nullptr ? own->Synchronize() : OkStatus();
}

Status Stream::Submit(Submitter& submitter, Launch& launch,
                      const std::shared_ptr<Submitter>& sequencer) {
  const MutexLock lock(mutex_);
  if (capture_ != nullptr) [[unlikely]]
    return Record(&submitter, launch);
  if (sequencer != nullptr) {
    std::shared_ptr<Submitter>& kept = sequencers_[static_cast<size_t>(sequencer->mode())];
    if (kept == nullptr) kept = sequencer;
  }
  return AppendAlone(submitter, launch);
}

inline void Stream::StartGroup() {
  before_group_ = submitted_;
  // A program that waits with the device's own calls learns of an error from the communicator. It
  // never takes it from here, and may then go on with another communicator.
  if (device_ != nullptr) [[unlikely]]
    DropErrorIfRead();
}

[[gnu::noinline]] void Stream::DropErrorIfRead() {
  if (completions_->finished() == submitted_ && completions_->has_error() &&
      !device_->HasUnreadError())
    unreported_.Update(completions_->TakeError());
}

inline Status Stream::AppendAlone(Submitter& submitter, Launch& launch) {
  StartGroup();
  if (device_ != nullptr) [[unlikely]]
    return AppendOnDevice(submitter, launch);
  Append(submitter, launch, /*blocking=*/false);
  return OkStatus();
}

[[gnu::noinline]] Status Stream::AppendOnDevice(Submitter& submitter, Launch& launch) {
  Request request = {&submitter, this, std::move(launch)};
  return device_->Enqueue({&request, 1}, [&] {
    mutex_.AssumeHeld();
    if (request.submitter != nullptr) Append(submitter, request.launch, /*blocking=*/false);
    return OkStatus();
  });
}

Status Stream::SubmitLocal(Launch& launch) {
  const MutexLock lock(mutex_);
  if (!settings_) {
    HCCL_ASSIGN_OR_RETURN(settings_, ReadSettings());
  }
  if (auto* wait = std::get_if<ValueWait>(&launch.operation)) wait->timeout = settings_->timeout;
  if (capture_ != nullptr) return Record(nullptr, launch);
  std::shared_ptr<Submitter>& sequencer = sequencers_[static_cast<size_t>(settings_->mode)];
  if (sequencer == nullptr) {
    HCCL_ASSIGN_OR_RETURN(sequencer, SequencerFor(settings_->mode));
  }
  return AppendAlone(*sequencer, launch);
}

[[gnu::noinline]] Status Stream::Record(const Submitter* submitter, Launch& launch) {
  HCCL_RETURN_IF_ERROR(capture_->Check(launch, 1));
  capture_->StartGroup();
  return capture_->Add(submitter, launch);
}

Status Stream::BeginCapture() {
  if (device_ != nullptr) {
    return Error(hcclInvalidUsage, "a CUDA stream is captured by cudaStreamBeginCapture");
  }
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
  for (const std::shared_ptr<Worker>& worker : style.helped) {
    if (std::find(helped_.begin(), helped_.end(), worker) == helped_.end())
      helped_.push_back(worker);
  }
}

void Stream::Append(Submitter& submitter, Launch& launch, bool blocking) {
  WillHelp(submitter.WaitStyle(blocking));
  launch.completions = completions_.get();
  launch.after = before_group_;
  submitter.Submit(launch, blocking);
  ++submitted_;
}

Status Stream::Synchronize() {
  if (device_ != nullptr) [[unlikely]] {
    if (Status error = device_->Synchronize(); !error.ok()) {
      const MutexLock lock(mutex_);
      if (ResultOf(error) == hcclUnhandledCudaError) device_->Break(error);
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
  const absl::InlinedVector<std::shared_ptr<Worker>, 8> helped(helped_.begin(), helped_.end());
  const Wait wait = {{helped.data(), helped.size()}, spins_, &completions_->advanced()};
  lock.Unlock();
  WaitUntil([&] { return completions_->finished() >= submitted; }, wait);
  lock.Lock();
  return TakeFirstError();
}

std::optional<Status> Stream::Query() {
  AdvanceWorkersWithoutEngine();
  const MutexLock lock(mutex_);
  if (capture_ != nullptr) return WaitWhileCapturing();
  if (device_ != nullptr) {
    const StatusOr<bool> idle = device_->IsIdle();
    if (!idle.ok()) {
      if (ResultOf(idle.status()) == hcclUnhandledCudaError) device_->Break(idle.status());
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
