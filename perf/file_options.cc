#include "file_options.h"

#include <array>

#include "base/parse.h"
#include "command_line.h"
#include "plot.h"

namespace hccl::perf {
namespace {

constexpr std::array kFileCommands = {"compare", "plot"};

std::optional<FileOptions> ParseCompare(int argc, char** argv) {
  FileOptions options = {.compare = true};
  CommandLine line(
      "hccl-perf compare", "Finds the cases that have become slower between two result files.",
      "Exit status: 0, 1 if a case is slower or wrong, 2 if the files cannot be compared.");
  line.TakeWords("files", options.files, "The old result file, and the new one");
  const Flag plot(line, "-o,--plot", "FILE", "", kPlotHelp);
  const Flag force(line, "--force", "Replace that file if it exists");
  const Flag tolerance(line, "--tolerance", "PERCENT", "10%", "How much slower a case may be");
  const Flag noise(line, "--noise", "TIME", "0", "A difference that never counts, such as 2us");
  const Flag metric(line, "--metric", "WHAT", "time",
                    "time, or for runs with --latency: median or p99");
  if (!line.Parse(argc, argv)) return std::nullopt;

  options.force = force.given();
  if (plot.given()) options.plot = plot.Take(ParsePlotName(plot.text()));
  RefuseIf(options.files.size() != 2,
           "name two result files, as in: hccl-perf compare old.json new.json");
  options.tolerance_percent = tolerance.Number(1e6, "%");
  // A user who writes 0.05 may mean 5%, so that is refused.
  if (options.tolerance_percent > 0 && options.tolerance_percent < 1 &&
      tolerance.text().find('%') == std::string::npos) {
    tolerance.Refuse("write it with a percent sign, as in 5% or 0.5%");
  }
  options.noise_us = static_cast<double>(noise.Take(ParseLatency(noise.text()))) / 1e6;
  options.metric = static_cast<Metric>(
      metric.Take(ParseChoice(metric.text(), std::array{"time", "median", "p99"})));
  return options;
}

std::optional<FileOptions> ParsePlot(int argc, char** argv) {
  FileOptions options;
  CommandLine line("hccl-perf plot", "Draws result files in one picture.", "");
  line.TakeWords("files", options.files, "Result files, from --json");
  const Flag plot(line, "-o,--plot", "FILE", "", kPlotHelp);
  const Flag force(line, "--force", "Replace that file if it exists");
  if (!line.Parse(argc, argv)) return std::nullopt;

  options.force = force.given();
  RefuseIf(options.files.empty() || !plot.given(),
           "name result files and a picture, as in: hccl-perf plot a.json b.json -o both.svg");
  options.plot = plot.Take(ParsePlotName(plot.text()));
  return options;
}

}  // namespace

bool IsFileCommand(int argc, char** argv) {
  return argc > 1 && argv[1][0] != '-' && ParseChoice(argv[1], kFileCommands).ok();
}

std::optional<FileOptions> ParseFileOptions(int argc, char** argv) {
  const bool compare = *ParseChoice(argv[1], kFileCommands) == 0;
  return (compare ? ParseCompare : ParsePlot)(argc - 1, argv + 1);
}

}  // namespace hccl::perf
