// `hccl trace`: merges the timelines of HCCL_TRACE, and names the straggler.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace hccl {

struct TraceOptions {
  std::vector<std::string> paths;
  std::optional<std::string> output;
  std::optional<std::string> from;
  std::optional<std::string> to;
  bool no_entries = false;
  bool force = false;
};
StatusOr<int> TraceCommand(const TraceOptions& options);
// Does the command's work, and returns the text that it would print.
StatusOr<std::string> MergeTraces(const TraceOptions& options);

}  // namespace hccl
