#include "output_file.h"

#include <cstdio>
#include <stdexcept>

#include "base/new_file.h"
#include "options.h"

namespace hccl::perf {
namespace {

void ThrowUnlessOk(const Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

}  // namespace

void RequireWritable(const std::string& path, bool replace) {
  if (path != kStandardOutput) ThrowUnlessOk(CheckNewFile(path, replace));
}

void WriteOutput(const std::string& path, const std::string& text, bool replace) {
  if (path != kStandardOutput) return ThrowUnlessOk(WriteNewFile(path, text, replace));
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    ThrowUnlessOk(SystemError("cannot write standard output"));
  }
}

}  // namespace hccl::perf
