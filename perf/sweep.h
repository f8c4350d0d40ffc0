// Turns the options into the cases to run, with nccl-tests' conventions for sizes.
#pragma once

#include <vector>

#include "call.h"
#include "mpi_backend.h"
#include "options.h"

namespace hccl::perf {

// One collective, type, operation and root, at each size.
struct Series {
  Case largest;
  std::vector<size_t> counts;
};

// Leaves out pairs of type and operation that make no sense, or that the wire format or `mpi`
// lacks. Throws std::invalid_argument if that leaves nothing, or if a root or a size is impossible.
std::vector<Series> PlanSweep(Kind collective, const Options& options, int ranks,
                              const MpiBackend* mpi);

}  // namespace hccl::perf
