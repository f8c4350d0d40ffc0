#include "options.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "algos/names.h"
#include "base/parse.h"
#include "base/settings.h"
#include "command_line.h"
#include "conflicts.h"
#include "errors.h"
#include "plot.h"

namespace hccl::perf {
namespace {

constexpr size_t kMostSizes = 100'000;
constexpr int kMostCalls = 1'000'000'000;
constexpr int kRateWindow = 64;

bool IsAll(absl::string_view text) { return ParseChoice(text, std::array{"all"}).ok(); }

// Returns the entries of `table` that the flag's comma-separated list names.
template <typename Entry, size_t kSize>
std::vector<Entry> Choose(const Flag& flag, const std::array<Entry, kSize>& table) {
  if (IsAll(flag.text())) return {table.begin(), table.end()};
  std::vector<const char*> names, aliases;
  for (const Entry& entry : table) {
    names.push_back(entry.name);
    aliases.push_back(entry.alias);
  }
  std::vector<Entry> chosen;
  for (const absl::string_view word : absl::StrSplit(flag.text(), ',')) {
    const StatusOr<size_t> alias = ParseChoice(word, aliases);
    chosen.push_back(table[flag.Take(alias.ok() ? alias : ParseChoice(word, names))]);
  }
  return chosen;
}

std::vector<Kind> ChooseCollectives(const std::vector<std::string>& arguments, const Wire& wire) {
  if (arguments.empty()) {
    throw std::invalid_argument("name a collective, as in: hccl-perf allreduce -b 8 -e 128M -f 2");
  }
  std::vector<Kind> chosen;
  const auto add = [&](size_t index) {
    const auto collective = static_cast<Kind>(index);
    if (std::count(chosen.begin(), chosen.end(), collective) == 0) chosen.push_back(collective);
  };
  for (const std::string& argument : arguments) {
    for (const absl::string_view word : absl::StrSplit(argument, ',')) {
      if (IsAll(word)) {
        for (size_t i = 0; i < kKindNames.size(); ++i) {
          if (!wire.is_lossy() || HasWireFormats(static_cast<Kind>(i))) add(i);
        }
      } else if (const StatusOr<size_t> index = ParseChoice(word, kKindNames); index.ok()) {
        add(*index);
      } else {
        throw std::invalid_argument(std::string(index.status().message()) + ", all");
      }
    }
  }
  return chosen;
}

// Returns the chosen algorithms. At least one of the collectives must have each.
std::vector<std::string> ChooseAlgorithms(const Flag& flag, const std::vector<Kind>& collectives) {
  if (!flag.given()) return {};
  std::vector<const char*> names = AlgorithmNames();
  std::erase_if(names, [&](const char* name) {
    return std::none_of(collectives.begin(), collectives.end(),
                        [&](Kind collective) { return HasAlgorithm(Name(collective), name); });
  });
  names.insert(names.begin(), kLibraryChoice);
  if (IsAll(flag.text())) return {names.begin(), names.end()};
  std::vector<std::string> chosen;
  for (const absl::string_view word : absl::StrSplit(flag.text(), ',')) {
    const std::string name = names[flag.Take(ParseChoice(word, names))];
    if (std::count(chosen.begin(), chosen.end(), name) == 0) chosen.push_back(name);
  }
  return chosen;
}

std::optional<SplitRule> ChooseSplit(const Flag& flag) {
  if (flag.given()) return flag.Take(ParseSplitRule(flag.text()));
  for (const auto& [variable, parse] : {std::pair{"NCCL_TESTS_SPLIT_MASK", &ParseSplitMask},
                                        std::pair{"NCCL_TESTS_SPLIT", &ParseSplitRule}}) {
    const std::optional<std::string> text = EnvironmentValue(variable);
    if (!text) continue;
    const StatusOr<SplitRule> rule = parse(*text);
    ThrowIfFailed<std::invalid_argument>(WithContext(rule.status(), variable));
    return *rule;
  }
  return std::nullopt;
}

// Returns GB/s, or 0 if there is no minimum.
double ChooseLeastBandwidth(const Flag& flag) {
  if (flag.given()) return static_cast<double>(flag.Take(ParseBandwidth(flag.text()))) / 1e9;
  const std::optional<std::string> text = EnvironmentValue("NCCL_TESTS_MIN_BW");
  double gbps = 0;
  if (text && !(absl::SimpleAtod(*text, &gbps) && std::isfinite(gbps))) {
    throw std::invalid_argument("NCCL_TESTS_MIN_BW: \"" + *text + "\" is not a number of GB/s");
  }
  return 0.9 * std::max(gbps, 0.0);  // nccl-tests allows the same 10%.
}

Device ChooseDevice(const Flag& flag) {
  const std::vector<std::string> parts = absl::StrSplit(flag.text(), absl::MaxSplits(':', 1));
  Device device = {.cuda = flag.Take(ParseChoice(parts[0], std::array{"cpu", "cuda"})) == 1};
  if (parts.size() == 1) return device;
  if (!device.cuda) flag.Refuse("only cuda takes a number");
  device.index = flag.Take(ParseInteger(parts[1], 0, 1023));
  return device;
}

struct SizeFlags {
  Flag min, max, step, factor, list;
};

std::vector<uint64_t> ChooseListedSizes(const SizeFlags& flags, bool between) {
  if (between || flags.min.given() || flags.max.given() || flags.step.given() ||
      flags.factor.given()) {
    flags.list.Refuse("it takes the place of -b, -e, -i, -f and --between");
  }
  std::set<uint64_t> sizes;
  for (const absl::string_view word : absl::StrSplit(flags.list.text(), ',')) {
    sizes.insert(flags.list.Take(ParseBytes(word)));
  }
  return {sizes.begin(), sizes.end()};
}

std::vector<uint64_t> ChooseSizes(const SizeFlags& flags, bool between) {
  if (flags.list.given()) return ChooseListedSizes(flags, between);
  uint64_t min = flags.min.Bytes();
  uint64_t max = flags.max.Bytes();
  if (!flags.min.given()) min = std::min(min, max);
  if (!flags.max.given()) max = std::max(min, max);
  if (min > max) flags.min.Refuse(FormatBytes(min) + " is more than -e, " + FormatBytes(max));
  const uint64_t step = flags.step.Bytes();
  if (step == 0) flags.step.Refuse("the step must be at least 1 byte");
  // As in nccl-tests, a factor of 1 means none.
  double factor = between && !flags.step.given() ? 2 : 1;
  if (flags.factor.given() &&
      !(absl::SimpleAtod(flags.factor.text(), &factor) && factor >= 1 && factor <= 0x1p50)) {
    flags.factor.Refuse('"' + flags.factor.text() + "\" is not a factor such as 2 or 1.5");
  }
  if (factor > 1 && flags.step.given()) flags.step.Refuse("give either -i or -f, not both");

  std::set<uint64_t> sizes;
  const auto end = static_cast<double>(max);
  for (auto size = static_cast<double>(min); std::round(size) <= end;) {
    sizes.insert(std::llround(size));
    if (sizes.size() > kMostSizes) {
      throw std::invalid_argument(absl::StrFormat(
          "that is more than %d sizes; take larger steps, as with -f 2", kMostSizes));
    }
    size = factor > 1 ? std::max(size * factor, size + 1) : size + static_cast<double>(step);
  }
  for (uint64_t size = 3; between && size <= max; size *= 2) {
    if (size >= min) sizes.insert(size);
  }
  return {sizes.begin(), sizes.end()};
}

// In "--json allreduce" the word is a collective, and is added to `collectives`.
std::string ChooseOutput(const Flag& flag, std::vector<std::string>& collectives) {
  if (!flag.given()) return "";
  std::string text = flag.text();
  if (IsAll(text) || ParseChoice(text, kKindNames).ok()) {
    collectives.push_back(text);
    return kStandardOutput;
  }
  return text.empty() ? kStandardOutput : text;
}

std::string ShellCommand(std::span<char*> words) {
  std::string command;
  for (const std::string word : words) {
    const bool plain = !word.empty() && std::all_of(word.begin(), word.end(), [](char c) {
      return absl::ascii_isalnum(c) || std::string_view("-_./=,:+").find(c) != std::string::npos;
    });
    if (!command.empty()) command += ' ';
    command += plain ? word : "'" + absl::StrReplaceAll(word, {{"'", "'\\''"}}) + "'";
  }
  return command;
}

// Each of these is a section of the help, and reads its part of the options.

struct CaseFlags {
  CommandLine& line;
  SizeFlags sizes = {
      {line, "-b,--minbytes", "SIZE", "32M", "First size"},
      {line, "-e,--maxbytes", "SIZE", "32M", "Last size"},
      {line, "-i,--stepbytes", "SIZE", "1M", "Step between sizes"},
      {line, "-f,--stepfactor", "X", "", "Factor between sizes, such as 2 or 1.5, in place of -i"},
      {line, "--sizes", "LIST", "",
       "Just these sizes, such as 12,5K,3M, rounded only to elements"}};
  Flag between{line, "--between", "Also 1.5 times each power of two; -f is then 2 by default"};
  Flag types{line, "-d,--datatype", "LIST", "float", "Types, such as half,int32, or all"};
  Flag ops{line, "-o,--op", "LIST", "sum",
           "sum, prod, max, min, avg, mulsum, band, bor, bxor or all"};
  Flag root{line, "-r,--root", "RANK", "0", "The root, or all"};
  Flag algorithms{line, "--algo", "LIST", "", "Algorithms in turn, such as auto,ring, or all"};
  Flag wire{line, "--wire", "FORMAT", "exact",
            "Floats cross the network as bfloat16, int8, mxfp8 or nvfp4"};
  Flag wire_tier{line, "--wire-tier", "TIER", "", "Only from this tier of the topology outward"};
  Flag values{line, "--values", "KIND", "gaussian",
              "Test values for --wire: gaussian or heavy-tailed"};
  Flag skew{line, "--skew", "S", "", "Alltoallv sends rank r a share in proportion to (r+1)^-S"};
  Flag via{line, "--via", "HOW", "send", "Sendrecv moves its data by send, put or get"};
  Flag split{line, "--split", "RULE", "",
             "Groups of ranks side by side, such as \"MOD 8\" or \"DIV 8\""};
  Flag device{line, "--device", "WHERE", "cpu",
              "Of the buffers: cpu, cuda, or cuda:N for one GPU of each host"};
  Flag memory{line, "-R,--local_register", "0-2", "0",
              "0 for malloc, 1 for registered memory, 2 for windows"};
  Flag unalign{line, "-u,--unalign", "N", "0", "Start N elements into the buffers"};

