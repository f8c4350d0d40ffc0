#include "cuda/device_queue.h"

#include "base/log.h"
#include "comm/communicator.h"

namespace hccl {

StatusOr<std::unique_ptr<DeviceQueue>> DeviceQueue::Start(hcclDeviceQueue_t& ring,
                                                          std::span<const std::byte> source,
                                                          uint64_t window,
                                                          Communicator& communicator) {
  Windows& windows = communicator.windows();
  HCCL_ASSIGN_OR_RETURN(const Submitter* submitter, windows.submitter());
  HCCL_ASSIGN_OR_RETURN(Windows::Target target, windows.Find(window));
  // A flush of all peers cannot know where kernels have written.
  for (int peer = 0; peer < communicator.ranks(); ++peer) windows.NoteWrite(peer);

  std::unique_ptr<DeviceQueue> queue(
      new DeviceQueue(ring, source, std::move(target), submitter->runner()));
  HCCL_RETURN_IF_ERROR(queue->StartPolling(submitter->mode()));
  return queue;
}

DeviceQueue::DeviceQueue(hcclDeviceQueue_t& ring, std::span<const std::byte> source,
                         Windows::Target target, std::shared_ptr<Runner> worker)
    : ring_(ring), source_(source), target_(std::move(target)), worker_(std::move(worker)) {
  ring_ = {};
}

Status DeviceQueue::Stop() {
  const Status abandoned = StopPolling();
  error_.Update(AwaitLaunches());
  error_.Update(abandoned);
  return error_;
}

Progress DeviceQueue::Poll() {
  // Even a failure is told only once nothing reads the source. It ends the launches soon.
  if (HasPendingLaunch()) return Progress::kBlocked;
  error_.Update(TakeError());
  if (error_.ok() && done_ < taken_) {
    Publish(done_ = taken_);
    return Progress::kMoved;
  }
  error_.Update(worker_->error());
  // Read before the ring, so that a put from before Stop is seen.
  const bool stops = stopping();
  if (stops) last_ = std::min(last_, taken_ + HCCL_DEVICE_QUEUE_ENTRIES);
  if (error_.ok() && SubmitBatch()) return Progress::kMoved;
  if (error_.ok() && !stops) return Progress::kBlocked;
  Publish(kFailedValue);
  return Progress::kDone;
}

void DeviceQueue::Abandon() { Publish(kFailedValue); }

// Returns whether any put was ready. The puts before a bad one still run.
bool DeviceQueue::SubmitBatch() {
  bool ready = false;
  while (taken_ < last_) {
    const uint64_t number = taken_ + 1;
    const hcclDevicePut_t& put = ring_.puts[number % HCCL_DEVICE_QUEUE_ENTRIES];
    if (__atomic_load_n(&put.number, __ATOMIC_ACQUIRE) != number) break;
    ready = true;
    StatusOr<Launch> launch = LaunchFor(hcclDevicePut_t(put));
    if (!launch.ok()) {
      if (taken_ > done_) break;
      error_ = WithContext(launch.status(), FormatText("put %d of a device queue", number));
      // The host may be waiting for peers that wait for this put.
      Log(LogLevel::kWarn, "%s", error_.message());
      break;
    }
    if (!TrySubmit(*worker_, *std::move(launch))) break;
    ++taken_;
  }
  return ready;
}

StatusOr<Launch> DeviceQueue::LaunchFor(const hcclDevicePut_t& put) const {
  const int ranks = static_cast<int>(target_.sizes.size());
  if (put.peer < 0 || put.peer >= ranks) {
    return Error(hcclInvalidArgument, "the peer is %d, but the ranks are 0 to %d", put.peer,
                 ranks - 1);
  }
  if (put.sigIdx < HCCL_NO_SIGNAL || put.sigIdx >= Windows::kSignals) {
    return Error(hcclInvalidArgument, "sigIdx is %d, but must be HCCL_NO_SIGNAL or from 0 to %d",
                 put.sigIdx, Windows::kSignals - 1);
  }
  if (put.sourceOffset > source_.size() || put.bytes > source_.size() - put.sourceOffset) {
    return Error(hcclInvalidArgument, "%d bytes at offset %d lie outside the source of %d",
                 put.bytes, put.sourceOffset, source_.size());
  }
  static_assert(HCCL_NO_SIGNAL == OpDescriptor::kNoSignal);
  OpDescriptor op = {.count = put.bytes,
                     .offset = put.peerWinOffset,
                     .peer = put.peer,
                     .index = put.sigIdx,
                     .type = OpDescriptor::Type::kPut};
  HCCL_RETURN_IF_ERROR(target_.Resolve(op));
  return Launch{{op, source_.data() + put.sourceOffset}};
}

}  // namespace hccl
