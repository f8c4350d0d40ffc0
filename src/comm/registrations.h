// The regions of memory that a communicator's links may use directly.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "base/range_index.h"
#include "offload/worker.h"

namespace hccl {

inline bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

class Registrations {
 public:
  // Gives a worker the regions, those that exist and later ones, as far as it can take them.
  void Extend(Worker& worker);

  // The id is never 0, and never given out again.
  StatusOr<uint64_t> Add(std::span<std::byte> region);
  // Registers a device's memory for RDMA. The worker for one-sided operations does not get it.
  StatusOr<uint64_t> AddOnDevice(const DeviceRegion& region);
  // Null unless such a region holds all of `bytes`. It cannot be removed while the lease lasts.
  std::shared_ptr<const void> LeaseOnDevice(std::span<const std::byte> bytes);
  Status Remove(uint64_t id);
  // Registers memory from hcclMemAlloc until it is revoked. If that fails, links copy it.
  void AddAllocation(std::span<std::byte> memory);
  // Ends the links' access to memory that is about to be unmapped. The ids can still be removed.
  Status Revoke(std::span<std::byte> memory);

 private:
  struct Region {
    std::span<std::byte> memory;
    size_t workers = 0;                 // How many of `workers_` have it.
    std::shared_ptr<const void> lease;  // Only on a device.
  };

  void Keep(uint64_t id, Region region) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Grant(uint64_t id, Region& region) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Withdraw(uint64_t id, Region& region) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::vector<Worker*> workers_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Region> regions_ ABSL_GUARDED_BY(mutex_);  // Empty once revoked.
  RangeIndex<uint64_t> ids_ ABSL_GUARDED_BY(mutex_);  // Of the regions that are not empty.
  std::map<const std::byte*, uint64_t> allocations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