  Wire ReadWire() const {
    std::vector<const char*> names;
    names.reserve(kWireFormats.size());
    for (const WireFormatInfo& format : kWireFormats) names.push_back(format.name);
    Wire chosen = {
        static_cast<WireFormat>(wire.Take(ParseChoice(wire.text(), names))), wire_tier.text(),
        static_cast<Distribution>(values.Take(ParseChoice(values.text(), kDistributionNames)))};
    for (const Flag& flag : {wire_tier, values}) {
      if (flag.given() && !chosen.is_lossy()) flag.Refuse("it is for --wire with a lossy format");
    }
    return chosen;
  }

  void Read(Options& options) const {
    options.types = Choose(types, kTypes);
    options.ops = Choose(ops, kOps);
    if (!IsAll(root.text()) && root.text() != "-1") options.root = root.Integer(0, INT32_MAX);
    options.sizes = ChooseSizes(sizes, between.given());
    options.exact_sizes = sizes.list.given();
    options.via = static_cast<Via>(via.Take(ParseChoice(via.text(), kViaNames)));
    options.algorithms = ChooseAlgorithms(algorithms, options.collectives);
    if (skew.given()) options.skew = skew.Number(100);
    options.split = ChooseSplit(split);
    options.memory = static_cast<Memory>(memory.Level(2));
    options.unalign = unalign.Integer(0, 1 << 20);
  }
};

struct TimingFlags {
  CommandLine& line;
  Flag iterations{line, "-n,--iters", "N", "",
                  "Timed iterations (20); with --compare, calls in a batch (adaptive)"};
  Flag warmups{line, "-w,--warmup_iters", "N", "5", "Iterations before the timed ones"};
  Flag aggregated{line, "-m,--agg_iters", "N", "1", "Calls in each iteration, as one group"};
  Flag cycles{line, "-N,--run_cycles", "N", "1", "Times to run the sizes; 0 for no end"};
  Flag checks{line, "-c,--check", "N", "1", "Checked calls; --compare and --soak check every call"};
  Flag average{line, "-a,--average", "0-3", "1",
               "Time of rank 0, the average, the least or the most (--compare: the most)"};
  Flag blocking{
      line, "-z,--blocking", "0-3", "1",
      "0 for a stream, as usual with cuda; 1 or 2 for blocking calls, 3 with untimed barriers"};
  Flag per_iteration{line, "-I,--per_iter_timing", "0|1", "0",
                     "Median, 99th percentile and worst time, and the slowest rank"};
  Flag latency{line, "--latency", "-I 1, with an untimed barrier before each iteration"};
  Flag skipped{line, "-K,--per_iter_skip", "N", "0", "Leave the first N iterations out of those"};
  Flag graph_launches{line, "-G,--cudagraph", "N", "0",
                      "Capture all iterations as one graph, and launch it N times"};
  Flag launch{line, "--launch", "HOW", "call", "call, graph, or trigger for an armed graph"};
  Flag measure{line, "--measure", "WHAT", "time",
               "time, rate of messages, or on a stream: submit, overlap, isolation"};
  Flag compare{line, "--compare", "WITH", "",
               "Also time, by turns: mpi (needs mpirun), or hccl's blocking or exact calls, or "
               "malloc memory"};
  Flag compare_time{line, "--compare-time", "TIME", "250ms", "For each size and placement"};
  Flag pairs{line, "--pairs", "N", "10", "The fewest pairs of batches, however long they take"};
  Flag soak{line, "--soak", "TIME", "", "Run all cases in turn for this long, such as 8h"};
  Flag progress{line, "--progress", "TIME", "",
                "Between a soak's lines of progress (a tenth of it, at most 10s)"};
  Flag timeout{line, "-T,--timeout", "TIME", "", "Fail a call that stalls for this long"};

