// hccl-perf: times collectives and checks their results. Every rank runs it; rank 0 reports.
#include <malloc.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "base/printable.h"
#include "benchmark.h"
#include "file_options.h"
#include "output_file.h"
#include "plot.h"
#include "regressions.h"

namespace hccl::perf {
namespace {

constexpr int kFailed = 1;
constexpr int kBadCommandLine = 2;

// `compare` keeps kFailed for a regression, so whatever else goes wrong is a bad command line.
int RunOnFiles(const FileOptions& options) try {
  std::vector<Record> records;
  records.reserve(options.files.size());
  for (const std::string& path : options.files) records.push_back(ReadRecord(path));
  if (!options.plot.empty()) RequireWritable(options.plot, options.force);
  const bool passed = !options.compare || PrintComparison(records[0], records[1], options);
  if (!options.plot.empty()) WriteOutput(options.plot, Plot(options.plot, records), options.force);
  return passed ? 0 : kFailed;
} catch (const std::exception& error) {
  throw std::invalid_argument(Printable(error.what()));
}

// It changes the environment, so it must run before any thread starts.
void PrepareProcess(const Options& options) {
  if (options.timeout_ms) {
    setenv("HCCL_TIMEOUT", (std::to_string(*options.timeout_ms) + "ms").c_str(), 1);
  }
  // Later changes then replace one pointer, and do not move the environment under other threads.
  if (!options.algorithms.empty()) setenv("HCCL_ALGO", "", 1);
  if (options.baseline == Baseline::kMpi) {
    // MPI mallocs scratch in each large call. Were that unmapped when freed, as by default, it
    // would pay for page faults every time.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
  }
}

int Main(int argc, char** argv) {
  // These outlive the handler, so a rank gives its reason before the others see it leave.
  std::unique_ptr<MpiBackend> mpi;
  std::optional<Benchmark> benchmark;
  try {
    if (IsFileCommand(argc, argv)) {
      const std::optional<FileOptions> options = ParseFileOptions(argc, argv);
      return options ? RunOnFiles(*options) : 0;
    }
    const std::optional<Options> options = ParseOptions(argc, argv);
    if (!options) return 0;
    PrepareProcess(*options);
    if (options->baseline == Baseline::kMpi) mpi = LoadMpi(options->command);
    const bool passed = benchmark.emplace(*options, mpi.get()).Run();
    benchmark.reset();
    if (mpi) mpi->Finalize();
    return passed ? 0 : kFailed;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "hccl-perf: %s\n", error.what());
    return dynamic_cast<const std::invalid_argument*>(&error) ? kBadCommandLine : kFailed;
  }
}

}  // namespace
}  // namespace hccl::perf

int main(int argc, char** argv) { return hccl::perf::Main(argc, argv); }
