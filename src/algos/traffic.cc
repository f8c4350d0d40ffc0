#include "algos/traffic.h"

#include <algorithm>

namespace hccl {
namespace {

Wide CostOf(Wide chunks, int64_t rate) { return chunks * kCostBytes * 1'000'000'000'000 / rate; }

}  // namespace

Wide Contents::Bytes(const Collective& call) const {
  return Wide{inputs} * ElementBytes(call, Content::kInput) +
         Wide{partials} * ElementBytes(call, Content::kPartial) +
         Wide{results} * ElementBytes(call, Content::kResult);
}

Phase::Hop& Phase::Hop::operator+=(const Hop& other) {
  latency_ps += other.latency_ps;
  cost += other.cost;
  message_ps += other.message_ps;
  return *this;
}

Phase::Hop Phase::Hop::operator*(int64_t times) const {
  return {latency_ps * times, cost * times, message_ps * times};
}

Phase Phase::Repeated(int64_t times) const {
  Phase phase = Widened(times);
  phase.step_cost = step_cost;
  phase.steps = times;
  phase.lane_frames *= times;
  phase.busy_ps *= times;
  return phase;
}

Phase Phase::Widened(int64_t numerator, int64_t denominator) const {
  Phase phase = *this;
  phase.step_cost = step_cost * numerator / denominator;
  for (Wide& cost : phase.busiest) cost = cost * numerator / denominator;
  for (Wide& count : phase.chunks) count = count * numerator / denominator;
  return phase;
}

Phase Phase::Of(const Contents& other) const {
  Phase phase = *this;
  phase.contents = other;
  return phase;
}

std::vector<Phase> ResultsBack(std::span<const Phase> phases) {
  std::vector<Phase> back(phases.rbegin(), phases.rend());
  for (Phase& phase : back) phase.contents = kAllResults;
  return back;
}

Phase Phase::AlongPath(int64_t hops, const Hop& path) const {
  Phase phase = *this;
  phase.steps = hops;
  phase.fan = 1;
  phase.latency_ps = path.latency_ps / hops;
  phase.step_cost = path.cost / hops;
  phase.step_message_ps = path.message_ps / hops;
  return phase;
}

Meter::Meter(const Routes& routes)
    : routes_(routes), load_(routes.links()), sent_(ranks()), received_(ranks()) {}

Meter::Hop Meter::Count(const Path& route, int64_t chunks, int64_t messages, bool both_ends) {
  int64_t slowest = std::numeric_limits<int64_t>::max();
  for (const int link : route.links) {
    if (both_ends || routes_.Counts(link)) load_[link] += chunks;
    slowest = std::min(slowest, routes_.RateOf(link));
  }
  const Hop hop = {route.latency_ps, CostOf(chunks, slowest), Wide{route.message_ps} * messages};
  total_ += hop;
  ++routes_added_;
  longest_ps_ = std::max(longest_ps_, route.latency_ps);
  return hop;
}

Meter::Hop Meter::Add(int from, int to, int64_t chunks, int64_t messages) {
  const Hop hop = Count(routes_.Between(from, to), chunks, messages, /*both_ends=*/true);
  for (Work* work : {&sent_[from], &received_[to]}) {
    *work = {work->messages + messages, work->ps + hop.message_ps};
  }
  return hop;
}

void Meter::AddAlike(int from, int to, int64_t chunks, int64_t messages) {
  const Hop hop = Count(routes_.Between(from, to), chunks, messages, /*both_ends=*/false);
  sent_[from] = {sent_[from].messages + messages, sent_[from].ps + hop.message_ps};
}

Phase Meter::Read() const {
  Phase phase = {.latency_ps = longest_ps_, .longest_ps = longest_ps_};
  for (int link = 0; link < routes_.links(); ++link) {
    if (load_[link] == 0) continue;
    const int link_class = routes_.ClassOf(link);
    const Wide cost = CostOf(load_[link], routes_.RateOf(link));
    if (routes_.Counts(link)) phase.chunks[link_class] += load_[link];
    if (cost <= phase.busiest[link_class]) continue;
    phase.busiest[link_class] = cost;
    phase.busiest_link[link_class] = link;
    phase.step_cost = std::max(phase.step_cost, cost);
  }
  for (const std::vector<Work>* side : {&sent_, &received_}) {
    for (const Work& work : *side) {
      phase.fan = std::max(phase.fan, work.messages);
      phase.busy_ps = std::max(phase.busy_ps, work.ps);
    }
  }
  phase.step_message_ps = phase.busy_ps;
  return phase;
}

Meter::Hop Meter::MeanHop() const {
  return {total_.latency_ps / routes_added_, total_.cost / routes_added_,
          total_.message_ps / routes_added_};
}

Phase Meter::Take() {
  const Phase phase = Read();
  std::fill(load_.begin(), load_.end(), 0);
  std::fill(sent_.begin(), sent_.end(), Work{});
  std::fill(received_.begin(), received_.end(), Work{});
  total_ = {};
  routes_added_ = 0;
  longest_ps_ = 0;
  return phase;
}

Phase Meter::AllPairs() {
  if (fabric().grid()) return AllPairsInGrid();
  for (int tier = 0; tier < routes_.classes(); ++tier) {
    for (int position = 0; position < ranks(); ++position) {
      const Interval inner = fabric().GroupAround(tier - 1, position);
      const Interval outer = fabric().GroupAround(tier, position);
      const int peers = outer.size - inner.size;
      const int peer = inner.begin > outer.begin ? outer.begin : inner.end();
      if (peers > 0) AddAlike(order()[position], order()[peer], peers, peers);
    }
  }
  return FarthestFirst(Take(), /*all_send=*/true);
}

Phase Meter::FarthestFirst(Phase phase, bool all_send) const {
  if (fabric().grid()) return phase;
  Wide sent = 0;
  Wide first_arrival = phase.longest_ps;
  Wide last_arrival = 0;
  for (int tier = routes_.classes() - 1; tier >= 0; --tier) {
    const int nearer = fabric().GroupAround(tier - 1, 0).size;
    const int peers = fabric().GroupAround(tier, 0).size - nearer;
    if (peers == 0) continue;
    const Path path = routes_.Between(order()[0], order()[nearer]);
    first_arrival = std::min(first_arrival, sent + path.latency_ps);
    sent += Wide{peers} * path.message_ps;
    last_arrival = std::max(last_arrival, sent + path.latency_ps);
  }
  if (all_send) last_arrival = std::max(last_arrival, first_arrival + sent);
  const Wide hidden = sent + phase.longest_ps - last_arrival;
  phase.busy_ps = phase.step_message_ps = std::max<Wide>(phase.busy_ps - hidden, 0);
  return phase;
}

// The busiest links of an axis are those that cut it in half.
Phase Meter::AllPairsInGrid() const {
  const Grid& grid = *fabric().grid();
  const LinkSpec& link = fabric().tiers()[0].link;
  const Wide n = ranks();
  Phase phase = {.fan = ranks() - 1, .busy_ps = (n - 1) * link.message_ps};
  for (int axis = 0; axis < grid.axes(); ++axis) {
    int low = grid.extents[axis];
    int high = 0;
    for (const int rank : order()) {
      low = std::min(low, grid.CoordinateOf(fabric().NodeOf(rank), axis));
      high = std::max(high, grid.CoordinateOf(fabric().NodeOf(rank), axis));
    }
    const Wide extent = high - low + 1;
    if (extent == 1) continue;
    const bool wraps = grid.wraps && extent == grid.extents[axis];
    const Wide across = extent * extent / 4;
    phase.busiest[axis] =
        CostOf(n * across, link.bandwidth * link.count) / (wraps ? 2 * extent : extent);
    const int middle = (low + high) / 2 * grid.StrideOf(axis);
    phase.busiest_link[axis] = routes_.LinkAlong(middle, axis);
    phase.chunks[axis] =
        wraps ? n * n * across / extent : n * n * (extent * extent - 1) / (3 * extent);
    // Frames arrive in bursts, which leaves those links idle for some of the time.
    phase.step_cost = std::max(phase.step_cost, phase.busiest[axis] * 5 / 4);
    phase.longest_ps += static_cast<int64_t>(wraps ? extent / 2 : extent - 1) * link.latency_ps;
  }
  phase.latency_ps = phase.longest_ps;
  phase.step_message_ps = phase.busy_ps;
  return phase;
}

Traffic AllPairsTraffic(Meter& meter) { return {.strands = {{meter.AllPairs()}}}; }

}  // namespace hccl
