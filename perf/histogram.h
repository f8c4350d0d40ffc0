// Records the distribution of any number of times, in bounded memory.
#pragma once

#include <cstdint>
#include <map>

namespace hccl::perf {

class Histogram {
 public:
  // `us` is above 0.
  void Add(double us);

  uint64_t count() const { return count_; }
  // These need a time to have been added.
  double min() const { return min_; }
  double max() const { return buckets_.rbegin()->second.largest; }
  // The standard deviation, in percent of the mean.
  double VariationPercent() const;
  // Uses the nearest-rank method. The result is one of the times, at most 1% above the exact one.
  double Percentile(int percent) const;

 private:
  struct Bucket {
    uint64_t count = 0;
    double largest = 0;
  };

  std::map<int, Bucket> buckets_;
  uint64_t count_ = 0;
  double min_ = 0;
  double mean_ = 0;
  double squares_ = 0;  // The sum of the squared distances from the mean.
};

}  // namespace hccl::perf
