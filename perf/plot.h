// Draws results as one file that needs no other, and no network.
#pragma once

#include <span>
#include <string>

#include "base/status.h"
#include "record.h"

namespace hccl::perf {

inline constexpr const char* kPlotHelp = "Curves of time and bandwidth, as one .svg or .html file";

// Returns `path` if it ends in .svg or .html, which decides the format.
StatusOr<std::string> ParsePlotName(const std::string& path);
// Returns the file's content. It has a chart for each case, with a curve for each record, algorithm
// and library.
std::string Plot(const std::string& path, std::span<const Record> records);

}  // namespace hccl::perf
