#include "compiler/sim/replay.h"

#include <algorithm>
#include <queue>
#include <utility>

namespace hccl {

Replay::Replay(std::span<const Plan> plans, const Routes& routes, int slots)
    : plans_(plans),
      routes_(routes),
      slots_(slots),
      bytes_(routes.links()),
      delivered_(routes.classes()) {
  for (const Plan& plan : plans) {
    uses_.emplace_back(plan.operands.size());
    for (const Subgraph& subgraph : plan.subgraphs) {
      runners_.push_back({static_cast<int>(uses_.size()) - 1, subgraph});
      bool is_written = false;
      for (uint32_t i = subgraph.begin; i < subgraph.end; ++i) {
        is_written = is_written && plan.entries[i].repeats;
        AddEntry(plan, plan.entries[i], is_written);
      }
    }
  }
}

void Replay::AddEntry(const Plan& plan, const Wqe& entry, bool& is_written) {
  const int runner = static_cast<int>(runners_.size()) - 1;
  const uint64_t last = plan.slicing.iterations - 1;
  for (uint32_t i = 0; i < entry.sources + entry.destinations; ++i) {
    const Operand& operand = plan.operands[entry.first_operand + i];
    if (!IsLane(operand)) continue;
    const int peer = static_cast<int>(operand.index);
    const bool sends = i >= entry.sources;
    const int number = sends ? LaneFor(plan.rank, peer, operand.channel)
                             : LaneFor(peer, plan.rank, operand.channel);
    Lane& lane = lanes_[number];
    const bool repeats = sends && lane.is_memory && std::exchange(is_written, true);
    uses_.back()[entry.first_operand + i] = {number, repeats};
    (sends ? lane.sender : lane.receiver) = runner;
    if (!sends) continue;
    const auto full = static_cast<int64_t>(plan.FrameBytes(entry, operand, 0));
    const auto rest = static_cast<int64_t>(plan.FrameBytes(entry, operand, last));
    for (uint32_t stage = 0; stage < lane.links; ++stage) {
      const int link = links_[lane.first_link + stage];
      bytes_[link] +=
          Wide{last} * lane.BytesAt(stage, full, repeats) + lane.BytesAt(stage, rest, repeats);
      if (routes_.Counts(link)) delivered_[routes_.ClassOf(link)] += Wide{last} * full + rest;
    }
  }
}

int Replay::LaneFor(int from, int to, int channel) {
  const uint64_t key =
      (static_cast<uint64_t>(from) * plans_.size() + to) * kLocalChannels + channel;
  const auto [entry, is_new] = lane_numbers_.try_emplace(key, lanes_.size());
  if (is_new) {
    const Path route = routes_.Between(from, to);
    lanes_.push_back({.from = from,
                      .to = to,
                      .first_link = static_cast<uint32_t>(links_.size()),
                      .links = static_cast<uint32_t>(route.links.size()),
                      .latency_ps = route.latency_ps,
                      .message_ps = route.message_ps,
                      .is_memory = route.is_memory,
                      .read_cost = route.read_cost});
    links_.insert(links_.end(), route.links.begin(), route.links.end());
  }
  return entry->second;
}

Load Replay::load() const {
  Load load;
  for (const Wide bytes : delivered_) load.bytes.push_back(static_cast<double>(bytes));
  for (int link = 0; link < routes_.links(); ++link) {
    if (bytes_[link] == 0) continue;
    const Wide busy_ps = bytes_[link] * kSecondPs / routes_.RateOf(link);
    if (busy_ps <= load.busiest_ps) continue;
    load.busiest_ps = busy_ps;
    load.busiest_link = link;
  }
  return load;
}

class Replay::Running {
 public:
  Running(const Replay& replay, uint64_t skipped)
      : replay_(replay),
        lanes_(replay.lanes_.size(), {0, replay.slots_}),
        ranks_(replay.routes_.fabric().ranks()) {
    for (int link = 0; link < replay.routes_.links(); ++link) {
      links_.push_back({0, WireTime(1, std::max<int64_t>(replay.routes_.RateOf(link), 1)),
                        replay.routes_.LatencyOf(link)});
    }
    for (const Plan& plan : replay.plans_) signals_.emplace_back(plan.signals);
    for (const Runner& runner : replay.runners_) {
      cursors_.push_back({runner.subgraph.begin, skipped, skipped});
    }
  }

  StatusOr<Wide> Run() {
    for (int runner = 0; runner < std::ssize(cursors_); ++runner) Wake(runner);
    while (!events_.empty()) {
      const Event event = events_.top();
      events_.pop();
      now_ = event.time;
      Handle(event);
    }
    if (finished_ < cursors_.size()) return Error(hcclInternalError, "the plans deadlock");
    return end_;
  }

 private:
  // Stages of an event other than these are places along the lane's route.
  static constexpr uint32_t kDelivery = ~0U;
  static constexpr uint32_t kCredit = ~1U;

  struct Event {
    Wide time;
    uint64_t number;  // Keeps simultaneous ones in order.
    int lane;
    uint32_t stage;
    int64_t bytes;
    bool repeats;
    Wide tail;  // When the frame's last byte gets here.

