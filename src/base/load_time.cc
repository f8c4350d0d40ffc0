#include "base/load_time.h"

#include <algorithm>
#include <array>
#include <chrono>

namespace hccl {
namespace {

// No later instruction starts, even speculatively, until the earlier ones have finished.
void FinishInstructions() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
#if defined(__x86_64__)
  __builtin_ia32_lfence();
#endif
}

}  // namespace

TimedLoad TimeLoad(const std::atomic<uint64_t>& word) {
  FinishInstructions();
  const auto start = std::chrono::steady_clock::now();
  FinishInstructions();
  const uint64_t value = word.load(std::memory_order_relaxed);
  FinishInstructions();
  return {value, std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count()};
}

std::optional<LoadTimes> MeasureLoadTimes() {
#if defined(__x86_64__)
  // Each has a page to itself, so that nothing else fetches it. Pages differ in how far their
  // memory is, also in a guest that shows one NUMA node, so the nearest counts.
  struct alignas(4096) Page {
    std::atomic<uint64_t> word;
  };
  static constinit std::array<Page, 16> pages{};
  const auto median_ns = [](Page& page, bool from_memory) {
    page.word.store(1, std::memory_order_relaxed);  // Until then, it is the shared page of zeros.
    std::array<int64_t, 9> ns{};
    for (int64_t& each : ns) {
      if (from_memory) __builtin_ia32_clflush(&page);
      __builtin_ia32_mfence();
      each = TimeLoad(page.word).ns;
    }
    std::ranges::sort(ns);
    return ns[ns.size() / 2];
  };
  LoadTimes least = {INT64_MAX, INT64_MAX};
  for (Page& page : pages) {
    least.cached_ns = std::min(least.cached_ns, median_ns(page, false));
    least.memory_ns = std::min(least.memory_ns, median_ns(page, true));
  }
  return least;
#else
  return std::nullopt;
#endif
}

}  // namespace hccl
