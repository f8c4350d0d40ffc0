// Writes timelines in the Trace Event format, which Perfetto and chrome://tracing read.
#pragma once

#include "cli/trace_clocks.h"

namespace hccl {

struct TraceSelection {
  int64_t from = INT64_MIN;  // Both bounds are nanoseconds on the common axis.
  int64_t to = INT64_MAX;
  bool entries = true;
};

StatusOr<std::string> PerfettoJson(const TraceSet& set, std::span<const AlignedClock> clocks,
                                   const TraceSelection& selection);

}  // namespace hccl
