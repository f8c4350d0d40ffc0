#include "plot.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "call.h"
#include "chart/size_chart.h"

namespace hccl::perf {
namespace {

bool IsPage(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".html") || absl::EndsWithIgnoreCase(path, ".htm");
}

// A name has the same colour in all charts.
class Palette {
 public:
  size_t ColourOf(const std::string& name) {
    return colours_.try_emplace(name, colours_.size()).first->second;
  }

 private:
  std::map<std::string, size_t> colours_;
};

void AddCurves(SizeChart& chart, const Record& record, const Record::ByAlgorithm& by_algorithm,
               const std::string& suffix, Palette& palette) {
  std::map<uint64_t, Curve::Point> peer;
  for (const auto& [algorithm, by_size] : by_algorithm) {
    const std::string name =
        absl::StrCat("hccl", algorithm == kLibraryChoice ? "" : " " + algorithm, suffix);
    Curve mean = {name, palette.ColourOf(name)};
    Curve tail = {name + ", 99th percentile", mean.colour, Curve::Style::kDashed};
    for (const auto& [bytes, reading] : by_size) {
      mean.points.push_back({bytes, reading.time_us, reading.busbw_gbps});
      if (reading.p99_us) tail.points.push_back({bytes, *reading.p99_us});
      if (!reading.mpi_time_us) continue;
      // The other library has been timed beside each algorithm, and gets the best of those times.
      const Curve::Point point = {bytes, *reading.mpi_time_us,
                                  reading.busbw_gbps * reading.time_us / *reading.mpi_time_us};
      Curve::Point& best = peer.try_emplace(bytes, point).first->second;
      if (point.time_us < best.time_us) best = point;
    }
    chart.curves.push_back(std::move(mean));
    if (!tail.points.empty()) chart.curves.push_back(std::move(tail));
  }
  if (peer.empty()) return;
  const std::string name = (record.mpi_version.empty() ? "MPI" : record.mpi_version) + suffix;
  Curve& curve = chart.curves.emplace_back(Curve{name, palette.ColourOf(name)});
  for (const auto& [bytes, point] : peer) curve.points.push_back(point);
}

std::string NoteOn(const Record& record) {
  constexpr size_t kLongestCommand = 130;
  const std::string& command = record.command;
  // The program's folder says nothing of the run.
  const size_t slash = command.rfind('/', command.find(' '));
  std::string shown = command.substr(slash == std::string::npos ? 0 : slash + 1);
  if (shown.size() > kLongestCommand) shown.replace(kLongestCommand, std::string::npos, "...");
  return absl::StrFormat("%shccl %s, %s on %s: %s", record.name.empty() ? "" : record.name + ": ",
                         record.hccl_version, Counted(record.ranks, "rank"),
                         Counted(record.hosts, "host"), shown);
}

}  // namespace

StatusOr<std::string> ParsePlotName(const std::string& path) {
  if (IsPage(path) || absl::EndsWithIgnoreCase(path, ".svg")) return path;
  return Error(hcclInvalidArgument, "\"%s\" must end in .svg or .html", path);
}

std::string Plot(const std::string& path, std::span<const Record> records) {
  Palette palette;
  std::map<CaseKey, SizeChart> by_case;
  std::vector<std::string> notes;
  for (const Record& record : records) {
    notes.push_back(NoteOn(record));
    for (const auto& [case_key, by_algorithm] : record.readings) {
      by_case[case_key].title = case_key.Describe();
      AddCurves(by_case[case_key], record, by_algorithm,
                records.size() > 1 ? " (" + record.name + ")" : "", palette);
    }
  }
  std::vector<SizeChart> charts;
  charts.reserve(by_case.size());
  for (auto& [case_key, chart] : by_case) charts.push_back(std::move(chart));
  std::string svg = ChartsAsSvg("Measured by hccl-perf", notes, charts);
  if (!IsPage(path)) return svg;
  return "<!DOCTYPE html>\n<meta charset='utf-8'>\n<title>hccl-perf</title>\n" + svg;
}

}  // namespace hccl::perf
