// Runs all cases in turn for a long time, checks every call, and shows how it is going.
#pragma once

#include <cstdio>
#include <vector>

#include "hccl_backend.h"
#include "job.h"
#include "options.h"
#include "results.h"
#include "sweep.h"

namespace hccl::perf {

// Gives a section for each sweep that it reached. It stops at the first wrong result, and otherwise
// once `seconds` have passed and every case has run. The first rank prints progress to `progress`.
std::vector<Section> Soak(const std::vector<std::vector<Series>>& sweeps, double seconds,
                          HcclBackend& hccl, Job& job, const Options& options, std::FILE* progress);

}  // namespace hccl::perf
