#include "transport/ofi/memory.h"

#include <algorithm>

namespace hccl::ofi {
namespace {

constexpr size_t kSlabBytes = 1 << 20;

}  // namespace

BufferPool::BufferPool(Endpoint& endpoint, size_t body_bytes, uint64_t access)
    : SlabPool(body_bytes, std::clamp<size_t>(kSlabBytes / StrideFor(body_bytes), 2, 256)),
      endpoint_(endpoint),
      access_(access) {}

StatusOr<Buffer> BufferPool::Register(std::span<std::byte> slab) {
  Buffer buffer{.pool = this};
  if (endpoint_.needs_descriptors() || (access_ & FI_REMOTE_READ) != 0) {
    HCCL_ASSIGN_OR_RETURN(buffer.registration, endpoint_.Register(slab, access_));
  }
  return buffer;
}

Status Regions::Register(uint64_t id, std::span<std::byte> region) {
  if (region.empty() || endpoint_.closed()) return OkStatus();
  StatusOr<const Registration*> registration = endpoint_.Register(region, FI_READ | FI_REMOTE_READ);
  const bool writable = registration.ok();
  // A read-only mapping can still be the source of a zero-copy send.
  if (!writable) registration = endpoint_.Register(region, FI_REMOTE_READ);
  HCCL_RETURN_IF_ERROR(registration.status());
  Add({{id, region, writable}, *registration});
  return OkStatus();
}

}  // namespace hccl::ofi
