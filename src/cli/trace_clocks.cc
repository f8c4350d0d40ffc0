#include "cli/trace_clocks.h"

namespace hccl {
namespace {

// An offset is estimated over at least this many nanoseconds and collectives, where possible.
constexpr int64_t kOffsetWindow = 1'000'000'000;
constexpr size_t kOffsetSamples = 16;

struct SharedCollective {
  CollectiveSpan own;
  int64_t known_begin;  // The other rank's times, on the common axis.
  int64_t known_end;
};

using SharedCollectives = std::span<const SharedCollective>;

// Ranks finish at about the same time, however late one of them began.
std::pair<int64_t, int64_t> EstimateOffset(SharedCollectives window) {
  std::vector<int64_t> gaps;
  for (const SharedCollective& each : window) gaps.push_back(each.known_end - each.own.end);
  const auto median = gaps.begin() + std::ssize(gaps) / 2;
  std::nth_element(gaps.begin(), median, gaps.end());
  return {window[window.size() / 2].own.end, *median};
}

// Returns the least change of the offset at which no rank finishes before the other has begun.
int64_t CausalCorrection(SharedCollectives window, const AlignedClock& clock) {
  int64_t least = INT64_MIN;
  int64_t most = INT64_MAX;
  for (const SharedCollective& each : window) {
    least = std::max(least, each.known_begin - clock(each.own.end));
    most = std::min(most, each.known_end - clock(each.own.begin));
  }
  return least <= most ? std::clamp<int64_t>(0, least, most) : 0;
}

void AlignTo(const RankTrace& known, const AlignedClock& known_clock, const RankTrace& trace,
             AlignedClock& clock) {
  std::vector<SharedCollective> shared;
  for (const CollectiveSpan& own : trace.spans) {
    if (const CollectiveSpan* other = known.Find(own.key)) {
      shared.push_back({own, known_clock(other->begin), known_clock(other->end)});
    }
  }
  const auto by_end = [](const auto& a, const auto& b) { return a.own.end < b.own.end; };
  if (!std::is_sorted(shared.begin(), shared.end(), by_end)) {
    std::sort(shared.begin(), shared.end(), by_end);
  }
  const auto suffice = [&](size_t from, size_t to) {
    return to - from >= kOffsetSamples &&
           shared[to - 1].own.end - shared[from].own.end >= kOffsetWindow;
  };
  std::vector<SharedCollectives> windows;
  for (size_t from = 0, to = 1; to <= shared.size(); ++to) {
    if (to < shared.size() && !(suffice(from, to) && suffice(to, shared.size()))) continue;
    windows.push_back(SharedCollectives(shared).subspan(from, to - from));
    from = to;
  }
  if (windows.empty()) return;
  // The bounds are checked once drift is known, since they are tighter than a window's drift.
  AlignedClock estimate = {AlignedClock::Source::kCollectives, &trace};
  for (const SharedCollectives window : windows) estimate.offsets.push_back(EstimateOffset(window));
  clock = estimate;
  for (size_t i = 0; i < windows.size(); ++i) {
    clock.offsets[i].second += CausalCorrection(windows[i], estimate);
  }
}

// Aligns the clocks that one communicator joins to a known one, and returns whether there were any.
bool AlignWithin(const CommunicatorTrace& communicator, std::vector<AlignedClock>& clocks) {
  const auto is_known = [&](const RankTrace& trace) {
    return !clocks[trace.clock].offsets.empty();
  };
  const RankTrace* known = nullptr;
  for (const RankTrace& trace : communicator.ranks) {
    if (is_known(trace) && (known == nullptr || known->spans.empty())) known = &trace;
  }
  bool aligned = false;
  for (const RankTrace& trace : communicator.ranks) {
    if (known == nullptr || is_known(trace)) continue;
    AlignTo(*known, clocks[known->clock], trace, clocks[trace.clock]);
    aligned |= is_known(trace);
  }
  return aligned;
}

}  // namespace

int64_t AlignedClock::operator()(int64_t time) const {
  if (offsets.size() == 1) return time + offsets.front().second;
  // Outside the known offsets, the drift of the nearest interval is extrapolated.
  const auto after = std::partition_point(offsets.begin() + 1, offsets.end() - 1,
                                          [&](const auto& each) { return each.first < time; });
  const auto& [from, offset] = *(after - 1);
  const double drift = static_cast<double>(after->second - offset) /
                       static_cast<double>(std::max<int64_t>(after->first - from, 1));
  constexpr double kMostDrift = 0.01;  // Time must not run backwards, whatever a file says.
  return time + offset +
         static_cast<int64_t>(std::clamp(drift, -kMostDrift, kMostDrift) *
                              static_cast<double>(time - from));
}

std::vector<AlignedClock> AlignClocks(const TraceSet& set) {
  // The communicators with the most collectives give the best estimates.
  std::vector<const CommunicatorTrace*> busiest;
  busiest.reserve(set.communicators.size());
  for (const CommunicatorTrace& each : set.communicators) busiest.push_back(&each);
  std::stable_sort(busiest.begin(), busiest.end(), [](const auto* a, const auto* b) {
    return a->ranks.front().spans.size() > b->ranks.front().spans.size();
  });
  std::vector<AlignedClock> clocks(set.clocks);
  const RankTrace& reference = set.communicators.front().ranks.front();
  for (const CommunicatorTrace& communicator : set.communicators) {
    for (const RankTrace& trace : communicator.ranks) {
      if (!clocks[trace.clock].offsets.empty()) continue;
      const TraceHeader& header = trace.header;
      clocks[trace.clock] = {
          &trace == &reference ? AlignedClock::Source::kReference
                               : AlignedClock::Source::kWallClock,
          &trace,
          {{header.steady, header.wall - reference.header.wall - header.steady}}};
      while (std::any_of(busiest.begin(), busiest.end(),
                         [&](const auto* each) { return AlignWithin(*each, clocks); })) {
      }
    }
  }
  return clocks;
}

}  // namespace hccl
