// Times hccl against MPI, or against other calls of its own.
#pragma once

#include <optional>

#include "distance.h"
#include "job.h"
#include "mpi_backend.h"
#include "options.h"
#include "results.h"
#include "workload.h"

namespace hccl::perf {

// Every rank makes each call, and gets the same answer.
class Comparer {
 public:
  // If `mpi` is null, the untimed barriers are hccl's.
  Comparer(const Job& job, const Options& options, MpiBackend* mpi);

  // It is empty where the distance of the cores is not measured.
  std::optional<double> memory_load_ns() const {
    return probe_ ? std::optional(probe_->memory_load_ns()) : std::nullopt;
  }

  // Times both in short alternating batches. Before each call the input is
  // rewritten, and after it the whole result is read and checked. A batch's time is that which its
  // slowest rank spent in the calls, and the ratio is the median over pairs of adjacent batches, so
  // that a machine whose speed drifts treats both alike.
  Measurement Compare(Workload& workload, Backend& our_backend, Workload& their_workload,
                      Backend& their_backend);

 private:
  class Side;
  struct Schedule {
    int calls;  // The number of calls in a batch.
    int pairs;  // The number of pairs of batches. It is even, so each side goes first as often.
  };

  void Barrier() const;
  Schedule WarmUpAndSchedule(Side& ours, Side& theirs, size_t bytes);

  const Job& job_;
  const Options& options_;
  MpiBackend* const mpi_;
  std::optional<DistanceProbe> probe_;
  // How long the job has yet to run before anything is timed.
  double start_up_us_;
};

}  // namespace hccl::perf
