// Random test values for a call in a lossy wire format, and how far its result may be from the
// exact one.
#pragma once

#include <cstddef>
#include <vector>

#include "call.h"

namespace hccl::perf {

// How a result differs from the exact one.
struct Deviation {
  size_t wrong = 0;  // Elements. The two sums are taken only in a lossy format.
  double squared_error = 0;
  double squared_norm = 0;

  void operator+=(const Deviation& other) {
    wrong += other.wrong;
    squared_error += other.squared_error;
    squared_norm += other.squared_norm;
  }
};

// One period of each rank's sequence of values, and of their reduction, which is source -1.
class RandomValues {
 public:
  RandomValues(const Case& c, int ranks);

  size_t period() const { return period_; }
  // A rank's values are exact in the case's type.
  double At(int source, size_t position) const { return sequences_[source + 1][position].value; }
  Deviation Compare(int source, size_t position, size_t count, const std::byte* actual) const;

 private:
  struct Sample {
    double value = 0;
    float energy = 0;  // The sum of the squares of its terms.
    // The largest sum of the terms' magnitudes, among the values that may share its scale.
    float peak = 0;
  };
  using Sequence = std::vector<Sample>;

  static void SpreadPeaks(Sequence& sequence);
  Deviation CompareStretch(const Sequence& sequence, size_t position, size_t count,
                           const std::byte* actual) const;

  Type type_;
  size_t period_;
  double most_error_;     // Of one element, relative to its peak.
  double most_l2_error_;  // Of a stretch of elements, relative to the norm of their terms.
  std::vector<Sequence> sequences_;
};

}  // namespace hccl::perf
