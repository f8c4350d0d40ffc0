// The memory of all of this process's windows. Peers may read and write it at any time, so no
// call's buffers show what it depends on, and a graph must keep such calls in their order.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "base/process.h"

namespace hccl {

class Graph;

class ExposedMemory {
 public:
  struct Range {
    uintptr_t begin;
    uintptr_t end;

    bool Overlaps(const Range& other) const {
      return std::max(begin, other.begin) < std::min(end, other.end);
    }
  };

  static ExposedMemory& Get() { return PerProcess<ExposedMemory>(); }

  void Add(uint64_t window, std::span<std::byte> memory);
  void Remove(uint64_t window);
  bool Overlaps(const Range& range);
  // The graph was ordered as if no window held these. It is told once one does.
  void Watch(const std::shared_ptr<Graph>& graph, std::vector<Range> ranges);

 private:
  struct Watched {
    std::weak_ptr<Graph> graph;
    std::vector<Range> ranges;

    void TellOf(const Range& window) const;
  };

  Mutex mutex_;
  std::map<uint64_t, Range> windows_ ABSL_GUARDED_BY(mutex_);
  std::vector<Watched> watched_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
