#include "output_file.h"

#include <cstdio>

#include "base/new_file.h"
#include "errors.h"
#include "options.h"

namespace hccl::perf {

void RequireWritable(const std::string& path, bool replace) {
  if (path != kStandardOutput) ThrowIfFailed(CheckNewFile(path, replace));
}

void WriteOutput(const std::string& path, const std::string& text, bool replace) {
  if (path != kStandardOutput) return ThrowIfFailed(WriteNewFile(path, text, replace));
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    ThrowIfFailed(SystemError("cannot write standard output"));
  }
}

}  // namespace hccl::perf
