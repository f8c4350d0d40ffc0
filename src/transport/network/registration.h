// Memory that NICs may touch. All of it is registered on each of a transport's NICs, so that a
// frame can change rails with no copy.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/range_index.h"
#include "transport/link.h"

namespace hccl::network {

struct Registration {
  struct OnNic {
    uintptr_t local_key = 0;  // An lkey, or libfabric's descriptor.
    uint64_t remote_key = 0;
    std::shared_ptr<void> handle;  // Destroying it deregisters the memory.
  };
  std::vector<OnNic> nics;
  uint64_t origin = 0;  // The local address that peers know as zero.
};

// A NIC may always read memory to send it.
struct Access {
  bool local_write = false;
  bool remote_read = false;
  bool remote_write = false;
};

class Registrar {
 public:
  virtual StatusOr<Registration> Register(std::span<std::byte> bytes, Access access) = 0;

 protected:
  ~Registrar() = default;
};

// A range of the user's memory.
struct Region {
  std::span<const std::byte> bytes;
  Access access;
  Registration registration;
  bool on_device = false;
  int transfers = 0;
};

// It keeps a region registered while a transfer uses it.
struct EndTransfer {
  void operator()(Region* region) const { --region->transfers; }
};
using RegionUse = std::unique_ptr<Region, EndTransfer>;
inline RegionUse BeginTransfer(Region& region) {
  ++region.transfers;
  return RegionUse(&region);
}

class Regions final : public MemoryRegistry {
 public:
  Regions(Registrar* registrar, bool peers_write)
      : registrar_(registrar), peers_write_(peers_write) {}

  Status Register(uint64_t id, std::span<std::byte> bytes) override;
  Status Deregister(uint64_t id) override;
  void Add(uint64_t id, Region region);
  void set_device_registry(DeviceRegistry* registry) { device_registry_ = registry; }
  // With on-demand paging, one registration covers the whole address space, and follows its
  // mappings. Peers are given no access by it.
  void CoverAllMemory(Registration registration);

  // Returns the newest region that holds all of `bytes`, or else that of all memory, or null.
  RegionUse Use(std::span<const std::byte> bytes, bool to_write);

 private:
  Registrar* const registrar_;
  const bool peers_write_;
  std::map<uint64_t, Region> regions_;
  RangeIndex<Region*> index_;
  std::optional<Region> all_memory_;
};

}  // namespace hccl::network