  void Read(Options& options) const {
    ReadMeasure(options);
    if (iterations.given()) options.iterations = iterations.Integer(1, kMostCalls);
    options.warmups = warmups.Integer(0, kMostCalls);
    options.aggregated = aggregated.Integer(1, kMostCallsAtOnce);
    options.checks = checks.Integer(0, kMostCalls);
    options.cycles = cycles.Integer(0, kMostCalls);
    options.average = static_cast<RankStatistic>(average.Integer(0, 3));
    options.launch = static_cast<Launch>(launch.Take(ParseChoice(launch.text(), kLaunchNames)));
    options.graph_launches = graph_launches.Integer(0, kMostCalls);
    if (options.graph_launches > 0) {
      if (launch.given() && options.launch != Launch::kGraph) launch.Refuse("-G launches a graph");
      options.launch = Launch::kGraph;
    }
    if (options.reports_rate && !aggregated.given() &&
        (options.launch == Launch::kCall || options.graph_launches > 0)) {
      options.aggregated = kRateWindow;
    }
    const int waiting = options.device.cuda && !blocking.given() ? 0 : blocking.Level(3);
    options.blocking = waiting > 0 && options.measure == Quantity::kTime;
    if (blocking.given() && waiting > 0 && !options.blocking) {
      blocking.Refuse("blocking calls have only a time to measure");
    }
    ReadSoak(options);
    const bool wants_latency = latency.given() || options.soak_s > 0;
    options.barriers = waiting == 3 || wants_latency;
    options.per_iteration = per_iteration.Bool() || wants_latency;
    options.skipped = skipped.Integer(0, kMostCalls);
    if (timeout.given() && timeout.text() != "0") {
      options.timeout_ms = timeout.Take(ParseDuration(timeout.text())).count();
    }
    ReadComparison(options);
  }

