// Serves the ring through which kernels submit puts. A scheduler polls it, and hands the puts that
// are ready to the window's worker in batches, one batch at a time.
#pragma once

#include <span>

#include "comm/windows.h"
#include "hccl/cuda.h"
#include "scheduler/poller.h"
#include "scheduler/stream_commands.h"

namespace hccl {

class DeviceQueue final : private Poller {
 public:
  // It keeps nothing of the communicator but its worker, and so may outlive it.
  static StatusOr<std::unique_ptr<DeviceQueue>> Start(hcclDeviceQueue_t& ring,
                                                      std::span<const std::byte> source,
                                                      uint64_t window, Communicator& communicator);
  ~DeviceQueue() override { Stop().IgnoreError(); }

  // Runs the puts that are in the ring, fails later ones, and returns the first error.
  Status Stop();

 private:
  DeviceQueue(hcclDeviceQueue_t& ring, std::span<const std::byte> source, Windows::Target target,
              std::shared_ptr<Runner> worker);

  Progress Poll() override;
  void Abandon() override;
  bool SubmitBatch();
  StatusOr<Launch> LaunchFor(const hcclDevicePut_t& put) const;
  void Publish(uint64_t done) { StoreWord(ring_.done, done); }

  hcclDeviceQueue_t& ring_;
  const std::span<const std::byte> source_;
  const Windows::Target target_;
  const std::shared_ptr<Runner> worker_;

  // Only Poll uses these, until the polling has stopped.
  uint64_t taken_ = 0;
  uint64_t done_ = 0;
  uint64_t last_ = UINT64_MAX;  // A kernel that goes on submitting must not hold Stop up.
  Status error_;
};

}  // namespace hccl
