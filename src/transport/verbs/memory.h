// Memory that the devices may touch: the transport's own buffers, and the user's regions. All of it
// is registered on every device, so that a frame can change rails with no copy.
#pragma once

#include <deque>
#include <vector>

#include "absl/functional/function_ref.h"
#include "transport/region_table.h"
#include "transport/slab_pool.h"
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
  // Undoes Add, before any memory has been pinned.
  void RemoveLast() { each_.pop_back(); }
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

class BufferPool final : public SlabPool<Buffer, sizeof(Header)> {
 public:
  BufferPool(const Domains& domains, size_t body_bytes)
      : SlabPool(body_bytes, /*buffers_per_slab=*/8), domains_(domains) {}

 private:
  StatusOr<Buffer> Register(std::span<std::byte> slab) override;

  const Domains& domains_;
  std::deque<Pinned> pinned_slabs_;
};

// Buffers for frames on their way out. It grows with use, up to a budget.
class SendPool {
 public:
  SendPool(const Domains& domains, size_t body_bytes, size_t budget)
      : pool_(domains, body_bytes), budget_(budget) {}

  Status GrowTo(size_t count) { return pool_.GrowTo(count); }
  // Returns null if the caller must wait for sends to complete. A lane with no send in flight may
  // exceed the budget, so that peers that are slow to poll cannot hold up the others.
  Buffer* Take(bool may_pass_budget) {
    return may_pass_budget || !exhausted() ? pool_.Take() : nullptr;
  }
  void GiveBack(Buffer* buffer) { pool_.GiveBack(buffer); }
  bool exhausted() const {
    return pool_.exhausted() || (pool_.empty() && pool_.taken_bytes() >= budget_);
  }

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