  void ReadComparison(Options& options) const {
    for (const Flag& flag : {compare_time, pairs}) {
      if (flag.given() && !(compare.given() && options.measure == Quantity::kTime)) {
        flag.Refuse("it is for --compare, with --measure time");
      }
    }
    if (!compare.given()) return;
    if (compare_time.given() && iterations.given()) {
      compare_time.Refuse("with -n, --pairs sets the length of a comparison");
    }
    options.baseline =
        static_cast<Baseline>(compare.Take(ParseChoice(compare.text(), kBaselineNames)));
    options.compare_s = compare_time.Seconds();
    options.pairs = pairs.Integer(1, kMostPairs);
  }

  // A rate is measured as a time, and only shown differently.
  void ReadMeasure(Options& options) const {
    std::vector<const char*> names(kQuantityNames.begin(), kQuantityNames.end());
    names.push_back("rate");
    const size_t index = measure.Take(ParseChoice(measure.text(), names));
    options.reports_rate = index == kQuantityNames.size();
    options.measure = options.reports_rate ? Quantity::kTime : static_cast<Quantity>(index);
  }

  void ReadSoak(Options& options) const {
    if (progress.given() && !soak.given()) progress.Refuse("it is for --soak");
    if (!soak.given()) return;
    options.soak_s = soak.Seconds();
    options.progress_s =
        progress.given() ? progress.Seconds() : std::min(options.soak_s / 10, 10.0);
  }
};

struct ReportFlags {
  CommandLine& line;
  Flag json{line, "-J,--json,--output_file", "[FILE]", "",
            "JSON, to a file or in place of the table"};
  Flag csv{line, "--csv", "[FILE]", "", "CSV, to a file or in place of the table"};
  Flag plot{line, "--plot", "FILE", "", kPlotHelp};
  Flag force{line, "--force", "Replace those files if they exist"};
  Flag least{line, "--min-busbw", "RATE", "",
             "Fail below this average bus bandwidth, such as 40GB/s"};
  Flag cpu_time{line, "-C,--report_cputime", "0|1", "0",
                "Show the time to submit a call, in place of its whole time"};
  Flag timestamps{line, "-S,--report_timestamps", "0|1", "0",
                  "End each row with the date and time"};
  Flag memory{line, "-M,--memory", "0|1", "0", "Show the most memory that a rank holds"};

