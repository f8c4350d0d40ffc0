// The times of single iterations, gathered over ranks. An iteration's time is its slowest rank's.
#pragma once

#include <span>

#include "histogram.h"
#include "job.h"
#include "results.h"

namespace hccl::perf {

// Every rank makes the same calls, and gets the same answers.
class Latencies {
 public:
  // Takes this rank's times for some iterations, and leaves the longest of all ranks in their
  // place.
  void Add(std::span<double> us, const Job& job);
  Latency Summarize(const Job& job) const;

  // Returns the mean of this rank's own times.
  double own_mean_us() const { return own_sum_us_ / static_cast<double>(histogram_.count()); }

 private:
  Histogram histogram_;
  double own_sum_us_ = 0;
};

}  // namespace hccl::perf
