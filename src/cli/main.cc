// The `hccl` command: its grammar and its exit statuses.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/printable.h"
#include "cli/commands.h"
#include "cli/trace.h"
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

CLI::App* AddRun(CLI::App& app, RunOptions& options) {
  CLI::App& run = *app.add_subcommand("run", "Start the ranks of a job on this host");
  AddText(run, "-n,--ranks", options.ranks, absl::StrFormat("1 to %d", kMaxLocalRanks))->required();
  AddText(run, "--bind", options.bind,
          "auto (an equal share of the cores each, if there are enough), core (one each) or none");
  AddText(run, "--spares", options.spares, "Further processes, which wait to replace lost ranks");
  AddText(run, "--tolerate", options.tolerate,
          "Processes that may fail without ending the job; by default as many as there are spares");
  run.footer(
      "The options are followed by PROGRAM [ARGUMENTS...]. PROGRAM is looked for in PATH, then\n"
      "beside hccl. Rank 0 gets standard input. A failure beyond --tolerate, or Ctrl-C, ends all.");
  return &run;
}

CLI::App* AddStatus(CLI::App& app, StatusOptions& options) {
  CLI::App& status = *app.add_subcommand("status", "Ask your running jobs what each rank is doing");
  AddText(status, "PID", options.pid, "Only the communicators of this process");
  status.add_flag("--json", options.json, "Print JSON");
  status.footer("Run it on any host of the job.");
  return &status;
}

CLI::App* AddTrace(CLI::App& app, TraceOptions& options) {
  CLI::App& trace =
      *app.add_subcommand("trace", "Merge timelines for Perfetto, and name the straggler");
  trace.add_option("PATH", options.paths,
                   "Folders that HCCL_TRACE named, or their files; by default HCCL_TRACE");
  AddText(trace, "-o,--output", options.output, "Write the merged timeline to this JSON file");
  AddText(trace, "--from", options.from, "Leave out what ended before this time, such as 2.5s");
  AddText(trace, "--to", options.to, "Leave out what began after this time");
  trace.add_flag("--no-entries", options.no_entries, "Write only whole operations");
  trace.add_flag("--force", options.force, "Replace the file if it exists");
  return &trace;
}

CLI::App* AddInfo(CLI::App& app, InfoOptions& options) {
  CLI::App& info = *app.add_subcommand("info", "Show settings, transports and algorithms");
  info.add_flag("--markdown", options.markdown, "Print only the reference table of settings");
  return &info;
}

