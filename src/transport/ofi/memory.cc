#include "transport/ofi/memory.h"

#include <algorithm>

namespace hccl::ofi {
namespace {

constexpr size_t kLineBytes = 64;
static_assert(sizeof(Header) <= kLineBytes);

}  // namespace

BufferPool::BufferPool(Endpoint& endpoint, size_t body_bytes, uint64_t access)
    : endpoint_(endpoint),
      stride_(kLineBytes + (body_bytes + kLineBytes - 1) / kLineBytes * kLineBytes),
      access_(access) {}

Buffer* BufferPool::Take() {
  // After one failure it does not try to grow again, because that is slow.
  if (free_.empty() && refusal_.ok()) refusal_ = Grow();
  if (free_.empty()) return nullptr;
  Buffer* buffer = free_.back();
  free_.pop_back();
  return buffer;
}

Status BufferPool::Grow() {
  constexpr size_t kSlabBytes = 1 << 20;
  const size_t count = std::clamp<size_t>(kSlabBytes / stride_, 2, 256);
  HCCL_ASSIGN_OR_RETURN(Mapping slab, Mapping::Private(count * stride_));
  const Registration* registration = nullptr;
  if (endpoint_.needs_descriptors() || (access_ & FI_REMOTE_READ) != 0) {
    HCCL_ASSIGN_OR_RETURN(registration, endpoint_.Register({slab.data(), slab.size()}, access_));
  }
  std::byte* first = slabs_.emplace_back(std::move(slab)).data() + kLineBytes - sizeof(Header);
  free_.reserve(buffers_.size() + count);
  for (size_t i = 0; i < count; ++i) {
    buffers_.push_back(
        {.message = first + i * stride_, .registration = registration, .pool = this});
    free_.push_back(&buffers_.back());
  }
  return OkStatus();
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
