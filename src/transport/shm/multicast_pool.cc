#include "transport/shm/multicast_pool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "transport/shm/shm_lane.h"

namespace hccl {

StatusOr<Fd> CreateSharedFile(size_t bytes) {
  HCCL_ASSIGN_OR_RETURN(Fd file, Fd::Open("cannot create shared memory", [] {
                          return memfd_create("hccl", MFD_CLOEXEC | MFD_ALLOW_SEALING);
                        }));
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return SystemError("cannot size shared memory");
  }
  return file;
}

size_t MulticastPool::BytesFor(const LinkShape& shape) {
  return BuffersFor(shape) * ShmLane::Stride(shape);
}

MulticastPool::MulticastPool(const LinkShape& shape)
    : stride_(ShmLane::Stride(shape)), buffers_(BuffersFor(shape)) {}

std::byte* MulticastPool::Find(const Key& key) {
  const auto found = std::ranges::find(buffers_, key, &Buffer::key);
  return found != buffers_.end() ? memory_.data() + (found - buffers_.begin()) * stride_ : nullptr;
}

// Buffers are taken in turn, so that a batch's frames last until all peers have been sent them.
// Each run starts with the first, which is the likeliest to be still in the cache.
std::byte* MulticastPool::Acquire(const Key& key) {
  if (memory_.data() == nullptr && !Map()) return nullptr;
  if (std::exchange(last_run_, key.run) != key.run) next_ = 0;
  for (size_t tried = 0; tried < buffers_.size(); ++tried) {
    const size_t number = next_++ % buffers_.size();
    if (!buffers_[number].IsFree()) continue;
    buffers_[number].key = key;
    return memory_.data() + number * stride_;
  }
  return nullptr;
}

bool MulticastPool::Buffer::IsFree() {
  while (!readers.empty() && readers.back().lane->PeerHasReleased(readers.back().frames)) {
    readers.pop_back();
  }
  return readers.empty() && !retired;
}

bool MulticastPool::Map() {
  if (unavailable_) return false;
  const size_t bytes = buffers_.size() * stride_;
  StatusOr<Fd> file = CreateSharedFile(bytes);
  StatusOr<Mapping> memory = file.ok() ? Mapping::Shared(file->get(), bytes) : file.status();
  unavailable_ = !memory.ok();
  if (unavailable_) return false;
  file_ = *std::move(file);
  memory_ = *std::move(memory);
  return true;
}

std::optional<size_t> MulticastPool::NumberOf(const std::byte* data) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(memory_.data());
  return offset < memory_.size() ? std::optional(offset / stride_) : std::nullopt;
}

void MulticastPool::Reserve(size_t readers) {
  for (Buffer& buffer : buffers_) buffer.readers.reserve(std::bit_ceil(readers));
}

void MulticastPool::Forget(ShmLane& lane) {
  for (Buffer& buffer : buffers_) {
    buffer.retired |=
        std::erase_if(buffer.readers, [&](const Reader& each) { return each.lane == &lane; }) > 0;
  }
}

}  // namespace hccl
