// Memory that the provider may touch: the transport's own buffers, and the user's regions.
#pragma once

#include "transport/ofi/endpoint.h"
#include "transport/ofi/wire.h"
#include "transport/region_table.h"
#include "transport/slab_pool.h"

namespace hccl::ofi {

class BufferPool;

// Room for one message or frame, placed so that its body begins a cache line. A buffer is in one
// operation at a time, and is that operation's context.
struct Buffer {
  enum class Use : uint8_t { kReceive, kFrame, kAck, kRead, kSleepNotice };

  fi_context2 scratch;  // The provider owns this until the operation completes.
  std::byte* message;
  const Registration* registration;  // Null if the provider needs none.
  BufferPool* pool;
  // All but a receive are for a link, which may be gone by the time that they complete.
  Use use;
  uint32_t lane;
  uint64_t link;
  uint64_t number;       // The frame's sequence number.
  uint64_t ack_arrived;  // The `arrived` count of the ack in the message.

  std::byte* body() const { return message + sizeof(Header); }
  void* descriptor() const { return registration != nullptr ? registration->descriptor : nullptr; }
  void GiveBack();
};
static_assert(offsetof(Buffer, scratch) == 0);

// The endpoint must close before the pool is destroyed.
class BufferPool final : public SlabPool<Buffer, sizeof(Header)> {
 public:
  BufferPool(Endpoint& endpoint, size_t body_bytes, uint64_t access);

 private:
  StatusOr<Buffer> Register(std::span<std::byte> slab) override;

  Endpoint& endpoint_;
  const uint64_t access_;
};

inline void Buffer::GiveBack() { pool->GiveBack(this); }

struct Region : RegisteredRegion {
  const Registration* registration;
};
using RegionUse = std::unique_ptr<Region, EndTransfer>;

class Regions final : public RegionTable<Region> {
 public:
  explicit Regions(Endpoint& endpoint) : endpoint_(endpoint) {}

  Status Register(uint64_t id, std::span<std::byte> region) override;

 private:
  void OnRemoval(const Region& region) override { endpoint_.Deregister(region.registration); }

  Endpoint& endpoint_;
};

}  // namespace hccl::ofi
