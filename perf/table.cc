#include "table.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <ctime>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/parse.h"

namespace hccl::perf {
namespace {

constexpr std::array kPlacementTitles = {"out-of-place", "in-place"};

constexpr int kCaseWidth = 52;

// A column that appears once for out-of-place calls and once for in-place calls.
struct Column {
  const char* name;
  const char* unit;
  int width;
  std::string (*cell)(const Measurement& m);
};

std::string Decimal(double value) { return absl::StrFormat("%.2f", value); }

template <double Latency::*kField>
Column LatencyColumn(const char* name) {
  return {name, "(us)", 9, [](const Measurement& m) { return FormatTime((*m.latency).*kField); }};
}

// Our own columns come after those of nccl-tests.
std::vector<Column> TimeColumns(const Options& options) {
  using M = const Measurement&;
  if (options.baseline) {
    return {{"hccl", "(us)", 9, [](M m) { return FormatTime(m.time_us); }},
            {kBaselineNames[static_cast<size_t>(*options.baseline)], "(us)", 9,
             [](M m) { return FormatTime(m.comparison->all.their_us); }},
            {"ratio", "", 6, [](M m) { return Decimal(m.comparison->all.ratio); }},
            {"#wrong", "", 6, [](M m) {
               return absl::StrFormat("%d/%d", m.wrong.value_or(0), m.comparison->their_wrong);
             }}};
  }
  std::vector<Column> columns = {
      {options.reports_cpu_time ? "cputime" : "time", "(us)", 9,
       [](M m) { return FormatTime(m.cpu_time_us.value_or(m.time_us)); }},
      {"algbw", "(GB/s)", 9, [](M m) { return Decimal(m.algbw_gbps); }},
      {"busbw", "(GB/s)", 6, [](M m) { return Decimal(m.busbw_gbps); }},
      {"#wrong", "", 6, [](M m) { return m.wrong ? std::to_string(*m.wrong) : "N/A"; }}};
  if (options.per_iteration) {
    columns.insert(
        columns.end(),
        {LatencyColumn<&Latency::min_us>("i_min"),
         LatencyColumn<&Latency::max_us>("i_max"),
         LatencyColumn<&Latency::p99_us>("i_p99"),
         {"i_cv%", "(%)", 7, [](M m) { return Decimal(m.latency->cv_percent); }},
         LatencyColumn<&Latency::median_us>("i_median"),
         {"slowest", "(rank)", 7, [](M m) { return std::to_string(m.latency->slowest_rank); }}});
  }
  if (options.reports_rate) {
    columns.push_back(
        {"messages", "(1/s)", 11, [](M m) { return absl::StrFormat("%.0f", *m.messages_per_s); }});
  }
  return columns;
}

std::vector<Column> ColumnsFor(const Options& options) {
  using M = const Measurement&;
  std::vector<Column> columns = TimeColumns(options);
  if (!options.wire.is_lossy()) return columns;
  columns.push_back(
      {"error", "(%)", 6, [](M m) { return m.loss ? Decimal(100 * m.loss->l2_error) : "N/A"; }});
  columns.push_back({"bytes", "(%)", 6, [](M m) {
                       return m.loss && m.loss->byte_share ? Decimal(100 * *m.loss->byte_share)
                                                           : "N/A";
                     }});
  return columns;
}

int PlacementWidth(const Options& options) {
  int width = 0;
  for (const Column& column : ColumnsFor(options)) width += 2 + column.width;
  return width;
}

void PrintLine(const Options& options, std::string line,
               absl::FunctionRef<std::string(const Column&, bool in_place)> cell,
               const std::string& timestamp) {
  for (const bool in_place : {false, true}) {
    for (const Column& column : ColumnsFor(options)) {
      absl::StrAppendFormat(&line, "  %*s", column.width, cell(column, in_place));
    }
  }
  if (options.timestamps) absl::StrAppendFormat(&line, "  %19s", timestamp);
  line.erase(line.find_last_not_of(' ') + 1);
  std::puts(line.c_str());
  std::fflush(stdout);
}

std::string CaseCells(const Row& row) {
  return absl::StrFormat("%12d  %12d  %8s  %6s  %6d", row.bytes, row.count, row.type.name,
                         row.op.name, row.root);
}

// The line has the columns of its row, and starts with #, so that parsers of the table skip it.
void PrintDistance(const Options& options, const Row& row, bool far) {
  std::string cells;
  std::vector<std::string> round_trips;
  for (const std::optional<Measurement>& m : row.placements) {
    if (&m != row.placements.data()) cells.resize(PlacementWidth(options), ' ');
    if (!m || !m->comparison || !m->comparison->by_distance[far]) continue;
    const PairMedians& medians = *m->comparison->by_distance[far];
    absl::StrAppendFormat(&cells, "  %9s  %9s  %6.2f  %6s", FormatTime(medians.our_us),
                          FormatTime(medians.their_us), medians.ratio,
                          absl::StrFormat("[%d]", medians.pairs));
    round_trips.push_back(absl::StrFormat("%.0f", medians.round_trip_ns));
  }
  if (round_trips.empty()) return;
  const std::string title = absl::StrFormat("%s, round trip %s ns", kDistanceNames[far],
                                            absl::StrJoin(round_trips, " and "));
  absl::PrintF("#%*s%s\n", kCaseWidth - 1, title, absl::StripTrailingAsciiWhitespace(cells));
}

// The sections have the same rows. Each line starts with #, so that parsers of the table skip it.
void PrintFastest(const std::vector<const Section*>& sections) {
  const auto is_choice = [](const Section* section) {
    return section->algorithm == kLibraryChoice;
  };
  const auto choice = std::find_if(sections.begin(), sections.end(), is_choice);
  std::printf("#\n# Fastest algorithm for %s, out of place\n", Name(sections[0]->collective));
  std::printf("#   size (B)         count      type   redop    root  %-18s  time (us)%s\n",
              "algorithm", choice == sections.end() ? "" : "  auto (us)  auto/fastest");
  for (size_t index = 0; index < sections[0]->rows.size(); ++index) {
    const auto time_of = [&](const Section* section) {
      return section->rows[index].placements[0]->time_us;
    };
    const Section* best = nullptr;
    for (const Section* section : sections) {
      if (!is_choice(section) && (best == nullptr || time_of(section) < time_of(best))) {
        best = section;
      }
    }
    if (best == nullptr) return;
    absl::PrintF("#%s  %-18s  %9s", CaseCells(best->rows[index]).substr(1), best->algorithm,
                 FormatTime(time_of(best)));
    if (choice != sections.end()) {
      absl::PrintF("  %9s  %12.2f", FormatTime(time_of(*choice)), time_of(*choice) / time_of(best));
    }
    std::puts("");
  }
}

}  // namespace

void PrintPreamble(const Options& options, const Results& results) {
  std::printf("# hccl-perf %s: %s, %s memory%s%s\n", results.hccl_version.c_str(),
              options.launch == Launch::kTrigger ? "triggered graphs"
              : options.launch == Launch::kGraph
                  ? (options.blocking ? "blocking graphs" : "graphs on a stream")
              : options.blocking ? "blocking calls"
                                 : "calls on a stream",
              std::array{options.device.cuda ? "plain" : "malloc", "registered",
                         "window"}[static_cast<size_t>(options.memory)],
              options.device.cuda ? " on GPUs" : "",
              std::array{"", ", by put", ", by get"}[static_cast<size_t>(options.via)]);
  std::printf("# minBytes %" PRIu64 " maxBytes %" PRIu64, options.sizes.front(),
              options.sizes.back());
  if (options.measure != Quantity::kTime) {
    std::printf("%s%s\n", options.baseline ? " beside " : "", results.baseline.c_str());
  } else if (options.baseline) {
    std::printf(
        "\n# Against %s, in alternating batches on the slowest rank.\n"
        "# ratio: the median of the other's time over hccl's. #wrong: hccl's/the other's.\n",
        results.baseline.c_str());
    if (results.memory_load_ns) {
      std::printf(
          "# Ranks 0 and 1 are far if a cache line's round trip takes over %.0f ns, which is %g "
          "loads of %.0f ns from memory.\n"
          "# Under each row are its near and far pairs of batches, with their number in "
          "brackets.\n",
          kMostLoadsInNearRoundTrip * *results.memory_load_ns, kMostLoadsInNearRoundTrip,
          *results.memory_load_ns);
    }
  } else {
    std::printf(" warmup iters: %d iters: %d agg iters: %d validation: %d\n", options.warmups,
                options.iterations.value_or(kDefaultIterations), options.aggregated,
                options.checks);
  }
  if (const Wire& wire = options.wire; wire.is_lossy()) {
    absl::PrintF(
        "# %s on the wire%s, with %s values. Shared memory stays exact.\n"
        "# error: relative L2. bytes: those sent, of the exact call's.\n",
        Name(wire.format), wire.tier.empty() ? "" : " from tier " + wire.tier,
        kDistributionNames[static_cast<size_t>(wire.values)]);
  }
  std::puts("#");
  int rank = 0;
  for (const Process& process : results.processes) {
    absl::PrintF("#  Rank %2d %sPid %6d on %s%s\n", rank++,
                 options.split ? absl::StrFormat("Group %2d ", process.group) : "", process.pid,
                 process.host, process.gpu.empty() ? "" : " device " + process.gpu);
  }
}

void PrintHeading(const Options& options, const Section& section) {
  std::printf("#\n# Collective test starting: %s\n#\n", section.Title().c_str());
  const int width = PlacementWidth(options);
  std::printf("#%*s%*s\n", kCaseWidth + width / 2 + 6, kPlacementTitles[0], width - 2,
              kPlacementTitles[1]);
  PrintLine(
      options, "#       size         count      type   redop    root",
      [](const Column& column, bool /*in_place*/) { return column.name; }, "timestamp");
  PrintLine(
      options, "#        (B)    (elements)                          ",
      [](const Column& column, bool /*in_place*/) { return column.unit; }, "");
}

void PrintRow(const Options& options, const Row& row) {
  const auto cell = [&](const Column& column, bool in_place) {
    const std::optional<Measurement>& m = row.placements[in_place];
    return m ? column.cell(*m) : "N/A";
  };
  PrintLine(options, CaseCells(row), cell, Timestamp());
  for (const bool far : {false, true}) PrintDistance(options, row, far);
}

void PrintClosing(const Options& options, const Section& section) {
  const Summary& summary = section.summary;
  std::printf("# Out of bounds values : %" PRIu64 " %s\n", summary.wrong(),
              summary.wrong() == 0 ? "OK" : "FAILED");
  std::printf("# Avg bus bandwidth    : %g%s\n", summary.average_busbw_gbps(),
              options.min_busbw_gbps == 0               ? ""
              : section.Reaches(options.min_busbw_gbps) ? " OK"
                                                        : " FAILED");
  for (const bool in_place : {false, true}) {
    const std::optional<Summary::Ratios> ratios = summary.ratios(in_place);
    if (!ratios) continue;
    std::printf(
        "# Ratio, %-14s: geometric mean %.2f, worst %.2f at %s (mean %.2f with rewriting and "
        "reading)\n",
        kPlacementTitles[in_place], ratios->geometric_mean, ratios->worst,
        FormatBytes(ratios->worst_bytes).c_str(), ratios->step_geometric_mean);
    for (const bool far : {false, true}) {
      const std::optional<Summary::Ratios> part = summary.ratios(in_place, far);
      if (!part) continue;
      absl::PrintF("#   %-19s: geometric mean %.2f, worst %.2f at %s (%d of %d rows)\n",
                   kDistanceNames[far], part->geometric_mean, part->worst,
                   FormatBytes(part->worst_bytes), part->rows, ratios->rows);
    }
  }
  std::printf("#\n# Collective test concluded: %s\n", section.Title().c_str());
  std::fflush(stdout);
}

void PrintRanking(const Results& results) {
  std::map<Kind, std::vector<const Section*>> by_collective;
  for (const Section& section : results.sections) {
    by_collective[section.collective].push_back(&section);
  }
  for (const auto& [collective, sections] : by_collective) {
    if (sections.size() > 1) PrintFastest(sections);
  }
  std::fflush(stdout);
}

void PrintMemory(const MemoryUse& memory) {
  absl::PrintF(
      "#\n# Most resident on a rank: %s after start-up, %s with the buffers, %s at the end\n",
      FormatBytes(memory.started), FormatBytes(memory.allocated), FormatBytes(memory.finished));
  std::fflush(stdout);
}

std::string FormatTime(double us) {
  return absl::StrFormat("%.*f", us < 10 ? 3 : us < 1e4 ? 2 : 0, us);
}

std::string Timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local = {};
  std::array<char, 32> text = {};
  std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", localtime_r(&now, &local));
  return text.data();
}

}  // namespace hccl::perf