    bool operator<(const Event& other) const {
      return time > other.time || (time == other.time && number > other.number);
    }
  };
  struct Cursor {
    uint32_t entry;
    uint64_t batch;
    uint64_t iteration;
    int awaited_lane = -1;
  };
  struct LaneState {
    int arrived;
    int credits;
  };
  struct LinkState {
    Wide free;
    Wide byte_time;  // See WireTime.
    Wide latency_ps;
  };
  struct Signal {
    uint64_t raised = 0;
    absl::InlinedVector<int, 2> waiters;
  };
  struct RankState {
    Wide sends_from = 0;
    Wide receives_from = 0;
  };

  void Post(Wide time, int lane, uint32_t stage, int64_t bytes = 0, bool repeats = false,
            Wide tail = 0) {
    events_.push({time, posted_++, lane, stage, bytes, repeats, tail});
  }

  void Handle(const Event& event) {
    const Lane& lane = replay_.lanes_[event.lane];
    if (event.stage == kCredit) {
      ++lanes_[event.lane].credits;
      if (cursors_[lane.sender].awaited_lane == event.lane) Wake(lane.sender);
      return;
    }
    if (event.stage < lane.links) return Cross(event);
    if (event.stage != kDelivery) {
      Wide& free = ranks_[lane.to].receives_from;
      const Wide start = std::max(now_, free);
      free = start + lane.message_ps;
      if (start > now_) return Post(start, event.lane, kDelivery);
    }
    ++lanes_[event.lane].arrived;
    if (lane.receiver >= 0 && cursors_[lane.receiver].awaited_lane == event.lane)
      Wake(lane.receiver);
  }

  void Cross(const Event& frame) {
    const Lane& lane = replay_.lanes_[frame.lane];
    LinkState& link = links_[replay_.links_[lane.first_link + frame.stage]];
    const Wide start = std::max(now_, link.free);
    link.free =
        start + Picoseconds(link.byte_time, lane.BytesAt(frame.stage, frame.bytes, frame.repeats));
    const Wide tail = std::max(frame.tail, link.free) + link.latency_ps;
    Post(frame.stage + 1 == lane.links ? tail : start + link.latency_ps, frame.lane,
         frame.stage + 1, frame.bytes, frame.repeats, tail);
  }

  void Wake(int first) {
    for (woken_ = {first}; !woken_.empty();) {
      const int runner = woken_.back();
      woken_.pop_back();
      Advance(runner);
    }
  }

  void Advance(int runner) {
    const auto& [number, subgraph] = replay_.runners_[runner];
    const Plan& plan = replay_.plans_[number];
    Cursor& cursor = cursors_[runner];
    cursor.awaited_lane = -1;
    while (cursor.batch < plan.slicing.iterations) {
      if (!Issue(plan, runner)) return;
      const uint64_t batch_end =
          std::min(cursor.batch + plan.slicing.window, plan.slicing.iterations);
      if (++cursor.iteration < batch_end) continue;
      if (++cursor.entry == subgraph.end) {
        cursor.entry = subgraph.begin;
        cursor.batch = batch_end;
      }
      cursor.iteration = cursor.batch;
    }
    ++finished_;
    end_ = now_;
  }

  bool Issue(const Plan& plan, int runner) {
    Cursor& cursor = cursors_[runner];
    const Wqe& entry = plan.entries[cursor.entry];
    const int number = replay_.runners_[runner].plan;
    RankState& rank = ranks_[plan.rank];
    if (entry.opcode >= Opcode::kSet) {
      Signal& signal = signals_[number][entry.signal];
      if (entry.opcode == Opcode::kSet) {
        signal.raised = cursor.iteration + 1;
        woken_.insert(woken_.end(), signal.waiters.begin(), signal.waiters.end());
        signal.waiters.clear();
      }
      if (signal.raised <= cursor.iteration) signal.waiters.push_back(runner);
      return signal.raised > cursor.iteration;
    }
    const std::span<const LaneUse> uses(&replay_.uses_[number][entry.first_operand],
                                        entry.sources + entry.destinations);
    for (size_t i = 0; i < uses.size(); ++i) {
      const int used = uses[i].lane;
      if (used < 0) continue;
      if ((i < entry.sources ? lanes_[used].arrived : lanes_[used].credits) == 0) {
        cursor.awaited_lane = used;
        return false;
      }
    }
    for (size_t i = 0; i < uses.size(); ++i) {
      const int used = uses[i].lane;
      if (used < 0) continue;
      const Lane& lane = replay_.lanes_[used];
      if (i < entry.sources) {
        --lanes_[used].arrived;
        Post(now_ + lane.latency_ps, used, kCredit);
      } else {
        --lanes_[used].credits;
        rank.sends_from = std::max(now_, rank.sends_from) + lane.message_ps;
        const Operand& operand = plan.operands[entry.first_operand + i];
        Post(rank.sends_from, used, 0,
             static_cast<int64_t>(plan.FrameBytes(entry, operand, cursor.iteration)),
             uses[i].repeats);
      }
    }
    return true;
  }

  const Replay& replay_;
  std::vector<LaneState> lanes_;
  std::vector<LinkState> links_;
  std::vector<RankState> ranks_;
  std::vector<std::vector<Signal>> signals_;  // By plan.
  std::vector<Cursor> cursors_;
  std::priority_queue<Event> events_;
  std::vector<int> woken_;
  uint64_t posted_ = 0;
  size_t finished_ = 0;
  Wide now_ = 0;
  Wide end_ = 0;
};

StatusOr<Wide> Replay::Run(uint64_t skipped) const { return Running(*this, skipped).Run(); }

}  // namespace hccl
