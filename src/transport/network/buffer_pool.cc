#include "transport/network/buffer_pool.h"

#include <algorithm>

#include "base/log.h"
#include "base/parse.h"

namespace hccl::network {

BufferPool::BufferPool(size_t buffer_bytes, Registrar* registrar, Access access)
    : buffer_bytes_(std::max<size_t>((buffer_bytes + 63) / 64, 1) * 64),
      registrar_(registrar),
      access_(access) {}

Status BufferPool::GrowTo(size_t count) {
  if (count <= size()) return OkStatus();
  // A slab has pages of its own, because ibv_fork_init hides registered pages from a forked child.
  Slab slab;
  HCCL_ASSIGN_OR_RETURN(slab.mapping, Mapping::Private((count - size()) * buffer_bytes_));
  if (registrar_ != nullptr) {
    HCCL_ASSIGN_OR_RETURN(
        slab.registration,
        registrar_->Register({slab.mapping.data(), slab.mapping.size()}, access_));
  }
  free_.reserve(count);
  empty_since.reset();
  const size_t used_before = free_.size();
  const Slab& added = slabs_.emplace_back(std::move(slab));
  for (std::byte* data = added.mapping.data(); size() < count; data += buffer_bytes_) {
    free_.push_back(&slots_.emplace_back(Slot{data, &added.registration, this}));
  }
  // The buffers that have been used stay on top, so that no more pages are touched than needed.
  std::rotate(free_.begin(), free_.begin() + static_cast<ptrdiff_t>(used_before), free_.end());
  return OkStatus();
}

// Registering takes long, so the steps are large and few.
bool BufferPool::Grow() {
  const size_t count = std::max<size_t>(size() / 4, 8);
  if (refusal_.ok()) refusal_ = GrowTo(size() + count);
  if (registrar_ != nullptr && refusal_.ok()) {
    Log(LogLevel::kInfo, "registered %s more, because the buffers in use wait for a stopped rank",
        FormatBytes(count * buffer_bytes_));
  }
  return refusal_.ok();
}

}  // namespace hccl::network
