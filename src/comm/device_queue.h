// Serves the ring through which kernels submit puts. A sequencer polls it, and hands the puts that
// are ready to the window's worker in batches, one batch at a time.
#pragma once

#include <atomic>
#include <span>

#include "comm/stream.h"
#include "comm/windows.h"
#include "hccl/cuda.h"
#include "offload/watcher.h"

namespace hccl {

class DeviceQueue final : private Watcher {
 public:
  // It keeps nothing of the communicator but its worker, and so may outlive it.
  static StatusOr<std::unique_ptr<DeviceQueue>> Start(hcclDeviceQueue_t& ring,
                                                      std::span<const std::byte> source,
                                                      uint64_t window, Communicator& communicator);
  ~DeviceQueue() { Stop().IgnoreError(); }

  // Runs the puts that are in the ring, fails later ones, and returns the first error.
  Status Stop();

 private:
  DeviceQueue(hcclDeviceQueue_t& ring, std::span<const std::byte> source, Windows::Target target,
              std::shared_ptr<Worker> worker);

  Progress Poll() override;
  void Abandon() override;
  bool SubmitBatch();
  StatusOr<Launch> LaunchFor(const hcclDevicePut_t& put) const;
  void Publish(uint64_t done) { __atomic_store_n(&ring_.done, done, __ATOMIC_RELEASE); }

  hcclDeviceQueue_t& ring_;
  const std::span<const std::byte> source_;
  const Windows::Target target_;
  const std::shared_ptr<Worker> worker_;
  std::atomic<bool> stopping_{false};

  // Only the sequencer uses these, until `stream_` is idle.
  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  const uint64_t finished_at_start_ = completions_->finished();
  uint64_t taken_ = 0;
  uint64_t done_ = 0;
  uint64_t last_ = UINT64_MAX;  // A kernel that goes on submitting must not hold Stop up.
  Status error_;

  std::shared_ptr<Submitter> sequencer_;
  Stream stream_;  // It holds the launch that polls.
};

}  // namespace hccl
