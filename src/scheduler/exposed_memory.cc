#include "scheduler/exposed_memory.h"

#include <algorithm>

#include "scheduler/graph.h"

namespace hccl {

void ExposedMemory::Add(uint64_t window, std::span<std::byte> memory) {
  const auto begin = reinterpret_cast<uintptr_t>(memory.data());
  const MutexLock lock(mutex_);
  const Range& range = windows_[window] = {begin, begin + memory.size()};
  for (const Watched& each : watched_) each.TellOf(range);
}

void ExposedMemory::Remove(uint64_t window) {
  const MutexLock lock(mutex_);
  windows_.erase(window);
}

bool ExposedMemory::Overlaps(const Range& range) {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(windows_,
                             [&](const auto& each) { return each.second.Overlaps(range); });
}

void ExposedMemory::Watch(const std::shared_ptr<Graph>& graph, std::vector<Range> ranges) {
  const MutexLock lock(mutex_);
  // Only before the list would grow, so that many live graphs do not make this quadratic.
  if (watched_.size() == watched_.capacity()) {
    std::erase_if(watched_, [](const Watched& each) { return each.graph.expired(); });
    watched_.reserve(2 * watched_.size());
  }
  const Watched& added = watched_.emplace_back(Watched{graph, std::move(ranges)});
  // A window may have come during the capture.
  for (const auto& [window, range] : windows_) added.TellOf(range);
}

void ExposedMemory::Watched::TellOf(const Range& window) const {
  if (std::ranges::none_of(ranges, [&](const Range& each) { return each.Overlaps(window); }))
    return;
  if (const std::shared_ptr<Graph> alive = graph.lock()) alive->KeepCaptureOrder();
}

}  // namespace hccl
