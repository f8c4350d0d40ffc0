#include "transport/network/registration.h"

namespace hccl::network {

Status Regions::Register(uint64_t id, std::span<std::byte> bytes) {
  if (bytes.empty()) return OkStatus();
  Access access = {.local_write = true, .remote_read = true, .remote_write = peers_write_};
  StatusOr<Registration> registration = registrar_->Register(bytes, access);
  if (!registration.ok()) {
    // A read-only mapping can still be the source of a zero-copy send.
    access = {.remote_read = true};
    registration = registrar_->Register(bytes, access);
  }
  HCCL_RETURN_IF_ERROR(registration.status());
  Add(id, {bytes, access, *std::move(registration)});
  return OkStatus();
}

void Regions::Add(uint64_t id, Region region) {
  Region& added = regions_.emplace(id, std::move(region)).first->second;
  index_.Add(id, added.bytes, &added);
}

Status Regions::Deregister(uint64_t id) {
  const auto found = regions_.find(id);
  if (found == regions_.end()) return OkStatus();
  if (found->second.transfers > 0) {
    return Error(hcclInvalidUsage, "cannot deregister a buffer while a transfer uses it");
  }
  index_.Remove(id, found->second.bytes);
  regions_.erase(found);
  return OkStatus();
}

void Regions::CoverAllMemory(Registration registration) {
  all_memory_ = {.access = {.local_write = true}, .registration = std::move(registration)};
}

RegionUse Regions::Use(std::span<const std::byte> bytes, bool to_write) {
  if (bytes.empty()) return nullptr;
  Region* region = index_.NewestHolding(
      bytes, [&](const Region* each) { return each->access.local_write || !to_write; });
  if (region == nullptr && all_memory_) region = &*all_memory_;
  return region != nullptr ? BeginTransfer(*region) : nullptr;
}

}  // namespace hccl::network
