// Writes results as JSON or CSV, for other programs to read.
#pragma once

#include <string>

#include "options.h"
#include "results.h"

namespace hccl::perf {

std::string ToJson(const Options& options, const Results& results);
// Returns a header, and a line for each row and placement, with the JSON's field names.
std::string ToCsv(const Options& options, const Results& results);

}  // namespace hccl::perf
