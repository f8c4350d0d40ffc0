// Buffers of one size, which all the links of a transport share. So memory follows the traffic in
// flight, and not the number of links. A pool grows by slabs, and never shrinks.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/mapping.h"
#include "base/running_clock.h"
#include "transport/network/registration.h"

namespace hccl::network {

class BufferPool {
 public:
  struct Slot {
    std::byte* data;  // It begins a cache line.
    const Registration* registration;
    BufferPool* pool;
  };
  struct GiveBack {
    void operator()(Slot* slot) const {
      slot->pool->free_.push_back(slot);
      slot->pool->empty_since.reset();
    }
  };
  // The pool must outlive it.
  using Buffer = std::unique_ptr<Slot, GiveBack>;

  // Without a `registrar`, only the pages that are touched take memory.
  explicit BufferPool(size_t buffer_bytes, Registrar* registrar = nullptr, Access access = {});
  BufferPool(const BufferPool&) = delete;

  Status GrowTo(size_t count);
  // Returns null if no buffer is free. The last one given back is taken first, while it is in the
  // cache.
  Buffer Take() {
    if (free_.empty()) return nullptr;
    Buffer buffer(free_.back());
    free_.pop_back();
    return buffer;
  }
  // Returns false if the pool cannot grow, and then refusal() says why. After one refusal it does
  // not ask the kernel again, because that is slow.
  bool Grow();
  Buffer TakeOrGrow() {
    if (free_.empty()) [[unlikely]]
      Grow();
    return Take();
  }

  const Status& refusal() const { return refusal_; }
  size_t buffer_bytes() const { return buffer_bytes_; }
  size_t size() const { return slots_.size(); }
  size_t available() const { return free_.size(); }

  // A caller that finds no buffer may note the time here. It is cleared when one is given back.
  std::optional<RunningClock::time_point> empty_since;

 private:
  struct Slab {
    Mapping mapping;
    Registration registration;  // It is destroyed before the mapping.
  };

  const size_t buffer_bytes_;
  Registrar* const registrar_;
  const Access access_;
  std::deque<Slab> slabs_;
  std::deque<Slot> slots_;
  std::vector<Slot*> free_;
  Status refusal_;
};

using Buffer = BufferPool::Buffer;

}  // namespace hccl::network
