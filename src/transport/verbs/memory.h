// Memory that the devices may touch: the transport's own buffers, and the user's regions. All of it
// is registered on every device, so that a frame can change rails with no copy.
#pragma once

#include <deque>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mapping.h"
#include "transport/region_table.h"
#include "transport/verbs/port.h"
#include "transport/verbs/wire.h"

namespace hccl::verbs {

// One range's registrations, by device.
class Pinned {
 public:
  // A key is zero on a device that had failed before the registration.
  uint32_t local_key(int device) const { return each_[device] ? each_[device]->lkey : 0; }
  uint32_t remote_key(int device) const { return each_[device] ? each_[device]->rkey : 0; }

 private:
  friend class Domains;
  std::vector<Owned<ibv_mr>> each_;
};

// A protection domain on each device.
class Domains {
 public:
  Domains(const Library& library, bool relaxed_ordering)
      : library_(library), relaxed_ordering_(relaxed_ordering) {}

  StatusOr<ibv_pd*> Add(const Port& port);
  // The device has failed, and would refuse all memory.
  void Retire(int device) { each_[device].retired = true; }
  // On failure, errno says why.
  StatusOr<Pinned> Pin(std::span<std::byte> bytes, unsigned access) const;
  StatusOr<Pinned> PinDmaBuf(const DeviceRegion& region, unsigned access) const;

 private:
  struct Domain {
    std::shared_ptr<ibv_context> context;
    Owned<ibv_pd> domain;
    bool retired = false;
  };

  StatusOr<Pinned> PinOnEach(size_t bytes, unsigned access,
                             absl::FunctionRef<ibv_mr*(ibv_pd*, unsigned access)> pin) const;

  const Library& library_;
  const bool relaxed_ordering_;
  std::vector<Domain> each_;
};

// Room for one message, placed so that its body begins a cache line.
struct Buffer {
  std::byte* message;
  const Pinned* pinned;
  int device = 0;  // The device whose receive queue it was last posted to.

  std::byte* body() const { return message + sizeof(Header); }
};

// Buffers of one size. It never shrinks.
class BufferPool {
 public:
  BufferPool(const Domains& domains, size_t body_bytes);

  Status GrowTo(size_t count);
  // Adds a few buffers. After a refusal it no longer asks the kernel, as that is slow.
  void TryToGrow();
  const Status& refusal() const { return refusal_; }

  // Null if none is free. The last one given back is the likeliest to be in the cache.
  Buffer* Take() {
    if (free_.empty()) return nullptr;
    Buffer* buffer = free_.back();
    free_.pop_back();
    return buffer;
  }
  void GiveBack(Buffer* buffer) { free_.push_back(buffer); }

  bool empty() const { return free_.empty(); }
  size_t size() const { return buffers_.size(); }
  size_t stride() const { return stride_; }

 private:
  struct Slab {
    Mapping mapping;
    Pinned pinned;
  };

  const Domains& domains_;
  size_t stride_;
  std::deque<Slab> slabs_;
  std::deque<Buffer> buffers_;
  std::vector<Buffer*> free_;
  Status refusal_;
};

// Buffers for frames on their way out. It grows with use, up to a budget.
class SendPool {
 public:
  SendPool(const Domains& domains, size_t body_bytes, size_t budget)
      : pool_(domains, body_bytes), budget_(budget) {}

  Status GrowTo(size_t count) { return pool_.GrowTo(count); }
  // Returns null if the caller must wait for sends to complete. A lane with no send in flight may
  // exceed the budget, so that peers that are slow to poll cannot hold up the others.
  Buffer* Take(bool may_pass_budget);
  void GiveBack(Buffer* buffer) { pool_.GiveBack(buffer); }
  bool exhausted() const;

  // A lane may keep a buffer that it has reserved for as long as it likes.
  void CountReserved(int change) { reserved_ += change; }
  // An error if no buffer will come back by itself, and no more can be pinned.
  Status CanSend() const { return reserved_ < pool_.size() ? OkStatus() : pool_.refusal(); }

 private:
  BufferPool pool_;
  const size_t budget_;
  size_t reserved_ = 0;
};

struct Region : RegisteredRegion {
  Pinned pinned;
  bool on_device = false;
};
using RegionUse = std::unique_ptr<Region, EndTransfer>;

class Regions final : public RegionTable<Region>, private DeviceRegistry {
 public:
  explicit Regions(const Domains& domains) : domains_(domains) { device_registry_ = this; }

  Status Register(uint64_t id, std::span<std::byte> region) override;
  Status RegisterOnDevice(uint64_t id, const DeviceRegion& region) override;

 private:
  const Domains& domains_;
};

}  // namespace hccl::verbs
