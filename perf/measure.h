// Times a workload with hccl alone. Every rank makes each call, and gets the same answer.
#pragma once

#include "hccl_backend.h"
#include "job.h"
#include "options.h"
#include "results.h"
#include "workload.h"

namespace hccl::perf {

// Times calls back to back on unchanged buffers and then makes checked calls, as nccl-tests does.
Measurement Measure(Workload& workload, HcclBackend& hccl, const Job& job, const Options& options);

// Makes one more checked call in the lossy format and one exact call, and counts their bytes.
void AddLoss(Measurement& m, Workload& lossy, Workload& exact, HcclBackend& hccl, const Job& job);

// Works out the bandwidths, and the message rate if that is wanted, from the time.
void AddRates(Measurement& m, const Case& c, const Job& job, const Options& options);

}  // namespace hccl::perf