  void Read(Options& options, std::vector<std::string>& collectives) const {
    options.json = ChooseOutput(json, collectives);
    options.csv = ChooseOutput(csv, collectives);
    if (plot.given()) options.plot = plot.Take(ParsePlotName(plot.text()));
    options.force = force.given();
    options.min_busbw_gbps = ChooseLeastBandwidth(least);
    options.reports_cpu_time = cpu_time.Bool();
    options.timestamps = timestamps.Bool();
    options.reports_memory = memory.Bool();
  }
};

// These flags exist so that commands written for nccl-tests run, or say why they cannot.
struct GpuFlags {
  CommandLine& line;
  Flag gpus{line, "-g,--ngpus", "1", "", "Only 1: a process is one rank"};
  Flag threads{line, "-t,--nthreads", "1", "", "Only 1: a process is one rank"};
  Flag parallel_init{line, "-p,--parallel_init", "0|1", "0", "No effect"};
  Flag null_stream{line, "-y,--stream_null", "0|1", "0", "No effect; -z chooses the stream"};
  Flag policy{line, "-x,--cta_policy", "0-2", "0", "No effect"};
  Flag blocks{line, "-V,--device_cta_count", "N", "16", "No effect"};
  Flag kernel{line, "-D,--device_implementation", "0", "0", "Only 0: there are no device kernels"};

  void Check() const {
    for (const Flag& flag : {gpus, threads}) {
      if (flag.given() && !ParseInteger(flag.text(), 1, 1).ok()) {
        flag.Refuse("only 1 is possible, as a process is one rank; for more, use hccl run -n N");
      }
    }
    parallel_init.Bool();
    null_stream.Bool();
    policy.Integer(0, 2);
    blocks.Integer(1, 128);
    if (!ParseInteger(kernel.text(), 0, 0).ok()) {
      kernel.Refuse("only 0 is possible, as there are no device kernels");
    }
  }
};

}  // namespace

std::optional<Options> ParseOptions(int argc, char** argv) {
  CommandLine line(
      "hccl-perf", "Times hccl's collectives and checks their results, with nccl-tests' flags.",
      "Examples:\n"
      "  hccl run -n 4 hccl-perf allreduce -b 8 -e 128M -f 2\n"
      "  srun hccl-perf allreduce -b 8 -e 1G -f 2 --algo all --json new.json --plot new.html\n"
      "  mpirun -np 2 --bind-to core hccl-perf allreduce -b 8 -e 128M --between --compare mpi\n"
      "  hccl run -n 8 hccl-perf allreduce -b 8 -e 256M -f 2 --device cuda\n"
      "  hccl-perf compare old.json new.json\n"
      "  hccl-perf plot old.json new.json -o both.svg\n\n"
      "Exit status: 0, 1 for a wrong result or a failure, 2 for a bad command line.");
  std::vector<std::string> collectives;
  line.TakeWords("collectives", collectives,
                 "allreduce, allgather, reducescatter, alltoall, alltoallv,\n"
                 "broadcast, reduce, gather, scatter, sendrecv, barrier or all");
  const CaseFlags cases = {line.Section("What to run")};
  const TimingFlags timing = {line.Section("How to time it")};
  const ReportFlags report = {line.Section("What to report")};
  const GpuFlags gpu = {line.Section("For commands written for nccl-tests")};
  if (!line.Parse(argc, argv)) return std::nullopt;

  Options options;
  options.device = ChooseDevice(cases.device);
  options.wire = cases.ReadWire();
  report.Read(options, collectives);
  timing.Read(options);
  if (options.reports_rate && collectives.empty()) collectives = {Name(Kind::kSendRecv)};
  options.collectives = ChooseCollectives(collectives, options.wire);
  cases.Read(options);
  gpu.Check();
  options.command = ShellCommand({argv, static_cast<size_t>(argc)});
  RefuseConflicts(options);
  return options;
}

}  // namespace hccl::perf
