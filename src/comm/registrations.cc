#include "comm/registrations.h"

#include "base/log.h"

namespace hccl {
namespace {

uint64_t NewRegistrationId() {
  static std::atomic<uint64_t> last_id{0};
  return ++last_id;
}

}  // namespace

void Registrations::Extend(Worker& worker) {
  const MutexLock lock(mutex_);
  if (std::ranges::count(workers_, &worker) == 0) workers_.push_back(&worker);
  for (auto& [id, region] : regions_) {
    if (region.lease == nullptr) Grant(id, region).IgnoreError();
  }
}

StatusOr<uint64_t> Registrations::Add(std::span<std::byte> region) {
  const uint64_t id = NewRegistrationId();
  const MutexLock lock(mutex_);
  Region added = {region};
  const Status status = Grant(id, added);
  if (!status.ok() && added.workers == 0) return status;
  Keep(id, added);
  return id;
}

StatusOr<uint64_t> Registrations::AddOnDevice(const DeviceRegion& region) {
  const uint64_t id = NewRegistrationId();
  const MutexLock lock(mutex_);
  Region added = {region.bytes, 0, std::make_shared<char>()};
  for (Worker* worker : workers_[0]->WithSharers()) {
    Status status;
    worker->WithLinks([&](LinkSet& links) { status = links.RegisterOnDevice(id, region); });
    if (!status.ok()) {
      Withdraw(id, added).IgnoreError();
      return status;
    }
    ++added.workers;
  }
  Keep(id, added);
  return id;
}

std::shared_ptr<const void> Registrations::LeaseOnDevice(std::span<const std::byte> bytes) {
  const MutexLock lock(mutex_);
  const uint64_t id = ids_.NewestHolding(bytes, [&](uint64_t each) {
    mutex_.AssumeHeld();
    return regions_.at(each).lease != nullptr;
  });
  return id != 0 ? regions_.at(id).lease : nullptr;
}

Status Registrations::Remove(uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = regions_.find(id);
  if (found == regions_.end()) {
    return Error(hcclInvalidArgument, "the handle is not a registration of this communicator");
  }
  if (found->second.lease.use_count() > 1) {
    return Error(hcclInvalidUsage,
                 "cannot deregister device memory while a call uses it; wait for its stream first");
  }
  HCCL_RETURN_IF_ERROR(Withdraw(id, found->second));
  regions_.erase(found);
  return OkStatus();
}

void Registrations::AddAllocation(std::span<std::byte> memory) {
  MutexLock lock(mutex_);
  if (allocations_.contains(memory.data())) return;
  lock.Unlock();
  const StatusOr<uint64_t> id = Add(memory);
  if (!id.ok()) {
    return Log(LogLevel::kInfo, "memory from hcclMemAlloc will be copied: %s",
               id.status().message());
  }
  lock.Lock();
  allocations_[memory.data()] = *id;
}

Status Registrations::Revoke(std::span<std::byte> memory) {
  const MutexLock lock(mutex_);
  for (const uint64_t id : ids_.Overlapping(memory)) {
    HCCL_RETURN_IF_ERROR(Withdraw(id, regions_.at(id)));
  }
  if (const auto allocation = allocations_.extract(memory.data())) {
    regions_.erase(allocation.mapped());
  }
  return OkStatus();
}

void Registrations::Keep(uint64_t id, Region region) {
  const std::span<std::byte> memory = region.memory;
  regions_[id] = std::move(region);
  if (!memory.empty()) ids_.Add(id, memory, id);
}

Status Registrations::Grant(uint64_t id, Region& region) {
  for (; !region.memory.empty() && region.workers < workers_.size(); ++region.workers) {
    Status status;
    workers_[region.workers]->WithLinks(
        [&](LinkSet& links) { status = links.Register(id, region.memory); });
    HCCL_RETURN_IF_ERROR(status);
  }
  return OkStatus();
}

Status Registrations::Withdraw(uint64_t id, Region& region) {
  for (; region.workers > 0; --region.workers) {
    Status status;
    workers_[region.workers - 1]->WithLinks([&](LinkSet& links) { status = links.Deregister(id); });
    HCCL_RETURN_IF_ERROR(status);
  }
  ids_.Remove(id, region.memory);
  region.memory = {};
  return OkStatus();
}

}  // namespace hccl
