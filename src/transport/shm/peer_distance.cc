#include "transport/shm/peer_distance.h"

#include <utility>

#include "base/load_time.h"

namespace hccl {
namespace {

constexpr int kCallsPerSample = 32;
// An interrupt makes one sample look far, so the answer changes only after this many in a row.
constexpr int kSamplesToChange = 3;

// A core that shares a cache answers in under half of memory's time, and another takes about as
// long as memory or longer.
int64_t MeasureLimit() {
  const std::optional<LoadTimes> times = MeasureLoadTimes();
  return times ? (times->cached_ns + 2 * times->memory_ns) / 3 : INT64_MAX;
}

}  // namespace

std::atomic<int64_t>& PeerDistance::FarAboveNs() {
  static std::atomic<int64_t> ns = MeasureLimit();
  return ns;
}

void PeerDistance::Sample() {
  const int64_t limit = FarAboveNs().load(std::memory_order_relaxed);
  // This brings the page into the TLB, whose miss would be timed too.
  writes_ = own_.load(std::memory_order_relaxed);
  const auto [value, ns] = TimeLoad(peers_);
  calls_until_sample_ = 0;
  // A line that has not been written since the last sample was still in this core's cache.
  if (std::exchange(peers_writes_, value) == value) return;
  if ((ns > limit) == is_far_) {
    dissenting_samples_ = 0;
    calls_until_sample_ = kCallsPerSample;
  } else if (++dissenting_samples_ == kSamplesToChange) {
    dissenting_samples_ = 0;
    is_far_ = !is_far_;
  }
}

}  // namespace hccl
