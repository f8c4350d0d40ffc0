// The `hccl` command: its grammar and its exit statuses.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/parse.h"
#include "base/printable.h"
#include "cli/call.h"
#include "cli/commands.h"
#include "cli/trace.h"
#include "compiler/cost.h"
#include "compiler/verify/fault.h"
#include "compiler/verify/scenario.h"

namespace hccl {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

// Its help shows the default, if `value` has one.
template <typename Text>
CLI::Option* AddText(CLI::App& app, const char* name, Text& value, const std::string& help) {
  return app
      .add_option_function<std::string>(
          name, [&value](const std::string& text) { value = text; }, help)
      ->default_str(std::optional<std::string>(value).value_or(""));
}

std::string OneOf(std::span<const char* const> names) { return absl::StrJoin(names, ", "); }

void DeclareRun(CLI::App& app, RunOptions& options) {
  AddText(app, "-n,--ranks", options.ranks, absl::StrFormat("1 to %d", kMaxLocalRanks))->required();
  AddText(app, "--bind", options.bind,
          "auto (an equal share of the cores each, if there are enough), core (one each) or none");
  AddText(app, "--spares", options.spares, "Further processes, which wait to replace lost ranks");
  AddText(app, "--tolerate", options.tolerate,
          "Processes that may fail without ending the job; by default as many as there are spares");
  app.footer(
      "The options are followed by PROGRAM [ARGUMENTS...]. PROGRAM is looked for in PATH, then\n"
      "beside hccl. Rank 0 gets standard input. A failure beyond --tolerate, or Ctrl-C, ends all.");
}

void DeclareStatus(CLI::App& app, StatusOptions& options) {
  AddText(app, "PID", options.pid, "Only the communicators of this process");
  app.add_flag("--json", options.json, "Print JSON");
  app.footer("Run it on any host of the job.");
}

void DeclareTrace(CLI::App& app, TraceOptions& options) {
  app.add_option("PATH", options.paths,
                 "Folders that HCCL_TRACE named, or their files; by default HCCL_TRACE");
  AddText(app, "-o,--output", options.output, "Write the merged timeline to this JSON file");
  AddText(app, "--from", options.from, "Leave out what ended before this time, such as 2.5s");
  AddText(app, "--to", options.to, "Leave out what began after this time");
  app.add_flag("--no-entries", options.no_entries, "Write only whole operations");
  app.add_flag("--force", options.force, "Replace the file if it exists");
}

void DeclareInfo(CLI::App& app, InfoOptions& options) {
  app.add_flag("--markdown", options.markdown, "Print only the reference table of settings");
}

void AddWire(CLI::App& app, WireOptions& options, const char* usual_tier) {
  AddText(app, "--wire", options.format, OneOf(WireFormatNames()) + "; shared memory stays exact");
  AddText(app, "--wire-tier", options.tier,
          absl::StrFormat("Encode only from this tier outward; by default %s", usual_tier));
}

void AddCall(CLI::App& app, CallOptions& options, const char* bytes_help) {
  AddText(app, "collective", options.collective, OneOf(kKindNames))->required();
  AddText(app, "--bytes", options.bytes, bytes_help);
  AddText(app, "--type", options.type, OneOf(kDataTypeNames));
  AddText(app, "--op", options.op, OneOf(kReduceOpNames) + "; by default sum");
  AddText(app, "--root", options.root, "By default 0");
  AddWire(app, options.wire, "the innermost");
}

void AddNetwork(CLI::App& app, NetworkOptions& options) {
  AddText(app, "-t,--topology", options.topology,
          "A shape, preset or file (see hccl topo --presets); by default HCCL_TOPOLOGY");
  AddText(app, "-n,--ranks", options.ranks, "By default the topology's, or 8");
  AddText(app, "--ranks-per-host", options.ranks_per_host, "For a topology that goes by hosts");
  AddText(app, "--calibration", options.calibration, "By default HCCL_CALIBRATION");
  AddText(app, "--transport", options.transport,
          "shm, verbs, ofi or tcp, to count its costs; by default the fastest in HCCL_TRANSPORT");
}

void DeclareSim(CLI::App& app, SimOptions& options) {
  AddCall(app, options.call, "Size of the larger buffer, or a sweep such as 1K-1G");
  AddNetwork(app, options.network);
  AddText(app, "--algo", options.algorithm,
          "One, or all to rank them; by default the library's choice, and all in a sweep");
  AddText(app, "-f,--factor", options.factor, "Between the sizes of a sweep");
  AddText(app, "--method", options.method,
          "auto, plans (every frame, however long it takes) or model (the cost model)");
  AddText(app, "--codec-speed", options.codec_speed,
          "The float32 that a rank encodes or decodes, for --wire; by default " +
              FormatBandwidth(kCodecSpeed));
  AddText(app, "--plot", options.plot, "Write a chart to this SVG file");
  app.add_flag("--force", options.force, "Replace that file if it exists");
  app.add_flag("--json", options.json, "Print JSON");
}

void DeclareTopo(CLI::App& app, TopoOptions& options) {
  AddText(app, "TOPOLOGY", options.network.topology, "The same as --topology");
  AddNetwork(app, options.network);
  AddText(app, "--format", options.format, "text or svg");
  app.add_flag("--presets", options.presets, "List the shapes and presets, with their figures");
  app.footer("Under a launcher, and without options, it shows what the job's ranks discover.");
}

void DeclareTune(CLI::App& app, TuneOptions& options) {
  AddText(app, "-o,--output", options.output, "The file that rank 0 writes");
  app.add_flag("--force", options.force, "Replace it if it exists");
  app.footer("Start it as the job is started, such as: hccl run -n 2 hccl tune");
}

void DeclareDoctor(CLI::App& app, DoctorOptions& options) {
  AddText(app, "--timeout", options.timeout, "A rail that is silent this long is broken");
  AddText(app, "--min-bandwidth", options.min_bandwidth,
          "A rail below this, such as 180Gb/s, is slow; by default, one below half of its like");
  app.add_flag("--all-pairs", options.all_pairs, "Measure every pair of hosts, not a ring");
  app.add_flag("--no-measure", options.no_measure, "Only compare what the ranks report");
  app.add_flag("--json", options.json, "Print JSON");
  app.footer(
      "Alone, it checks this host. To check a cluster, start it as the job is started, such as:\n"
      "srun -N 4 hccl doctor. A finding that is an error gives exit status 1.");
}

void DeclarePlan(CLI::App& app, PlanOptions& options) {
  AddCall(app, options.call,
          "Size of the larger buffer; alltoallv's plan is the same for all sizes");
  AddNetwork(app, options.network);
  AddText(app, "--algo", options.algorithm, "By default, the one that the library would choose");
  AddText(app, "--format", options.format, "text, json or dot (for Graphviz)");
  AddText(app, "--rank", options.rank, "Whose plan to show");
  app.add_flag("--in-place", options.call.in_place, "Input and output share their memory");
}

void DeclareVerify(CLI::App& app, VerifyOptions& options) {
  AddText(app, "collective", options.collective, OneOf(kKindNames) + "; by default all");
  AddText(app, "-n,--ranks", options.ranks,
          absl::StrFormat("Rank counts up to %d, such as 8, 1-33 or 2,4,16-20; by default 1-19",
                          kMaxVerifiedRanks));
  AddText(app, "-t,--topology", options.topology, "By default, many for each rank count");
  AddText(app, "--algo", options.algorithm, "By default all");
  AddWire(app, options.wire, "each in turn");
  AddText(app, "--inject", options.inject,
          "Break the plans first, to see a counterexample: " + OneOf(kFaultNames));
  app.footer("A counterexample gives exit status 1.");
}

// Moves the program and its arguments out of `words`, so that the parser never interprets them.
std::vector<std::string> TakeProgram(const CLI::App& run, std::vector<std::string>& words) {
  if (words.empty() || !run.check_name(words[0])) return {};
  size_t end = 1;
  while (end < words.size() && words[end].starts_with('-') && words[end] != "--") {
    const CLI::Option* option = run.get_option_no_throw(words[end]);
    end += option != nullptr && option->get_items_expected_min() > 0 ? 2 : 1;
  }
  if (end >= words.size()) return {};
  const auto first = static_cast<ptrdiff_t>(words[end] == "--" ? end + 1 : end);
  std::vector<std::string> command(words.begin() + first, words.end());
  words.resize(end);
  return command;
}

int Finish(const std::string& command, const StatusOr<int>& outcome) {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    absl::FPrintF(stderr, "hccl %s: %s\n", command, SystemError("writing the output").message());
    return kFailure;
  }
  if (outcome.ok()) return *outcome;
  // The message may quote a file, so its control characters are escaped.
  const std::string text = absl::StrFormat("hccl %s: %s", command, outcome.status().message());
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    absl::FPrintF(stderr, "%s\n", Printable(line));
  }
  return ResultOf(outcome.status()) == hcclInvalidArgument ? kUsageError : kFailure;
}