void AddCall(CLI::App& app, CallOptions& options, const char* bytes_help) {
  AddText(app, "collective", options.collective, OneOf(kKindNames))->required();
  AddText(app, "--bytes", options.bytes, bytes_help);
  AddText(app, "--type", options.type, OneOf(kDataTypeNames));
  AddText(app, "--op", options.op, OneOf(kReduceOpNames) + "; by default sum");
  AddText(app, "--root", options.root, "By default 0");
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

CLI::App* AddSim(CLI::App& app, SimOptions& options) {
  CLI::App& sim = *app.add_subcommand("sim", "Predict a call by running its plans on a topology");
  AddCall(sim, options.call, "Size of the larger buffer, or a sweep such as 1K-1G");
  AddNetwork(sim, options.network);
  AddText(sim, "--algo", options.algorithm,
          "One, or all to rank them; by default the library's choice, and all in a sweep");
  AddText(sim, "-f,--factor", options.factor, "Between the sizes of a sweep");
  AddText(sim, "--method", options.method,
          "auto, plans (every frame, however long it takes) or model (the cost model)");
  AddText(sim, "--plot", options.plot, "Write a chart to this SVG file");
  sim.add_flag("--force", options.force, "Replace that file if it exists");
  sim.add_flag("--json", options.json, "Print JSON");
  return &sim;
}

CLI::App* AddTopo(CLI::App& app, TopoOptions& options) {
  CLI::App& topo = *app.add_subcommand("topo", "Show a topology, this host, or a running job's");
  AddText(topo, "TOPOLOGY", options.network.topology, "The same as --topology");
  AddNetwork(topo, options.network);
  AddText(topo, "--format", options.format, "text or svg");
  topo.add_flag("--presets", options.presets, "List the shapes and presets, with their figures");
  topo.footer("Under a launcher, and without options, it shows what the job's ranks discover.");
  return &topo;
}

CLI::App* AddTune(CLI::App& app, TuneOptions& options) {
  CLI::App& tune = *app.add_subcommand("tune", "Measure a job's links, for HCCL_CALIBRATION");
  AddText(tune, "-o,--output", options.output, "The file that rank 0 writes");
  tune.add_flag("--force", options.force, "Replace it if it exists");
  tune.footer("Start it as the job is started, such as: hccl run -n 2 hccl tune");
  return &tune;
}

CLI::App* AddDoctor(CLI::App& app, DoctorOptions& options) {
  CLI::App& doctor = *app.add_subcommand("doctor", "Check hosts and rails, and say what to mend");
  AddText(doctor, "--timeout", options.timeout, "A rail that is silent this long is broken");
  AddText(doctor, "--min-bandwidth", options.min_bandwidth,
          "A rail below this, such as 180Gb/s, is slow; by default, one below half of its like");
  doctor.add_flag("--all-pairs", options.all_pairs, "Measure every pair of hosts, not a ring");
  doctor.add_flag("--no-measure", options.no_measure, "Only compare what the ranks report");
  doctor.add_flag("--json", options.json, "Print JSON");
  doctor.footer(
      "Alone, it checks this host. To check a cluster, start it as the job is started, such as:\n"
      "srun -N 4 hccl doctor. A finding that is an error gives exit status 1.");
  return &doctor;
}

CLI::App* AddPlan(CLI::App& app, PlanOptions& options) {
  CLI::App& plan = *app.add_subcommand("plan", "Show one rank's compiled plan for a call");
  AddCall(plan, options.call,
          "Size of the larger buffer; alltoallv's plan is the same for all sizes");
  AddNetwork(plan, options.network);
  AddText(plan, "--algo", options.algorithm, "By default, the one that the library would choose");
  AddText(plan, "--format", options.format, "text, json or dot (for Graphviz)");
  AddText(plan, "--rank", options.rank, "Whose plan to show");
  plan.add_flag("--in-place", options.call.in_place, "Input and output share their memory");
  return &plan;
}

CLI::App* AddVerify(CLI::App& app, VerifyOptions& options) {
  CLI::App& verify =
      *app.add_subcommand("verify", "Prove compiled plans right, race-free and deadlock-free");
  AddText(verify, "collective", options.collective, OneOf(kKindNames) + "; by default all");
  AddText(verify, "-n,--ranks", options.ranks,
          absl::StrFormat("Rank counts up to %d, such as 8, 1-33 or 2,4,16-20; by default 1-19",
                          kMaxVerifiedRanks));
  AddText(verify, "-t,--topology", options.topology, "By default, many for each rank count");
  AddText(verify, "--algo", options.algorithm, "By default all");
  AddText(verify, "--inject", options.inject,
          "Break the plans first, to see a counterexample: " + OneOf(kFaultNames));
  verify.footer("A counterexample gives exit status 1.");
  return &verify;
}

// Moves the program and its arguments out of `words`, so that the parser never interprets them.
std::vector<std::string> TakeProgram(const CLI::App& run, std::vector<std::string>& words) {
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
  RunOptions run_options;
  InfoOptions info_options;
  PlanOptions plan_options;
  VerifyOptions verify_options;
  SimOptions sim_options;
  TopoOptions topo_options;
  TuneOptions tune_options;
  DoctorOptions doctor_options;
  StatusOptions status_options;
  TraceOptions trace_options;
  const CLI::App* run = AddRun(app, run_options);
  const CLI::App* info = AddInfo(app, info_options);
  const CLI::App* plan = AddPlan(app, plan_options);
  const CLI::App* verify = AddVerify(app, verify_options);
  const CLI::App* sim = AddSim(app, sim_options);
  const CLI::App* topo = AddTopo(app, topo_options);
  const CLI::App* tune = AddTune(app, tune_options);
  const CLI::App* doctor = AddDoctor(app, doctor_options);
  const CLI::App* status = AddStatus(app, status_options);
  const CLI::App* trace = AddTrace(app, trace_options);

  if (!words.empty() && run->check_name(words[0])) run_options.command = TakeProgram(*run, words);
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (run->parsed()) return Finish("run", RunCommand(run_options));
  if (info->parsed()) return Finish("info", InfoCommand(info_options));
  if (plan->parsed()) return Finish("plan", PlanCommand(plan_options));
  if (verify->parsed()) return Finish("verify", VerifyCommand(verify_options));
  if (sim->parsed()) return Finish("sim", SimCommand(sim_options));
  if (topo->parsed()) return Finish("topo", TopoCommand(topo_options));
  if (tune->parsed()) return Finish("tune", TuneCommand(tune_options));
  if (status->parsed()) return Finish("status", StatusCommand(status_options));
  if (trace->parsed()) return Finish("trace", TraceCommand(trace_options));
  if (doctor->parsed()) return Finish("doctor", DoctorCommand(doctor_options));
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
