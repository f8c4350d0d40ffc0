// The command line of a run, which has nccl-tests' flags.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "job.h"

namespace hccl::perf {

inline constexpr int kDefaultIterations = 20;
inline constexpr int kMostCallsAtOnce = 100'000;  // In a group or a CUDA graph.
inline constexpr int kMostPairs = 100'000;        // Of batches, in a comparison.
inline constexpr const char* kStandardOutput = "-";

enum class Quantity : uint8_t { kTime, kSubmit, kOverlap, kIsolation };
inline constexpr std::array kQuantityNames = {"time", "submit", "overlap", "isolation"};
constexpr const char* Name(Quantity q) { return kQuantityNames[static_cast<size_t>(q)]; }

// What --compare times hccl against.
enum class Baseline : uint8_t { kMpi, kBlocking, kMalloc, kExact };
inline constexpr std::array kBaselineNames = {"mpi", "blocking", "malloc", "exact"};

struct Options {
  std::vector<Kind> collectives;
  std::vector<Type> types;
  std::vector<Op> ops;
  std::optional<int> root;      // Empty for every root in turn.
  std::vector<uint64_t> sizes;  // In bytes, rising.
  bool exact_sizes = false;     // Blocks are not rounded down to 16 bytes.
  std::optional<double> skew;
  Wire wire;
  Via via = Via::kSend;
  std::vector<std::string> algorithms;  // Empty to leave HCCL_ALGO as it is.
  std::optional<SplitRule> split;

  std::optional<int> iterations;
  int warmups = 0;
  int aggregated = 0;  // Calls in a group.
  int checks = 0;
  int cycles = 0;  // 0 for no end.
  RankStatistic average = RankStatistic::kAverage;
  bool blocking = false;
  bool barriers = false;       // An untimed barrier precedes each iteration.
  bool per_iteration = false;  // Whether each iteration is timed on its own.
  int skipped = 0;             // How many of the first iterations the percentiles leave out.
  int graph_launches = 0;      // How often a graph of all iterations is launched.
  double soak_s = 0;           // 0 for no soak.
  double progress_s = 0;
  Launch launch = Launch::kCall;
  Quantity measure = Quantity::kTime;
  Device device;
  Memory memory = Memory::kHeap;
  size_t unalign = 0;  // In elements.
  std::optional<Baseline> baseline;
  double compare_s = 0;  // The time for comparing one size and placement.
  int pairs = 0;         // The fewest pairs of batches in that comparison.
  std::optional<int64_t> timeout_ms;
  double min_busbw_gbps = 0;

  bool reports_cpu_time = false;
  bool reports_rate = false;
  bool reports_memory = false;
  bool timestamps = false;

  // Each is a file, kStandardOutput, or empty if not wanted.
  std::string json;
  std::string csv;
  std::string plot;    // A file, or empty.
  bool force = false;  // Files that exist are replaced.
  // The command line, quoted for a shell.
  std::string command;
};

// Gives nothing if it has printed the help. Throws std::invalid_argument for a bad command line.
std::optional<Options> ParseOptions(int argc, char** argv);

}  // namespace hccl::perf
