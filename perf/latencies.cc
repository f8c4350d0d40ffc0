#include "latencies.h"

#include <algorithm>

namespace hccl::perf {

void Latencies::Add(std::span<double> us, const Job& job) {
  for (const double each : us) own_sum_us_ += each;
  job.world().AllReduce(us, hcclMax);
  for (const double each : us) histogram_.Add(each);
}

Latency Latencies::Summarize(const Job& job) const {
  const std::vector<double> means = AllGatherValue(job.world(), own_mean_us());
  const auto slowest = std::max_element(means.begin(), means.end());
  return {.samples = histogram_.count(),
          .min_us = histogram_.min(),
          .median_us = histogram_.Percentile(50),
          .p99_us = histogram_.Percentile(99),
          .max_us = histogram_.max(),
          .cv_percent = histogram_.VariationPercent(),
          .slowest_rank = static_cast<int>(slowest - means.begin()),
          .slowest_rank_us = *slowest};
}

}  // namespace hccl::perf
