// The two ways to time a workload. Every rank calls them, and gets the same answer.
#pragma once

#include "hccl_backend.h"
#include "job.h"
#include "mpi_backend.h"
#include "options.h"
#include "results.h"
#include "workload.h"

namespace hccl::perf {

// Times calls back to back on unchanged buffers and then makes checked calls, as nccl-tests does.
Measurement Measure(Workload& workload, HcclBackend& hccl, const Job& job, const Options& options);

// Times hccl and MPI on the same buffers, in short alternating batches. Before each call the input
// is rewritten, and after it the whole result is read and checked. A batch's time is that which its
// slowest rank spent in the calls, and the ratio is the median over pairs of adjacent batches, so
// that a machine whose speed drifts treats both alike.
Measurement Compare(Workload& workload, HcclBackend& hccl, MpiBackend& mpi, const Job& job,
                    const Options& options);

// Works out the bandwidths, and the message rate if that is wanted, from the time.
void AddRates(Measurement& m, const Case& c, const Job& job, const Options& options);

}  // namespace hccl::perf
