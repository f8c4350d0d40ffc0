#include "conflicts.h"

#include <algorithm>
#include <filesystem>

#include "command_line.h"

namespace hccl::perf {
namespace {

constexpr int kMostSamples = 10'000'000;
constexpr int kMostCallsInHostGraph = 4096;

bool Includes(const Options& o, Kind collective) {
  return std::ranges::count(o.collectives, collective) > 0;
}

void RefuseOutputConflicts(const Options& o) {
  const auto same = [](const std::string& a, const std::string& b) {
    const auto resolve = [](const std::string& path) {
      return std::filesystem::absolute(path).lexically_normal();
    };
    return !a.empty() && !b.empty() && resolve(a) == resolve(b);
  };
  RefuseIf(same(o.json, o.csv) || same(o.json, o.plot) || same(o.csv, o.plot),
           "two of --json, --csv and --plot would go to the same place; name a file for each");
  const bool writes = !o.json.empty() || !o.csv.empty() || !o.plot.empty();
  RefuseIf(o.cycles == 0 && writes,
           "--json, --csv and --plot are written at the end, which -N 0 never reaches");
  RefuseIf(o.cycles == 0 && (o.collectives.size() > 1 || o.algorithms.size() > 1),
           "-N 0 repeats one collective and algorithm without end; name only one, or use --soak");
  RefuseIf(o.measure != Quantity::kTime && (writes || o.aggregated > 1 || o.cycles != 1),
           "--json, --csv, --plot, -m and -N go only with --measure time");
}

void RefuseTimingConflicts(const Options& o) {
  const int64_t iterations = o.iterations.value_or(kDefaultIterations);
  const bool replays = o.graph_launches > 0;
  const bool singly = o.per_iteration || o.barriers;
  RefuseIf(o.skew && !Includes(o, Kind::kAllToAllV), "--skew is for alltoallv");
  RefuseIf(o.via != Via::kSend && (o.collectives != std::vector{Kind::kSendRecv} ||
                                   o.measure != Quantity::kTime || o.soak_s > 0 || o.device.cuda),
           "--via is for the time or rate of sendrecv alone, on --device cpu, without --soak");
  RefuseIf(o.reports_rate &&
               (o.collectives != std::vector{Kind::kSendRecv} || o.baseline || o.soak_s > 0),
           "--measure rate is for sendrecv alone, without --compare or --soak");
  RefuseIf(o.soak_s > 0 && (o.baseline || o.aggregated > 1 || o.cycles != 1 || replays ||
                            o.reports_cpu_time || o.skipped > 0 || o.checks == 0),
           "--soak times and checks single calls, without --compare, -m, -N, -G, -C, -K or -c 0");
  RefuseIf(o.baseline && o.aggregated > 1, "--compare times single calls, so -m must be 1");
  RefuseIf(o.baseline && (singly || replays || o.reports_cpu_time || o.split),
           "--compare times batches on all ranks, without --latency, -I, -z 3, -G, -C or a split");
  RefuseIf(o.launch != Launch::kCall && !replays && o.aggregated > 1,
           "a graph cannot be launched in a group, so -m must be 1");
  RefuseIf(replays && singly, "-G runs all iterations as one graph, without --latency, -I or -z 3");
  const int64_t captured = replays ? iterations * o.aggregated : 0;
  const int calls_each = o.via == Via::kGet ? 3 : Includes(o, Kind::kSendRecv) ? 2 : 1;
  RefuseIf(!o.device.cuda && captured * calls_each > kMostCallsInHostGraph,
           "-G takes at most 4096 calls in its graph, and a sendrecv is two, or three by get; "
           "lower -n or -m");
  RefuseIf(captured > kMostCallsAtOnce,
           "-G takes at most 100000 calls in a CUDA graph; lower -n or -m");
  RefuseIf(o.per_iteration && iterations > kMostSamples,
           "at most 10000000 iterations are timed singly; lower -n, or use --soak");
  RefuseIf(o.per_iteration && o.skipped >= iterations, "-K would leave none of the -n iterations");
  if (o.measure == Quantity::kTime) return;
  RefuseIf(
      singly || replays || o.reports_cpu_time || o.split || !o.algorithms.empty() ||
          o.min_busbw_gbps > 0,
      "--latency, --soak, --algo, --min-busbw, -I, -G, -C and a split go only with --measure time");
  RefuseIf(o.baseline && (o.baseline != Baseline::kMpi || o.measure != Quantity::kOverlap ||
                          o.collectives != std::vector{Kind::kAllReduce}),
           "--compare goes with --measure time, or the overlap of allreduce against MPI");
}

void RefuseWireConflicts(const Options& o) {
  RefuseIf(o.wire.is_lossy() &&
               !std::ranges::all_of(o.collectives, [](Kind kind) { return HasWireFormats(kind); }),
           "sendrecv and barrier have no wire format");
  RefuseIf(!o.wire.is_lossy() && o.baseline == Baseline::kExact,
           "--compare exact is for --wire with a lossy format");
  RefuseIf(o.wire.is_lossy() && o.measure != Quantity::kTime && o.baseline,
           "--wire with --compare goes only with --measure time");
}

void RefuseGpuConflicts(const Options& o) {
  RefuseIf(o.baseline || o.measure != Quantity::kTime || o.launch == Launch::kTrigger,
           "--compare, --launch trigger, and --measure but for time and rate need --device cpu");
  RefuseIf(o.memory == Memory::kWindow, "windows are in host memory, so -R 2 needs --device cpu");
}

}  // namespace

void RefuseConflicts(const Options& options) {
  RefuseOutputConflicts(options);
  RefuseTimingConflicts(options);
  RefuseWireConflicts(options);
  if (options.device.cuda) RefuseGpuConflicts(options);
}

}  // namespace hccl::perf
