// One rank's part in a whole run: every algorithm, collective and size, and then the report.
#pragma once

#include <optional>
#include <vector>

#include "comparer.h"
#include "hccl_backend.h"
#include "job.h"
#include "mpi_backend.h"
#include "options.h"
#include "pattern.h"
#include "results.h"
#include "sweep.h"

namespace hccl::perf {

class Benchmark {
 public:
  // Joins the job. `mpi` may be null.
  Benchmark(Options options, MpiBackend* mpi);

  // Returns whether every result was right and the bandwidth reached --min-busbw.
  bool Run();

 private:
  // The sweeps that are run with one algorithm.
  struct Round {
    std::string algorithm;  // Empty without --algo.
    std::vector<std::vector<Series>> sweeps;
  };

  std::vector<Round> PlanRounds() const;
  void WarnOfCollectivesLeftOut() const;
  void UseAlgorithm(const std::string& algorithm);
  Section RunSweep(const std::vector<Series>& sweep, const std::string& algorithm);
  Row RunCase(const Case& c, const Pattern& pattern, const Pattern& exact_pattern);
  void RunSoak(const Round& round, double seconds);
  void RunStudies(const Round& round);
  bool ReachesBandwidth() const;
  bool CanWriteFiles() const;
  void Report() const;

  const Options options_;
  MpiBackend* mpi_;
  Job job_;
  std::optional<HcclBackend> hccl_;
  std::optional<HcclBackend> other_hccl_;  // The other side of --compare, unless that is MPI.
  std::optional<Comparer> comparer_;
  const bool prints_table_;
  Results results_;
  uint64_t wrong_ = 0;
};

}  // namespace hccl::perf