int Main(std::vector<std::string> words) {
  CLI::App app("Collective communication, compiled for message engines", "hccl");
  app.ignore_case();
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", Version());
  std::optional<int> exit_status;
  const auto add = [&]<typename Options>(const char* name, void (*declare)(CLI::App&, Options&),
                                         StatusOr<int> (*command)(const Options&),
                                         const char* summary) -> Options& {
    const auto options = std::make_shared<Options>();
    CLI::App* const subcommand = app.add_subcommand(name, summary);
    declare(*subcommand, *options);
    subcommand->callback([=, &exit_status] { exit_status = Finish(name, command(*options)); });
    return *options;
  };
  RunOptions& run = add("run", DeclareRun, RunCommand, "Start the ranks of a job on this host");
  add("info", DeclareInfo, InfoCommand, "Show settings, transports and algorithms");
  add("plan", DeclarePlan, PlanCommand, "Show one rank's compiled plan for a call");
  add("verify", DeclareVerify, VerifyCommand,
      "Prove compiled plans right, race-free and deadlock-free");
  add("sim", DeclareSim, SimCommand, "Predict a call by running its plans on a topology");
  add("topo", DeclareTopo, TopoCommand, "Show a topology, this host, or a running job's");
  add("tune", DeclareTune, TuneCommand, "Measure a job's links, for HCCL_CALIBRATION");
  add("doctor", DeclareDoctor, DoctorCommand, "Check hosts and rails, and say what to mend");
  add("status", DeclareStatus, StatusCommand, "Ask your running jobs what each rank is doing");
  add("trace", DeclareTrace, TraceCommand, "Merge timelines for Perfetto, and name the straggler");

  run.command = TakeProgram(*app.get_subcommand("run"), words);
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));  // It runs the chosen command.
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (exit_status) return *exit_status;
  absl::FPrintF(stderr, "%s", app.help());
  return kUsageError;
}

}  // namespace
}  // namespace hccl

int main(int argc, char** argv) {
  try {
    return hccl::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "hccl: %s\n", error.what());
    return hccl::kFailure;
  }
}
