// The user's memory that is registered with a transport, and the transfers that use it.
#pragma once

#include <map>

#include "base/range_index.h"
#include "transport/link.h"

namespace hccl {

struct RegisteredRegion {
  uint64_t id;
  std::span<const std::byte> bytes;
  bool writable;
  int transfers = 0;
};

// The deleter of a pointer that keeps a region registered while a transfer uses it.
struct EndTransfer {
  void operator()(RegisteredRegion* region) const { --region->transfers; }
};

// `Region` extends RegisteredRegion.
template <typename Region>
class RegionTable : public MemoryRegistry {
 public:
  Status Deregister(uint64_t id) final {
    const auto found = regions_.find(id);
    if (found == regions_.end()) return OkStatus();
    const Region& region = found->second;
    if (region.transfers > 0) {
      return Error(hcclInvalidUsage, "cannot deregister a buffer while a transfer uses it");
    }
    OnRemoval(region);
    index_.Remove(id, region.bytes);
    regions_.erase(found);
    return OkStatus();
  }

  // The newest region that holds all of `bytes`, or null.
  std::unique_ptr<Region, EndTransfer> Use(std::span<const std::byte> bytes, bool to_write) {
    Region* region = index_.NewestHolding(
        bytes, [&](const Region* each) { return each->writable || !to_write; });
    if (region != nullptr) ++region->transfers;
    return std::unique_ptr<Region, EndTransfer>(region);
  }

 protected:
  void Add(Region region) {
    const uint64_t id = region.id;
    Region& added = regions_.emplace(id, std::move(region)).first->second;
    index_.Add(id, added.bytes, &added);
  }

 private:
  virtual void OnRemoval(const Region& /*region*/) {}

  std::map<uint64_t, Region> regions_;
  RangeIndex<Region*> index_;
};

}  // namespace hccl
