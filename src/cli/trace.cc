#include "cli/trace.h"

#include <cstdio>

#include "base/new_file.h"
#include "base/parse.h"
#include "base/printable.h"
#include "base/settings.h"
#include "cli/trace_perfetto.h"

namespace hccl {
namespace {

// A straggler costs at least this share of the time, and twice what the average other rank does.
constexpr double kStragglerShare = 0.05;
constexpr size_t kLateRanksShown = 5;

struct Lateness {
  const RankTrace* trace;
  uint64_t times_last = 0;
  double cost = 0;  // When it was last, the nanoseconds by which it trailed the others' median.
};

struct Arrivals {
  std::vector<Lateness> ranks;  // They are sorted by falling cost.
  uint64_t collectives = 0;
  double span = 0;
};

std::string TimeText(double nanoseconds) {
  return nanoseconds >= 1e9 ? absl::StrFormat("%.3f s", nanoseconds / 1e9)
                            : FormatLatency(nanoseconds * 1000);
}

Arrivals CompareArrivals(const CommunicatorTrace& communicator,
                         std::span<const AlignedClock> clocks, const TraceSelection& selection) {
  Arrivals arrivals;
  for (const RankTrace& trace : communicator.ranks) {
    if (!trace.spans.empty()) arrivals.ranks.push_back({&trace});
  }
  if (arrivals.ranks.size() < 2) return arrivals;
  int64_t first = INT64_MAX;
  int64_t last = INT64_MIN;
  std::vector<int64_t> begins;
  for (const CollectiveSpan& collective : arrivals.ranks.front().trace->spans) {
    begins.clear();
    int64_t end = INT64_MIN;
    for (const Lateness& rank : arrivals.ranks) {
      const CollectiveSpan* part = rank.trace->Find(collective.key);
      if (part == nullptr) break;
      begins.push_back(clocks[rank.trace->clock](part->begin));
      end = std::max(end, clocks[rank.trace->clock](part->end));
    }
    if (begins.size() < arrivals.ranks.size()) continue;
    Lateness& late =
        arrivals.ranks[std::max_element(begins.begin(), begins.end()) - begins.begin()];
    std::sort(begins.begin(), begins.end());
    if (end < selection.from || begins.front() > selection.to) continue;
    ++arrivals.collectives;
    ++late.times_last;
    late.cost += static_cast<double>(begins.back() - begins[(begins.size() - 2) / 2]);
    first = std::min(first, begins.front());
    last = std::max(last, end);
    arrivals.span = static_cast<double>(last - first);
  }
  std::stable_sort(arrivals.ranks.begin(), arrivals.ranks.end(),
                   [](const Lateness& a, const Lateness& b) { return a.cost > b.cost; });
  return arrivals;
}

std::string StragglerReport(const Arrivals& arrivals) {
  if (arrivals.collectives == 0) return "  No collective shows which rank is late.\n";
  const Lateness& worst = arrivals.ranks.front();
  double others = -worst.cost;
  for (const Lateness& rank : arrivals.ranks) others += rank.cost;
  others /= static_cast<double>(arrivals.ranks.size() - 1);
  std::string text;
  if (worst.cost > kStragglerShare * arrivals.span && worst.cost > 2 * others) {
    text = absl::StrFormat(
        "  The straggler is rank %d on %s. It came last to %d of %d collectives, by %s on "
        "average.\n  The others waited %s for it, which is %.0f%% of %s.\n",
        worst.trace->header.rank, Printable(worst.trace->header.host.data()), worst.times_last,
        arrivals.collectives, TimeText(worst.cost / static_cast<double>(worst.times_last)),
        TimeText(worst.cost), std::min(100.0, 100 * worst.cost / arrivals.span),
        TimeText(arrivals.span));
  } else {
    text = absl::StrFormat("  No rank stands out as late, in %d collectives over %s.\n",
                           arrivals.collectives, TimeText(arrivals.span));
  }
  text += "    rank  came last  waited for  host\n";
  for (size_t i = 0; i < std::min(arrivals.ranks.size(), kLateRanksShown); ++i) {
    const Lateness& rank = arrivals.ranks[i];
    if (rank.times_last == 0) continue;
    absl::StrAppendFormat(&text, "  %6d %10d %11s  %s\n", rank.trace->header.rank, rank.times_last,
                          TimeText(rank.cost), Printable(rank.trace->header.host.data()));
  }
  return text;
}

std::string ContentsReport(const CommunicatorTrace& communicator) {
  uint64_t operations = 0;
  uint64_t entries = 0;
  std::string notes;
  for (const RankTrace& trace : communicator.ranks) {
    operations += trace.operations;
    entries += trace.entries;
    if (trace.dropped > 0) {
      absl::StrAppendFormat(&notes, "  Rank %d dropped %d events.\n", trace.header.rank,
                            trace.dropped);
    }
    if (trace.cut_short) {
      absl::StrAppendFormat(&notes, "  The file of rank %d ends within an event.\n",
                            trace.header.rank);
    }
  }
  const int ranks = communicator.ranks.front().header.ranks;
  if (const int64_t missing = ranks - std::ssize(communicator.ranks); missing > 0) {
    int first = 0;
    for (const RankTrace& trace : communicator.ranks) first += trace.header.rank == first ? 1 : 0;
    absl::StrAppendFormat(&notes, "  There is no file of rank %d%s.\n", first,
                          missing > 1 ? absl::StrFormat(", nor of %d more", missing - 1) : "");
  }
  return absl::StrFormat("%s: %s, %d operations, %d entries\n%s", Printable(communicator.Title()),
                         Counted(ranks, "rank"), operations, entries, notes);
}

std::string ClocksReport(std::span<const AlignedClock> clocks) {
  const TraceHeader& reference = clocks.front().sample->header;
  std::string text;
  for (const AlignedClock& clock : clocks.subspan(1)) {
    const TraceHeader& header = clock.sample->header;
    const int64_t lead = header.wall - reference.wall - clock(header.steady);
    absl::StrAppendFormat(
        &text, "%s: %s\n", Printable(header.host.data()),
        clock.source == AlignedClock::Source::kWallClock
            ? "placed by its wall clock, for want of a collective with the other hosts"
            : absl::StrFormat("aligned by collectives; its wall clock is %s %s that of %s",
                              TimeText(std::abs(static_cast<double>(lead))),
                              lead < 0 ? "behind" : "ahead of", Printable(reference.host.data())));
  }
  return text;
}

Status ReadBound(const char* option, const std::optional<std::string>& text, int64_t& bound) {
  if (!text) return OkStatus();
  // ParseDuration takes only whole milliseconds above 0, which is too coarse for short times.
  if (const StatusOr<int64_t> ps = ParseLatency(*text); ps.ok()) {
    bound = *ps / 1000;
    return OkStatus();
  }
  const StatusOr<std::chrono::milliseconds> time = ParseDuration(*text);
  if (time.ok()) bound = std::chrono::nanoseconds(*time).count();
  return WithContext(time.status(), option);
}

}  // namespace

StatusOr<std::string> MergeTraces(const TraceOptions& options) {
  TraceSelection selection = {.entries = !options.no_entries};
  HCCL_RETURN_IF_ERROR(ReadBound("--from", options.from, selection.from));
  HCCL_RETURN_IF_ERROR(ReadBound("--to", options.to, selection.to));
  if (selection.from > selection.to) return Error(hcclInvalidArgument, "--from is after --to");
  if (options.output) HCCL_RETURN_IF_ERROR(CheckNewFile(*options.output, options.force));
  std::vector<std::string> paths = options.paths;
  if (paths.empty()) {
    const std::optional<std::string> folder = EnvironmentValue("HCCL_TRACE");
    if (!folder) return Error(hcclInvalidArgument, "name the folder that was the job's HCCL_TRACE");
    paths.push_back(*folder);
  }

  HCCL_ASSIGN_OR_RETURN(const TraceSet set, ReadTraces(paths));
  const std::vector<AlignedClock> clocks = AlignClocks(set);
  std::string report = ClocksReport(clocks);
  for (const std::string& path : set.empty_files) report += Printable(path) + " is empty.\n";
  for (const CommunicatorTrace& communicator : set.communicators) {
    report += ContentsReport(communicator);
    report += StragglerReport(CompareArrivals(communicator, clocks, selection));
  }
  if (!options.output) return report + "-o FILE.json writes the timeline for Perfetto.\n";
  HCCL_ASSIGN_OR_RETURN(const std::string json, PerfettoJson(set, clocks, selection));
  HCCL_RETURN_IF_ERROR(WriteNewFile(*options.output, json, options.force));
  return report + "Wrote " + *options.output + ", which ui.perfetto.dev opens.\n";
}

StatusOr<int> TraceCommand(const TraceOptions& options) {
  HCCL_ASSIGN_OR_RETURN(const std::string report, MergeTraces(options));
  std::fputs(report.c_str(), stdout);
  return 0;
}

}  // namespace hccl
