// The clock, its own cost, and the median.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace hccl::perf {

using Clock = std::chrono::steady_clock;

inline double Microseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

// Returns the cost of reading the clock. It is the least that was seen, so it is safe to subtract.
inline double ClockCostUs() {
  static const double cost = [] {
    constexpr int kReads = 200;
    Clock::duration least = Clock::duration::max();
    for (int trial = 0; trial < 100; ++trial) {
      const Clock::time_point start = Clock::now();
      for (int i = 1; i < kReads; ++i) Clock::now();
      least = std::min(least, Clock::now() - start);
    }
    return Microseconds(least) / kReads;
  }();
  return cost;
}

// Returns the mean of the intervals, less the clock's cost. It is at least a nanosecond, even for a
// call that does nothing.
inline double NetMicroseconds(Clock::duration duration, int intervals = 1) {
  return std::max(Microseconds(duration) / intervals - ClockCostUs(), 1e-3);
}

inline double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace hccl::perf
