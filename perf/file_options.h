// The command lines of `hccl-perf compare` and `hccl-perf plot`, which work on result files and
// need no job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace hccl::perf {

enum class Metric : uint8_t { kTime, kMedian, kP99 };

struct FileOptions {
  bool compare = false;
  std::vector<std::string> files;
  std::string plot;
  bool force = false;  // The plot may replace a file.
  Metric metric = Metric::kTime;
  // A time has changed if it differs by more than both of these.
  double tolerance_percent = 0;
  double noise_us = 0;
};

bool IsFileCommand(int argc, char** argv);
// Gives nothing if it has printed the help. Throws std::invalid_argument for a bad command line.
std::optional<FileOptions> ParseFileOptions(int argc, char** argv);

}  // namespace hccl::perf
