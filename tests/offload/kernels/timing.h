// What the programs that time kernels have in common.
#pragma once

#include <algorithm>
#include <ctime>
#include <string_view>
#include <vector>

namespace hccl::kernel_test {

inline double CpuSeconds() {
  timespec now = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

inline double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

inline bool Matches(std::string_view wanted, std::string_view name) {
  return wanted == "all" || wanted == name;
}

}  // namespace hccl::kernel_test
