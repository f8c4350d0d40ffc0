// Times single loads, which tells how far away a cache line was.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

namespace hccl {

struct TimedLoad {
  uint64_t value;
  int64_t ns;  // With the cost of reading the clock.
};
TimedLoad TimeLoad(const std::atomic<uint64_t>& word);

// What TimeLoad gives for a line in this core's own cache, and for one in memory.
struct LoadTimes {
  int64_t cached_ns;
  int64_t memory_ns;
};
// Gives nothing where hccl cannot flush a cache line, which is on all processors but x86-64.
std::optional<LoadTimes> MeasureLoadTimes();

}  // namespace hccl
