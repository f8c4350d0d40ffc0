#include "compiler/link_model.h"

#include <algorithm>

namespace hccl {
namespace {

using ByClass = std::array<Wide, kMaxTiers + 1>;  // The last stands for the ranks' own work.

// One call's slices on their way through a traffic's phases. Times are picoseconds.
class Timing {
 public:
  Timing(const Traffic& traffic, const Collective& call, const Target& target)
      : traffic_(traffic),
        slots_(target.slots),
        stripes_(StripesFor(call, traffic.division, target)) {
    Division striped = traffic.division;
    striped.parts *= stripes_;
    Target roomy = target;
    roomy.slot_bytes = std::max(target.slot_bytes, striped.widest * striped.ElementBytes(call));
    const Slicing slicing = SlicingFor(call, striped, roomy);
    iterations_ = slicing.iterations;
    window_ = std::min<Wide>(slicing.window, iterations_);
    // The last iteration may be short, and so may the only one.
    bytes_ = Wide{call.count} * SizeOf(call.type);
    chunks_ = iterations_ * striped.parts;
  }

  Wide Total() const {
    Wide total = traffic_.strands.size() > 1 && iterations_ > 1 ? Aligned() : 0;
    ByClass busy{};
    for (const std::vector<Phase>& strand : traffic_.strands) {
      total = std::max(total, traffic_.flow == Flow::kForward ? Forward(strand) : InStep(strand));
      for (const Phase& phase : strand) {
        Add(busy, phase);
        total = std::max(total, WaitForCredits(phase) + phase.longest_ps);
      }
    }
    // The busiest links also wait for a batch of each stripe to pass the other tiers.
    Wide idle = traffic_.strands[0].back().latency_ps;
    if (traffic_.flow == Flow::kFirstPhaseAhead) {
      Wide most = 0;
      for (const Phase& phase : traffic_.strands[0]) {
        idle += Hold(phase) * window_ * stripes_;
        most = std::max(most, Hold(phase) * window_ * stripes_);
      }
      idle -= most;
    }
    return std::max(total, *std::max_element(busy.begin(), busy.end()) + idle);
  }

 private:
  Wide Time(Wide cost) const {
    return cost / chunks_ * bytes_ / kCostBytes + cost % chunks_ * bytes_ / chunks_ / kCostBytes;
  }

  // How long one iteration of one stripe keeps the busiest link of each class.
  ByClass Busy(const Phase& phase) const {
    ByClass busy{};
    for (int i = 0; i < kMaxTiers; ++i) busy[i] = phase.busiest[i] > 0 ? Time(phase.busiest[i]) : 0;
    busy.back() = phase.busy_ps;
    return busy;
  }
  // For the whole call.
  void Add(ByClass& busy, const Phase& phase) const {
    const ByClass its = Busy(phase);
    for (size_t i = 0; i < busy.size(); ++i) busy[i] += its[i] * stripes_ * iterations_;
  }
  Wide Hold(const Phase& phase) const {
    const ByClass busy = Busy(phase);
    return *std::max_element(busy.begin(), busy.end());
  }

  // From a step's start until the first of `turns` iterations has left. A rank sends all of them to
  // one peer before it turns to the next.
  Wide Lead(const Phase& phase, Wide turns) const {
    const Wide wire = Time(phase.step_cost);
    const Wide one = std::max(wire + phase.step_message_ps / phase.fan,
                              phase.step_message_ps + wire / phase.fan);
    if (phase.unfused) return one + (turns - 1) * std::max(wire, phase.step_message_ps);
    return one + (turns - 1) * (one - one / phase.fan);
  }

  // A lane gets its slots back after a round trip.
  Wide WaitForCredits(const Phase& phase) const {
    const Wide frames = iterations_ * phase.lane_frames;
    return (frames - 1) / slots_ * (2 * Wide{phase.longest_ps} + Lead(phase, 1) / phase.fan);
  }

  Wide Batch(std::span<const Phase> phases, Wide turns) const {
    Wide first = 0;  // When the batch's first iteration, and its last, are through a phase.
    Wide last = 0;
    ByClass free{};
    for (const Phase& phase : phases) {
      const ByClass busy = Busy(phase);
      const auto bottleneck = std::max_element(busy.begin(), busy.end()) - busy.begin();
      const Wide hold = busy[bottleneck] / phase.steps;
      const Wide lead = Lead(phase, turns);
      const Wide start = std::max(first, free[bottleneck]) +
                         (phase.steps - 1) * std::max(turns * hold, lead + phase.latency_ps);
      free[bottleneck] =
          std::max({start + turns * hold, last + hold / phase.fan,
                    start + lead + (phase.unfused ? 0 : (turns - 1) * hold / phase.fan)});
      first = start + lead + phase.latency_ps;
      last = free[bottleneck] + phase.latency_ps;
    }
    return last;
  }

  Wide InStep(std::span<const Phase> phases) const {
    const auto later = [&](Wide turns) {
      if (turns == 0) return Wide{0};
      if (traffic_.flow == Flow::kInStep) return Batch(phases, turns);
      return std::max(Batch(phases.subspan(1), turns), turns * Hold(phases[0]));
    };
    Wide queued = 0;  // Behind the other stripes.
    for (const Phase& phase : phases) {
      queued = std::max(queued, (stripes_ - 1) * window_ * Hold(phase) / phase.steps);
    }
    return queued + Batch(phases, window_) + (iterations_ / window_ - 1) * later(window_) +
           later(iterations_ % window_);
  }

