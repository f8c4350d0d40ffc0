#include "gpu_queue.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <cstdio>
#include <thread>

#include "error.h"
#include "library_streams.h"

namespace hccl::pytorch {
namespace {

// PyTorch hands out pooled streams round-robin, and applications seldom use the high-priority pool.
c10::Stream StreamFromPool(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

}  // namespace

c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void Order(const c10::Stream& leader, const c10::Stream& follower) {
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

void GpuQueue::Claim(c10::Device device) {
  const std::lock_guard lock(mutex_);
  if (!device_) {
    FailurePolicy();  // A bad value is raised here, and not on the watchdog's thread.
    device_ = device;
    communicator_->BeforeFailing([queue = weak_from_this()](const std::string& reason) {
      if (const auto alive = queue.lock()) alive->HandleFailure("hccl: " + reason);
    });
  }
  HCCL_REQUIRE(*device_ == device, "a rank has one GPU in a group: this one has used ", *device_,
               ", but the tensor is on ", device);
}

c10::Stream GpuQueue::SideStream(c10::Device device) {
  Claim(device);
  const std::lock_guard lock(mutex_);
  if (!side_stream_) side_stream_ = StreamFromPool(device);
  return *side_stream_;
}

c10::Stream GpuQueue::SideStreamFor(const Operation& operation) {
  const c10::Device device = operation.buffers.device();
  if (!c10d::isP2POp(operation.type)) return SideStream(device);
  Claim(device);
  const Route route(operation.type, operation.peer, operation.tag);
  const c10::DeviceGuard guard(device);
  const bool capturing = IsCapturing(CurrentStream(device));
  const std::lock_guard lock(mutex_);
  if (const auto found = message_streams_.find(route); found != message_streams_.end()) {
    return found->second;
  }
  // The pool is small, and tags are many, so a route takes over the stream of an idle one. Whether
  // a stream is idle cannot be asked in a capture, nor known of one that a graph has used.
  for (auto each = message_streams_.begin();
       !capturing && !has_captured_ && each != message_streams_.end(); ++each) {
    if (!IsIdle(each->second)) continue;
    const c10::Stream stream = message_streams_.extract(each).mapped();
    return message_streams_.emplace(route, stream).first->second;
  }
  return message_streams_.emplace(route, StreamFromPool(device)).first->second;
}

void GpuQueue::Connect(c10::Device device) {
  std::call_once(connected_, [&] {
    const c10::DeviceGuard guard(device);
    const LibraryStream side = LibraryStreamFor(SideStream(device));
    communicator_->Check(hcclCommConnectGpus(communicator_->handle(), side.handle.get()));
  });
}

std::shared_ptr<c10::Event> GpuQueue::Submit(std::span<Operation> operations,
                                             const c10::Stream& stream) {
  Claim(stream.device());
  const c10::StreamGuard guard(stream);
  const LibraryStream library = LibraryStreamFor(stream);
  // Only a collective shows that all ranks have a GPU, and the trial copies cannot be captured.
  if (!library.capturing && !c10d::isP2POp(operations[0].type)) Connect(stream.device());
  hcclComm* const comm = communicator_->handle();
  communicator_->Check(Together([&] {
    for (const Operation& each : operations) each.rounds[0](comm, library.handle.get());
  }));
  for (Operation& each : operations) each.buffers.CopyBack();
  const auto end = std::make_shared<c10::Event>(stream.device_type());
  end->record(stream);
  const std::lock_guard lock(mutex_);
  has_captured_ |= library.capturing;
  if (!library.capturing) last_ends_[stream] = end;
  return end;
}

std::function<void()> GpuQueue::Fence() {
  std::unique_lock lock(mutex_);
  const std::optional<c10::Device> device = device_;
  lock.unlock();
  if (!device) return [] {};
  const auto events = std::make_shared<std::vector<c10::Event>>();
  for (const c10::Stream& stream : {CurrentStream(*device), SideStream(*device)}) {
    events->emplace_back(device->type()).record(stream);
  }
  // It polls, since the events of a group that fails may never come.
  return [events, communicator = communicator_] {
    for (const c10::Event& event : *events) {
      while (!event.query() && communicator->state() == hcclSuccess) {
        std::this_thread::sleep_for(kGpuPollPeriod);
      }
    }
  };
}

bool GpuQueue::IsIdle(const c10::Stream& stream) const try {
  const auto found = last_ends_.find(stream);
  return found != last_ends_.end() && found->second->query();
} catch (const c10::Error&) {
  return true;  // After a fault on the GPU, nothing more will run.
}

bool GpuQueue::HasPendingWork() const {
  return std::any_of(last_ends_.begin(), last_ends_.end(),
                     [&](const auto& each) { return !IsIdle(each.first); });
}

bool GpuQueue::AwaitIdle(Clock::time_point deadline) {
  // The replays of a graph have no event of ours, and are most likely on the current stream.
  std::unique_lock lock(mutex_);
  std::optional<c10::Event> replays;
  if (has_captured_) replays.emplace(device_->type()).record(CurrentStream(*device_));
  while (HasPendingWork() || (replays && !replays->query())) {
    lock.unlock();
    if (Clock::now() >= deadline) return false;
    if (communicator_->state() != hcclSuccess) return true;
    std::this_thread::sleep_for(kGpuPollPeriod);
    lock.lock();
  }
  return true;
}

void GpuQueue::HandleFailure() {
  if (const std::lock_guard lock(mutex_); !device_ || has_logged_failure_) return;
  hcclResult_t error = hcclSuccess;
  hcclCommGetAsyncError(communicator_->handle(), &error);
  if (error == hcclSuccess || error == hcclAborted) return;
  const std::string reason = hcclGetLastError(communicator_->handle());
  communicator_->RunAbortHooksIfFailed();
  HandleFailure(reason);
}

// A failure that finds no work on the GPU harms no output, and the next call raises it. So a rank
// that is saving its last checkpoint outlives a peer's crash.
void GpuQueue::HandleFailure(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  const OnFailure policy = FailurePolicy();
  // Streams that are released show no sign of the work that failed.
  if (policy != OnFailure::kRelease && !has_captured_ && !HasPendingWork()) return;
  if (std::exchange(has_logged_failure_, true)) return;
  const char* consequence = "The group's last results on the GPU may be undefined.";
  if (policy == OnFailure::kHold) {
    consequence = "The group's streams are held until it is aborted, shrunk or destroyed.";
  } else if (policy == OnFailure::kEndProcess) {
    consequence =
        "Ending the process, so that nothing uses the undefined results on the GPU. A script that "
        "recovers by itself sets TORCH_NCCL_ASYNC_ERROR_HANDLING=2.";
  }
  std::fprintf(stderr, "%s\nhccl: %s\n", reason.c_str(), consequence);
  if (policy == OnFailure::kEndProcess) std::abort();
}

}  // namespace hccl::pytorch
