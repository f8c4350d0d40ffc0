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
  // Gives nothing unless ranks 0 and 1 can share memory, each rank has a core, and loads from
  // memory can be timed.
  static std::optional<DistanceProbe> Open(const Job& job);

  // The latency of a load that misses all of rank 0's caches.
  double memory_load_ns() const { return memory_load_ns_; }
  // Returns the time in which a cache line goes from rank 0 to rank 1 and back. Gives nothing if
  // one of them was kept from its core meanwhile.
  std::optional<double> RoundTripNs();

 private:
  DistanceProbe(const Job& job, Mapping lines, double memory_load_ns);

  // Returns false if either rank has given up on this measurement.
  bool Exchange(int line, int round_trips);

  const Job* job_;
  Mapping lines_;
  double memory_load_ns_;
  uint64_t measurements_ = 0;
};

}  // namespace hccl::perf
