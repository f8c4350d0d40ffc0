#include "transport/network/zero_copy_threshold.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>
#include <vector>

namespace hccl::network {
namespace {

constexpr uint64_t kUsesBetweenPings = 1024;

double TimeCopies() {
  constexpr size_t kBytes = 128 << 10;
  std::vector<std::byte> memory(2 * kBytes);
  std::chrono::duration<double, std::nano> least = std::chrono::seconds(1);
  for (int round = 0; round < 8; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::memcpy(memory.data(), memory.data() + kBytes, kBytes);
    asm volatile("" : : "r"(memory.data()) : "memory");  // The copy must not be optimised away.
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
  }
  return kBytes / std::max(least.count(), 1.0);
}

}  // namespace

ZeroCopyThreshold::ZeroCopyThreshold(double copied_bytes_per_ns, uint64_t most_bytes)
    : copied_bytes_per_ns_(copied_bytes_per_ns), most_bytes_(most_bytes) {
  round_trips_ns_.fill(INT64_MAX);
}

double ZeroCopyThreshold::CopiedBytesPerNs() {
  static const double rate = TimeCopies();
  return rate;
}

bool ZeroCopyThreshold::WantsPing() {
  const uint64_t period = pongs_ < round_trips_ns_.size() ? 1 : kUsesBetweenPings;
  if (is_pinging_ || ++uses_since_ping_ < period) return false;
  uses_since_ping_ = 0;
  return is_pinging_ = true;
}

void ZeroCopyThreshold::OnPong(int64_t now_ns) {
  if (!std::exchange(is_pinging_, false)) return;
  round_trips_ns_[pongs_++ % round_trips_ns_.size()] = now_ns - ping_sent_ns_;
  const double bytes =
      static_cast<double>(std::ranges::min(round_trips_ns_)) * copied_bytes_per_ns_;
  bytes_ = static_cast<uint64_t>(std::clamp(bytes, 0.0, static_cast<double>(most_bytes_)));
}

}  // namespace hccl::network