  // Each era lasts as long as its slowest strand, or its busiest links.
  Wide Aligned() const {
    const size_t phases = traffic_.strands[0].size();
    Wide total = 0;
    for (size_t begin = 0, end = 1; end <= phases; ++end) {
      if (end < phases && !traffic_.strands[0][end - 1].ends_era) continue;
      Wide era = 0;
      ByClass busy{};
      for (const std::vector<Phase>& strand : traffic_.strands) {
        const auto part = std::span(strand).subspan(begin, end - begin);
        era = std::max(era, InStep(part));
        for (const Phase& phase : part) Add(busy, phase);
      }
      total += std::max(era, *std::max_element(busy.begin(), busy.end()));
      begin = end;
    }
    return total;
  }

  // What can be done of an iteration's `work` during a `wait` for the first phase.
  Wide HeadStart(Wide wait, Wide work) const {
    return traffic_.one_local_in > 0 ? std::min(wait, work / traffic_.one_local_in) : 0;
  }

  // Something is the bottleneck and busy throughout: a phase, its lanes, or a class of links. The
  // first slice has to reach it, and the last to go on from it.
  Wide Forward(const std::vector<Phase>& phases) const {
    std::vector<Wide> before = {0};
    for (const Phase& phase : phases) {
      before.push_back(before.back() +
                       phase.steps * (Lead(phase, window_) / traffic_.pieces + phase.latency_ps));
    }
    const Wide all = iterations_ * stripes_;
    Wide total = 0;
    ByClass busy{};
    std::array<size_t, kMaxTiers + 1> first_use{};
    for (size_t i = 0; i < phases.size(); ++i) {
      const Phase& phase = phases[i];
      const Wide own = std::min(Hold(phase) * window_, Lead(phase, window_)) / traffic_.pieces;
      const Wide first_done = phase.steps > 1 ? Hold(phase) : own;
      total = std::max(
          {total,
           before.back() - HeadStart(before[i], Hold(phase)) + all * Hold(phase) - first_done,
           before.back() + WaitForCredits(phase)});
      const ByClass its = Busy(phase);
      for (size_t link_class = 0; link_class < busy.size(); ++link_class) {
        if (its[link_class] == 0) continue;
        if (busy[link_class] == 0) first_use[link_class] = i;
        busy[link_class] += its[link_class];
        const Wide wait = before[first_use[link_class]];
        total = std::max(total, wait - HeadStart(wait, busy[link_class]) + all * busy[link_class] +
                                    phase.latency_ps + before.back() - before[i + 1]);
      }
    }
    return total;
  }

  const Traffic& traffic_;
  const Wide slots_;
  const int stripes_;
  Wide iterations_;
  Wide window_;
  Wide bytes_;   // In a block,
  Wide chunks_;  // which is cut into so many.
};

// Widens each phase by as much as its messages' types are wider than the call's.
Traffic InWireTypes(const Algorithm& algorithm, Traffic traffic, const Collective& call) {
  traffic.division.sends_partials = !algorithm.folds_in_rank_order;
  if (PartialBytes(call) == SizeOf(call.type)) return traffic;
  for (std::vector<Phase>& strand : traffic.strands) {
    for (Phase& phase : strand) {
      phase = phase.Widened(static_cast<int64_t>(phase.contents.Bytes(call)),
                            phase.contents.total() * static_cast<int64_t>(SizeOf(call.type)));
    }
  }
  return traffic;
}

}  // namespace

const Traffic& LinkModel::TrafficOf(const Algorithm& algorithm) const {
  const MutexLock lock(mutex_);
  const auto found = traffic_.find(algorithm.traffic);
  if (found != traffic_.end()) return found->second;
  Meter meter(routes_);
  return traffic_.emplace(algorithm.traffic, algorithm.traffic(meter)).first->second;
}

int64_t LinkModel::FanOf(const Algorithm& algorithm) const {
  int64_t fan = 0;
  for (const Phase& phase : TrafficOf(algorithm).strands[0]) fan = std::max(fan, phase.fan);
  return fan;
}

Wide LinkModel::Picoseconds(const Algorithm& algorithm, const Collective& call,
                            const Target& target) const {
  return Timing(InWireTypes(algorithm, TrafficOf(algorithm), call), call, target).Total();
}

Load LinkModel::LoadOf(const Algorithm& algorithm, const Collective& call) const {
  const Traffic traffic = InWireTypes(algorithm, TrafficOf(algorithm), call);
  const double chunk_bytes =
      static_cast<double>(call.count * SizeOf(call.type)) / traffic.division.parts;
  Load load = {std::vector<double>(routes_.classes())};
  for (int link_class = 0; link_class < routes_.classes(); ++link_class) {
    double busy_ps = 0;
    const Phase* heaviest = traffic.strands[0].data();
    for (const std::vector<Phase>& strand : traffic.strands) {
      for (const Phase& phase : strand) {
        load.bytes[link_class] += static_cast<double>(phase.chunks[link_class]) * chunk_bytes;
        busy_ps += static_cast<double>(phase.busiest[link_class]) * chunk_bytes / kCostBytes;
        if (phase.busiest[link_class] > heaviest->busiest[link_class]) heaviest = &phase;
      }
    }
    if (busy_ps <= load.busiest_ps) continue;
    load.busiest_ps = busy_ps;
    load.busiest_link = heaviest->busiest_link[link_class];
  }
  return load;
}

}  // namespace hccl
