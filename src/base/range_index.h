// Finds, among ranges of memory that may overlap, those that hold or touch a given range.
//
// Ranges are kept by the power of two of their size, and then by their start. So a search looks at
// only the ranges that start within their own size of the given one.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace hccl {

// Each range has a unique id, which is greater for a newer one, and a value.
template <typename T>
class RangeIndex {
 public:
  using Bytes = std::span<const std::byte>;

  void Add(uint64_t id, Bytes bytes, T value) {
    by_width_[WidthOf(bytes)].emplace(Key{StartOf(bytes), id}, Entry{EndOf(bytes), value});
  }
  // It does nothing if the range is not there.
  void Remove(uint64_t id, Bytes bytes) {
    const auto ranges = by_width_.find(WidthOf(bytes));
    if (ranges == by_width_.end()) return;
    ranges->second.erase({StartOf(bytes), id});
    if (ranges->second.empty()) by_width_.erase(ranges);
  }

  // The value of the newest range that holds all of `bytes` and that `suits`, or T{}. It allocates
  // nothing.
  template <typename Predicate>
  T NewestHolding(Bytes bytes, Predicate suits) const {
    uint64_t newest = 0;
    T found{};
    for (const auto& [width, ranges] : by_width_) {
      const uintptr_t lowest = LowestStart(EndOf(bytes), width);
      for (auto at = ranges.upper_bound({StartOf(bytes), UINT64_MAX}); at != ranges.begin();) {
        const auto& [key, entry] = *--at;
        if (key.first < lowest) break;
        if (entry.end < EndOf(bytes) || !suits(entry.value)) continue;
        if (key.second >= newest) {
          newest = key.second;
          found = entry.value;
        }
        // The rest with this start are older. A buffer may have been registered many times.
        at = ranges.lower_bound({key.first, 0});
      }
    }
    return found;
  }

  // The values of the ranges that share a byte with `bytes`.
  std::vector<T> Overlapping(Bytes bytes) const {
    std::vector<T> found;
    for (const auto& [width, ranges] : by_width_) {
      for (auto at = ranges.lower_bound({LowestStart(StartOf(bytes), width), 0});
           at != ranges.end() && at->first.first < EndOf(bytes); ++at) {
        if (at->second.end > StartOf(bytes)) found.push_back(at->second.value);
      }
    }
    return found;
  }

 private:
  using Key = std::pair<uintptr_t, uint64_t>;  // The start and the id.
  struct Entry {
    uintptr_t end;
    T value;
  };

  static uintptr_t StartOf(Bytes bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }
  static uintptr_t EndOf(Bytes bytes) { return StartOf(bytes) + bytes.size(); }
  static int WidthOf(Bytes bytes) { return static_cast<int>(std::bit_width(bytes.size())); }
  // No range of this width that starts lower reaches `address`.
  static uintptr_t LowestStart(uintptr_t address, int width) {
    return width < 64 && address >> width != 0 ? address - (uintptr_t{1} << width) : 0;
  }

  std::map<int, std::map<Key, Entry>> by_width_;
};

}  // namespace hccl
