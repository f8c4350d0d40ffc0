// The free parts of a space of offsets. Each call takes logarithmic time.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace hccl {

class FreeRanges {
 public:
  // Takes the start of the smallest range that is long enough.
  std::optional<uint64_t> Take(uint64_t length) {
    const auto best = by_length_.lower_bound({length, 0});
    if (best == by_length_.end()) return std::nullopt;
    const auto [found, start] = *best;
    if (found > length) Insert(start + length, found - length);
    Erase(start);
    return start;
  }

  // Frees a range, and joins it to its free neighbours.
  void Give(uint64_t start, uint64_t length) {
    if (const auto next = lengths_.find(start + length); next != lengths_.end()) {
      length += next->second;
      Erase(next->first);
    }
    if (const auto after = lengths_.lower_bound(start); after != lengths_.begin()) {
      const auto [previous, previous_length] = *std::prev(after);
      if (previous + previous_length == start) {
        Erase(previous);
        start = previous;
        length += previous_length;
      }
    }
    Insert(start, length);
  }

  // Takes this range if it is free, and is all of a free one. Returns whether it did.
  bool TakeExactly(uint64_t start, uint64_t length) {
    if (!by_length_.contains({length, start})) return false;
    Erase(start);
    return true;
  }

 private:
  // If memory runs out between these two, the range leaks, but nothing is corrupted.
  void Insert(uint64_t start, uint64_t length) {
    lengths_.emplace(start, length);
    by_length_.emplace(length, start);
  }
  void Erase(uint64_t start) { by_length_.erase({lengths_.extract(start).mapped(), start}); }

  std::map<uint64_t, uint64_t> lengths_;               // By start.
  std::set<std::pair<uint64_t, uint64_t>> by_length_;  // Lengths and starts.
};

}  // namespace hccl
