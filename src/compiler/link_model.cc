#include "compiler/link_model.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "compiler/sim/simulate.h"

namespace hccl {
namespace {

// A correction that changes nothing.
constexpr Wide kExact = 1 << 16;

// A call's block, as it is cut into iterations.
struct CallSize {
  uint64_t count;
  uint64_t full;  // The elements that an iteration can take.
  uint64_t iterations;
};

CallSize SizeFor(const Cost& cost, const Collective& call, const Target& target, int ranks) {
  // Far beyond where the ranking last changes, and low enough that no time overflows.
  const uint64_t count = std::min(call.count, (uint64_t{1} << 48) / ranks);
  const Division& division = cost.division;
  const uint64_t slice = LargestSlice(call, division, target);
  const uint64_t full = std::max<uint64_t>(slice, 1) * division.parts;
  return {count, full, count <= full ? 1 : (count - 1) / full + 1};
}

// A core does one thing at a time, so its messages, bytes, copies, reductions and codec add up.
// Only the first iteration waits for other ranks, and the time of a byte covers the messages of
// later ones.
Wide OnCpus(const Cost& cost, const Collective& call, const CallSize& size) {
  constexpr int64_t kCopyBytePs = 40;
  // Beyond copying it. Narrow floats are converted both ways.
  const int64_t reduce_byte_ps = !IsNarrowFloat(call.type) ? 15 : SizeOf(call.type) == 2 ? 45 : 900;
  const Wide work_ps = Wide{size.count} * SizeOf(call.type) *
                       (cost.copied_chunks * kCopyBytePs + cost.reduced_chunks * reduce_byte_ps) /
                       cost.division.parts;
  const Chain& path = cost.critical_path;
  // The longest chain of a pipeline may stay in one stage, but the first slice goes through all.
  const Wide stages_ps = cost.division.pipelined ? path.rounds * cost.least_latency_ps : 0;
  const Wide wait_ps = std::max(path.latency_ps, stages_ps) +
                       std::max<Wide>(path.message_ps - cost.busiest_message_ps, 0) +
                       Picoseconds(std::max<Wide>(path.wire_time - cost.core_wire_time, 0),
                                   std::min(size.count, size.full));
  return wait_ps + cost.busiest_message_ps + Picoseconds(cost.core_wire_time, size.count) +
         work_ps + CodecPs(cost, size.count);
}

// Links work beside the ranks, so the slowest of them, of the ranks and of the lanes sets the pace.
Wide OnLinks(const Cost& cost, const Collective& call, const CallSize& size, const Target& target,
             bool is_grid) {
  const Chain& path = cost.critical_path;
  const uint64_t iterations = size.iterations;
  const uint64_t each = (size.count + iterations - 1) / iterations;
  const Wide wire_ps = Picoseconds(path.wire_time, each);
  // Where messages queue, a link carries one while its rank issues the next.
  const int64_t queued = std::max<int64_t>(path.messages - path.rounds, 0);
  const Wide queued_message_ps = queued > 0 ? path.message_ps * queued / path.messages : 0;
  const Wide queued_wire_ps = std::max<Wide>(wire_ps - Picoseconds(path.rounds_wire_time, each), 0);
  const Wide first_ps = path.message_ps + wire_ps - std::min(queued_message_ps, queued_wire_ps);

  const Wide link_ps = Picoseconds(cost.busiest_wire_time, size.count);
  const Wide rank_ps = cost.busiest_message_ps * iterations;
  // A lane gets its slots back after a round trip.
  const uint64_t stripes = StripesFor(call, cost.division, target);
  const Wide lane_ps = (Wide{iterations} * cost.lane_frames - 1) / (target.slots * stripes) * 2 *
                       cost.lane_latency_ps;

  if (!cost.waits_for_replies) {
    // The first iteration takes the critical path, and the others follow it.
    const Wide busy_ps = std::max(link_ps, rank_ps);
    const Wide least_first_ps = (cost.division.pipelined ? busy_ps : link_ps) / iterations;
    const Wide later_ps = std::max(busy_ps - busy_ps / iterations, lane_ps);
    return std::max(path.latency_ps + std::max(first_ps, least_first_ps) + later_ps,
                    rank_ps + cost.least_latency_ps);
  }
  // The iterations of a batch share the path's latency.
  const uint64_t batches =
      (iterations - 1) / (SlicingFor(call, cost.division, target).window * stripes) + 1;
  const Wide path_ps = batches * (path.latency_ps + first_ps) +
                       (iterations - batches) * std::max(wire_ps, path.message_ps);
  // The busiest link is idle while a batch's last frame is on its way.
  Wide idle_ps = Wide{batches} * cost.lane_latency_ps;
  // Frames that cross a grid from all sides arrive in bursts, which leaves it idle for longer. The
  // quarter is fitted to the simulator.
  if (is_grid && cost.peers > int64_t{2} * kMaxAxes) {
    idle_ps += (link_ps + batches * path.latency_ps - idle_ps) / 4;
  }
  return std::max({path_ps, link_ps + idle_ps, rank_ps + cost.least_latency_ps,
                   lane_ps + cost.lane_latency_ps});
}

// Calls with the same key have the same cost.
auto KeyOf(const Algorithm& algorithm, const Collective& call) {
  return std::tuple(&algorithm, SizeOf(call.type), ElementBytes(call, Content::kInput),
                    PartialBytes(call), call.options.wire, call.options.wire_tier);
}

}  // namespace

const Cost& LinkModel::CostOf(const Algorithm& algorithm, const Collective& call) const {
  const Key key = KeyOf(algorithm, call);
  const MutexLock lock(mutex_);
  auto found = costs_.find(key);
  if (found == costs_.end())
    found = costs_.emplace(key, DeriveCosts(algorithm, call, routes_)).first;
  return found->second.For(call.count);
}

Wide LinkModel::Estimate(const Cost& cost, const Collective& call, const Target& target) const {
  const CallSize size = SizeFor(cost, call, target, fabric_.ranks());
  return on_cpus_ ? OnCpus(cost, call, size)
                  : OnLinks(cost, call, size, target, fabric_.grid().has_value());
}

Wide LinkModel::CorrectionAt(const Algorithm& algorithm, const Collective& call,
                             const Target& target) const {
  const Cost& cost = CostOf(algorithm, call);
  constexpr Effort kBrief = {.usual = 10'000, .most = 400'000};
  // Compiling and running a step takes about as long as eight crossings of a link.
  if (std::cmp_greater(8 * cost.steps, kBrief.most)) return kExact;
  const std::pair key(KeyOf(algorithm, call), call.count);
  const MutexLock lock(mutex_);
  if (const auto found = corrections_.find(key); found != corrections_.end()) return found->second;
  const auto replayed = ReplayCall(algorithm, call, routes_, target, kBrief).value_or(std::nullopt);
  const Wide estimate = std::max<Wide>(Estimate(cost, call, target), 1);
  return corrections_[key] = replayed ? replayed->time_ps * kExact / estimate : kExact;
}

Wide LinkModel::Corrected(const Algorithm& algorithm, const Collective& call,
                          const Target& target) const {
  const Cost& cost = CostOf(algorithm, call);
  const auto size_of = [&](const Collective& each) {
    return SizeFor(cost, each, target, fabric_.ranks());
  };
  const Wide estimate = Estimate(cost, call, target);
  const CallSize here = size_of(call);
  Collective below = CommonPartOf(call, fabric_);
  // All calls whose bytes hardly count share the correction of an empty one.
  if (16 * Picoseconds(cost.busiest_wire_time, here.count) <= estimate) {
    return estimate * CorrectionAt(algorithm, below, target) / kExact;
  }
  below.count = std::bit_floor(here.count);
  Collective above = below;
  above.count *= 2;
  // The time changes abruptly with the number of iterations, so that says which is nearer if it
  // can.
  const auto measure = size_of(below).iterations < size_of(above).iterations ? &CallSize::iterations
                                                                             : &CallSize::count;
  const uint64_t way = here.*measure - size_of(below).*measure;
  Wide correction = CorrectionAt(algorithm, below, target);
  if (way > 0) {
    correction += (CorrectionAt(algorithm, above, target) - correction) * way /
                  (size_of(above).*measure - size_of(below).*measure);
  }
  return estimate * correction / kExact;
}

}  // namespace hccl
