// Which iterations of a large call each of a rank's workers runs.
//
// No iteration depends on another, so worker w can run its share with worker w of the other ranks,
// on links of their own. The slices stay the same, and so do the result's bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ir/plan.h"

namespace hccl {

// What fits a core's own cache was probably just written there, and another core is slow to read
// it. Less than the lower bound takes no longer than waking an engine does.
constexpr uint64_t LeastShareBytes(uint64_t core_cache_bytes) {
  return std::max<uint64_t>(core_cache_bytes, 512 << 10);
}

// It is the same on all ranks.
struct Sharing {
  uint32_t workers = 1;
  uint64_t least_bytes = 0;  // A worker is given at least this much of a call at a time.
};

// Workers take turns to get a run of iterations. Each numbers its own iterations from 0, and makes
// its batches of those. A run is a power of two, as windows are. So a share either consists of
// whole batches of the plan, or lies within one.
class Share {
 public:
  // All iterations.
  Share() = default;
  // For a call of `plan` that is cut by `slicing`. It reads nothing that differs between ranks.
  Share(const Plan& plan, const Slicing& slicing, const Sharing& sharing, uint32_t worker);

  // The plan's iteration that is the worker's `own`th.
  uint64_t IterationAt(uint64_t own) const {
    return first_ + own + (own & ~(run_ - 1)) * (workers_ - 1);
  }
  // How many of the plan's first `iterations` are the worker's.
  uint64_t CountAmong(uint64_t iterations) const;
  // How many workers get some of them.
  uint32_t WorkersAmong(uint64_t iterations) const;

 private:
  uint64_t first_ = 0;
  uint64_t run_ = 1;
  uint32_t workers_ = 1;
};

}  // namespace hccl
