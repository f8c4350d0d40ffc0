// Measures how far apart the cores of ranks 0 and 1 are. A hypervisor may change that at any time.
#pragma once

#include <cstdint>
#include <optional>

#include "base/mapping.h"
#include "job.h"

namespace hccl::perf {

// Every rank makes each call, and gets the same answer.
class DistanceProbe {
 public:
  // Gives nothing unless ranks 0 and 1 can share memory and each rank has a core.
  static std::optional<DistanceProbe> Open(const Job& job);

  // The latency of a load that misses rank 0's own caches and hits the last level.
  double cache_hit_ns() const { return cache_hit_ns_; }
  // Returns the time in which a cache line goes from rank 0 to rank 1 and back. Gives nothing if
  // one of them was kept from its core meanwhile.
  std::optional<double> RoundTripNs();

 private:
  DistanceProbe(const Job& job, Mapping lines);

  // Returns false if either rank has given up on this measurement.
  bool Exchange(int line, int round_trips);

  const Job* job_;
  Mapping lines_;
  double cache_hit_ns_;
  uint64_t measurements_ = 0;
};

}  // namespace hccl::perf
