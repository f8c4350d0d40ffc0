// Buffers of one size in memory that is registered with a NIC. The pool grows by slabs, and never
// shrinks.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "base/mapping.h"

namespace hccl {

// A `Buffer` has a pointer `message`. Its header comes first, and then its body begins a cache
// line.
template <typename Buffer, size_t kHeaderBytes>
class SlabPool {
 public:
  static constexpr size_t kLineBytes = 64;
  static_assert(kHeaderBytes <= kLineBytes);
  static size_t StrideFor(size_t body_bytes) {
    return kLineBytes + (body_bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  }

  SlabPool(size_t body_bytes, size_t buffers_per_slab)
      : stride_(StrideFor(body_bytes)), buffers_per_slab_(buffers_per_slab) {}
  SlabPool(const SlabPool&) = delete;

  Status GrowTo(size_t count) {
    if (count <= size()) return OkStatus();
    // A slab has pages of its own, because ibv_fork_init hides registered pages from a forked
    // child.
    HCCL_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Private((count - size()) * stride_));
    free_.reserve(count);
    const Mapping& slab = slabs_.emplace_back(std::move(mapping));
    StatusOr<Buffer> buffer = Register({slab.data(), slab.size()});
    if (!buffer.ok()) {
      slabs_.pop_back();
      return buffer.status();
    }
    for (size_t offset = kLineBytes - kHeaderBytes; size() < count; offset += stride_) {
      buffer->message = slab.data() + offset;
      free_.push_back(&buffers_.emplace_back(*buffer));
    }
    return OkStatus();
  }

  // Returns null if no buffer is free and the pool cannot grow, and then refusal() says why. After
  // one refusal it does not ask the kernel again, because that is slow.
  Buffer* Take() {
    if (free_.empty() && refusal_.ok()) refusal_ = GrowTo(size() + buffers_per_slab_);
    if (free_.empty()) return nullptr;
    Buffer* buffer = free_.back();  // The last one given back is the likeliest to be in the cache.
    free_.pop_back();
    return buffer;
  }
  void GiveBack(Buffer* buffer) { free_.push_back(buffer); }

  const Status& refusal() const { return refusal_; }
  bool empty() const { return free_.empty(); }
  bool exhausted() const { return empty() && !refusal_.ok(); }
  size_t size() const { return buffers_.size(); }
  size_t taken_bytes() const { return (size() - free_.size()) * stride_; }

 protected:
  ~SlabPool() = default;

 private:
  // Registers a slab, and returns the fields that all of its buffers have in common.
  virtual StatusOr<Buffer> Register(std::span<std::byte> slab) = 0;

  const size_t stride_;
  const size_t buffers_per_slab_;
  std::vector<Mapping> slabs_;
  std::deque<Buffer> buffers_;
  std::vector<Buffer*> free_;
  Status refusal_;
};

}  // namespace hccl
