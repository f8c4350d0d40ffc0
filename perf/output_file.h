// Where results are written: to standard output, or to a new file. These throw on failure.
#pragma once

#include <string>

namespace hccl::perf {

// Throws now, before a long run, if WriteOutput would be refused. It leaves nothing behind.
void RequireWritable(const std::string& path, bool replace);
void WriteOutput(const std::string& path, const std::string& text, bool replace = false);

}  // namespace hccl::perf
