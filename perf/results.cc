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
    wrong_ += comparison->mpi_wrong;
    RatioSums& sums = ratio_sums_[in_place];
    sums.log += std::log(comparison->ratio);
    sums.step_log += std::log(comparison->step_ratio);
    if (++sums.count == 1 || comparison->ratio < sums.worst) {
      sums.worst = comparison->ratio;
      sums.worst_bytes = row.bytes;
    }
  }
}

std::optional<Summary::Ratios> Summary::ratios(bool in_place) const {
  const RatioSums& sums = ratio_sums_[in_place];
  if (sums.count == 0) return std::nullopt;
  const auto count = static_cast<double>(sums.count);
  return Ratios{std::exp(sums.log / count), std::exp(sums.step_log / count), sums.worst,
                sums.worst_bytes};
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
