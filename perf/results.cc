#include "results.h"

#include <algorithm>
#include <cmath>

namespace hccl::perf {

void Summary::Add(const Row& row) {
  for (const bool in_place : {false, true}) {
    const std::optional<Measurement>& measurement = row.placements[in_place];
    if (!measurement) continue;
    ++measurements_;
    wrong_ += measurement->wrong.value_or(0);
    busbw_sum_ += measurement->busbw_gbps;

    const std::optional<Comparison>& comparison = measurement->comparison;
    if (!comparison) continue;
    wrong_ += comparison->their_wrong;
    overall_[in_place].Add(comparison->all, row.bytes);
    for (const bool far : {false, true}) {
      const std::optional<PairMedians>& medians = comparison->by_distance[far];
      if (medians) by_distance_[in_place][far].Add(*medians, row.bytes);
    }
  }
}

void Summary::RatioSums::Add(const PairMedians& medians, uint64_t bytes) {
  log += std::log(medians.ratio);
  step_log += std::log(medians.step_ratio);
  if (++count == 1 || medians.ratio < worst) {
    worst = medians.ratio;
    worst_bytes = bytes;
  }
}

std::optional<Summary::Ratios> Summary::RatioSums::ratios() const {
  if (count == 0) return std::nullopt;
  const auto rows = static_cast<double>(count);
  return Ratios{std::exp(log / rows), std::exp(step_log / rows), worst, worst_bytes, count};
}

std::string Section::Title() const {
  return algorithm.empty() ? Name(collective) : Name(collective) + ('/' + algorithm);
}

bool Section::Reaches(double busbw_gbps) const {
  return collective == Kind::kBarrier || summary.average_busbw_gbps() >= busbw_gbps;
}

int Results::groups() const {
  int last = 0;
  for (const Process& process : processes) last = std::max(last, process.group);
  return last + 1;
}

}  // namespace hccl::perf
