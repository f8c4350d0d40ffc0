// Measures what collectives cost a computing thread: the time to submit them, the time that is not
// hidden behind its work, and the slowdown of that work.
#pragma once

#include <cstdint>

#include "hccl_backend.h"
#include "job.h"
#include "mpi_backend.h"
#include "options.h"
#include "workload.h"

namespace hccl::perf {

class Study {
 public:
  // For overlap and isolation, it gives the calling thread of rank 0 a CPU to itself.
  Study(const Options& options, HcclBackend& hccl, MpiBackend* mpi, const Job& job);

  // Rank 0 prints. Run returns the number of wrong elements, on all ranks.
  void PrintHeading(Kind collective) const;
  uint64_t Run(Workload& workload);

 private:
  std::string MeasureSubmit();
  std::string MeasureOverlap(Workload& workload);
  std::string MeasureIsolation();
  void Wait(Backend& backend);
  // Returns the time in the library for one call, with `work_us` of work between its start and its
  // end.
  double TimeAroundWork(Backend& backend, double work_us);
  double TimeAlone(Backend& backend);

  const Options& options_;
  HcclBackend& hccl_;
  MpiBackend* mpi_;
  const Job& job_;
};

}  // namespace hccl::perf
