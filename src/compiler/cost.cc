// The derivation reads ranks' schedules, adds their messages to the links that they cross, and
// finds the critical path by following each receive back to its send. Reading every rank of a ring
// would take quadratic time, so it reads only about as many steps as all ranks of a tree have.
// Where an algorithm has more, its ranks do much the same, and a typical one stands for those not
// read.
#include "compiler/cost.h"

#include <algorithm>
#include <array>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "compiler/chains.h"
#include "compiler/compile.h"

namespace hccl {
namespace {

using chains::Message;
using chains::Progress;
using chains::Raise;

struct RankMessages {
  int rank;
  std::vector<Message> messages;
  std::vector<Message*> by_lane;  // Sorted by LaneOf, and in order within a lane.
  std::vector<Progress> subgraphs;
  bool has_counterparts = false;  // They are needed only if a sender has not been read.
};

// The links of a tier, or of an axis.
struct LinkClass {
  Wide shared_time = 0;                 // The wire time if every rank puts a byte on one of them.
  std::array<Wide, 2> typical_bytes{};  // Received and sent, on all of them.
  int typical_link = -1;
};

std::tuple<bool, int, int> LaneOf(const Message* message) {
  return {message->sends, message->peer, message->channel};
}

// Whether a send comes right after `earlier`, and has the same data. MarkMulticasts finds these in
// the plan, which would take too long to compile for each algorithm.
bool Repeats(const Step& send, const Step& earlier) {
  return &send == &earlier + 1 && send.subgraph == earlier.subgraph &&
         send.sources[0] == earlier.sources[0];
}

// The position in the middle of its group at every level, which is neither a root nor at the edge
// of a group.
int TypicalPosition(const Hierarchy& tree) {
  int group = 0;
  for (int level = tree.levels() - 1; level >= 0; --level) {
    const Interval members = tree.Members(level)[group];
    group = members.begin + (members.size - 1) / 2;
  }
  return group;
}

class Derivation {
 public:
  Derivation(const Algorithm& algorithm, const Collective& call, const Routes& routes)
      : algorithm_(algorithm),
        call_(CommonPartOf(call, routes.fabric())),
        routes_(routes),
        fabric_(routes.fabric()),
        enough_for_a_tree_(12 * int64_t{fabric_.ranks()} + 512),
        unread_(fabric_.ranks()),
        ranks_(fabric_.ranks()),
        bytes_(routes.links()),
        repeated_bytes_(routes.links()),
        classes_(routes.classes()) {}

  Costs Run() {
    ReadSample();
    cost_.casts = CountCasts(algorithm_, call_, fabric_);
    const Cost multicast = WithLoads();
    if (multicast_bytes_ == 0) return {multicast, multicast};
    for (int link = 0; link < routes_.links(); ++link) bytes_[link] += repeated_bytes_[link];
    cost_.critical_path.wire_time = cost_.critical_path.unicast_wire_time;
    return {multicast, WithLoads(), multicast_bytes_ / GrainOf(call_)};
  }

 private:
  void ReadSample() {
    const std::vector<int>& order = fabric_.order();
    const int typical = order[TypicalPosition(fabric_.hierarchy())];
    Survey(typical);
    // The ranks at the ends of a group have a ring's messages on the links that the group shares.
    Read(order[0]);
    for (int tier = 1; tier < std::ssize(fabric_.tiers()); ++tier) {
      if (!fabric_.tiers()[tier].per_rank) Read(order[fabric_.GroupAround(tier - 1, 0).size - 1]);
    }
    // And the first rank of a cache or package has those that are read from afar.
    for (const HostLevel& level : fabric_.host_levels()) Read(order[level.groups[1].begin]);
    // The first ranks and the last have a tree's longest chains.
    std::vector<int> starts = {order.back(), order[1], typical};
    for (const int rank : starts) {
      if (MayRead(rank)) Read(rank);
    }
    starts.insert(starts.end(), order.begin(), order.end());
    for (const int rank : starts) {
      if (MayRead(rank)) FollowChains(Read(rank));
    }
  }

  // Completes the cost with what `bytes_` asks of the links.
  Cost WithLoads() const {
    Cost cost = cost_;
    FindBusiestLink(cost);
    FindBusiestCore(cost);
    // So far, each part has had a grain of elements, and not each block one.
    Chain& path = cost.critical_path;
    for (Wide* wire_time : {&cost.busiest_wire_time, &cost.core_wire_time, &path.wire_time,
                            &path.unicast_wire_time, &path.rounds_wire_time}) {
      *wire_time /= Wide{cost.division.parts} * GrainOf(call_);
    }
    return cost;
  }

  void FindBusiestLink(Cost& cost) const {
    const auto consider = [&](int link, Wide wire_time) {
      if (wire_time <= cost.busiest_wire_time) return;
      cost.busiest_wire_time = wire_time;
      cost.busiest_link = link;
    };
    for (int link = 0; link < routes_.links(); ++link) {
      if (bytes_[link] > 0) consider(link, WireTime(bytes_[link], routes_.RateOf(link)));
    }
    if (unread_ == 0) return;
    for (const LinkClass& each : classes_) {
      consider(each.typical_link, std::ranges::max(each.typical_bytes) * each.shared_time);
    }
  }

  // The bandwidth of memory is that of a core that writes one byte for each that it reads, so each
  // takes half of the time. Data that goes one way, to or from a root, takes all of it: its buffers
  // have to come back.
  void FindBusiestCore(Cost& cost) const {
    if (HasRoot(call_.kind) || !fabric_.tiers()[0].link.is_memory) {
      cost.core_wire_time = cost.busiest_wire_time;
      return;
    }
    for (int link = 0; link < routes_.links(); link += 2) {
      if (routes_.ClassOf(link) != 0) continue;
      Raise(cost.core_wire_time,
            WireTime(bytes_[link] + bytes_[link + 1], 2 * Wide{routes_.RateOf(link)}));
    }
  }

  // `is_needed` says that a chain cannot be followed without the rank.
  bool MayRead(int rank, bool is_needed = false) const {
    constexpr int64_t kMostSteps = 50'000;
    const int64_t budget =
        is_needed ? 2 * enough_for_a_tree_ : std::min(enough_for_a_tree_, kMostSteps);
    return ranks_[rank] != nullptr || steps_ + last_steps_ <= budget;
  }

  Schedule ScheduleOf(int rank) const {
    return ScheduleAt(algorithm_, call_, fabric_, fabric_.PositionOf(rank));
  }

  // Finds what all ranks would put on each class of links, if they did as this one does.
  void Survey(int rank) {
    std::vector<Wide> rates(classes_.size());
    for (int link = 0; link < routes_.links(); ++link)
      rates[routes_.ClassOf(link)] += routes_.RateOf(link);
    const int ranks = fabric_.grid() ? fabric_.grid()->nodes() : fabric_.ranks();
    for (size_t i = 0; i < rates.size(); ++i) {
      if (rates[i] > 0) classes_[i].shared_time = WireTime(ranks, rates[i]);
    }
    const Schedule schedule = ScheduleOf(rank);
    const auto count = [&](const Step& /*step*/, const Chunks& lane, bool sends,
                           const Path& route) {
      for (const int link : route.links) {
        LinkClass& its = classes_[routes_.ClassOf(link)];
        its.typical_bytes[sends] += BytesOf(lane, call_, fabric_, rank);
        its.typical_link = link;
      }
    };
    ForEachMessage(schedule, rank, routes_, count);
    Add(rank, schedule);
  }

  RankMessages& Read(int rank) {
    if (ranks_[rank] == nullptr) Add(rank, ScheduleOf(rank));
    return *ranks_[rank];
  }

  void Add(int rank, const Schedule& schedule) {
    last_steps_ = std::ssize(schedule.steps());
    steps_ += last_steps_;
    cost_.steps = steps_ + --unread_ * last_steps_;
    cost_.division = schedule.division();
    RankMessages& mine = *(ranks_[rank] = std::make_unique<RankMessages>(RankMessages{rank}));
    mine.messages.reserve(schedule.steps().size());
    chains::Causes causes;
    const Step* last_send = nullptr;
    bool is_written = false;  // The data of `last_send` is in shared memory.
    int64_t coded = 0;
    const auto add = [&](const Step& step, const Chunks& lane, bool sends, const Path& route) {
      Message message = {sends, lane.id, lane.channel, step.subgraph};
      if (sends) {
        is_written = is_written && Repeats(step, *last_send);
        message.repeats = route.is_memory && std::exchange(is_written, true);
        last_send = &step;
      }
      AddMessage(mine, message, BytesOf(lane, call_, fabric_, rank), route);
      if (IsEncodedBetween(call_, &fabric_, rank, lane.id)) coded += lane.size();
      if (cost_.division.pipelined) {
        causes.Add(mine.messages.back(), sends ? step.sources[0] : step.destinations[0]);
      }
    };
    ForEachMessage(schedule, rank, routes_, add);
    Raise(cost_.coded_chunks, coded);
    SortByLane(mine);
    CountLocalWork(schedule);
  }

  void CountLocalWork(const Schedule& schedule) {
    int64_t reduced = 0;
    int64_t copied = 0;
    for (const Step& step : schedule.steps()) {
      const Chunks& from = step.sources[0];
      const Chunks& into = step.destinations[0];
      if (from.space == Space::kLane || into.space == Space::kLane) continue;
      if (step.sources.size() > 1) {
        reduced += (std::ssize(step.sources) - 1) * into.size();
      } else {
        copied += into.size();
      }
    }
    Raise(cost_.reduced_chunks, reduced);
    Raise(cost_.copied_chunks, copied);
  }

  void LoadLinks(const Message& message, int64_t bytes, const Path& route) {
    if (!route.is_memory) {
      // If the peer has been read, its end of the message has been counted.
      if (ranks_[message.peer] != nullptr) return;
      for (const int link : route.links) bytes_[link] += bytes;
    } else if (!message.sends) {
      // Only the sender knows whether it multicasts, so in memory each end counts its own link.
      bytes_[route.links.back()] += bytes * route.read_cost;
    } else if (message.repeats) {
      repeated_bytes_[route.links.front()] += bytes;
      Raise(multicast_bytes_, bytes);
    } else {
      bytes_[route.links.front()] += bytes;
    }
  }

  void AddMessage(RankMessages& mine, Message message, int64_t bytes, const Path& route) {
    LoadLinks(message, bytes, route);
    message.read_cost = route.read_cost;
    message.hop = {route.latency_ps, route.message_ps};
    std::array<int, kMaxTiers> crossings{};
    std::array<int, kMaxTiers> first_link{};
    for (const int link : route.links) {
      if (crossings[routes_.ClassOf(link)]++ == 0) first_link[routes_.ClassOf(link)] = link;
    }
    for (size_t i = 0; i < classes_.size(); ++i) {
      if (crossings[i] == 0) continue;
      Wide wire_time = WireTime(1, routes_.RateOf(first_link[i]));
      // Without a root, all ranks are taken to use at once the links that a typical one uses.
      if (!HasRoot(call_.kind) && std::ranges::min(classes_[i].typical_bytes) > 0) {
        Raise(wire_time, crossings[i] * classes_[i].shared_time);
      }
      if (bytes * wire_time <= message.hop.wire_time) continue;
      message.hop.wire_time = bytes * wire_time;
      message.slowest_link = first_link[i];
    }
    const int index = static_cast<int>(mine.messages.size());
    if (std::ssize(mine.subgraphs) <= message.subgraph)
      mine.subgraphs.resize(message.subgraph + 1, {index, index, index});
    ++mine.subgraphs.back().end;
    mine.messages.push_back(message);
  }

  // It also counts the rank's peers, messages and frames, which are then in runs.
  void SortByLane(RankMessages& mine) {
    mine.by_lane.reserve(mine.messages.size());
    for (Message& message : mine.messages) mine.by_lane.push_back(&message);
    std::ranges::stable_sort(mine.by_lane, {}, LaneOf);
    std::array<Wide, 2> message_ps{};  // For receiving and for sending.
    std::array<int64_t, 2> peers{};
    int64_t frames = 0;
    const Message* previous = nullptr;
    for (const Message* message : mine.by_lane) {
      const bool same_peer = previous != nullptr && previous->sends == message->sends &&
                             previous->peer == message->peer;
      frames = same_peer && previous->channel == message->channel ? frames + 1 : 1;
      previous = message;
      Raise(cost_.peers, peers[message->sends] += same_peer ? 0 : 1);
      Raise(cost_.busiest_message_ps, message_ps[message->sends] += message->hop.message_ps);
      cost_.least_latency_ps = std::min<Wide>(cost_.least_latency_ps, message->hop.latency_ps);
      if (Wide{frames} * message->hop.latency_ps >
          Wide{cost_.lane_frames} * cost_.lane_latency_ps) {
        cost_.lane_frames = frames;
        cost_.lane_latency_ps = message->hop.latency_ps;
      }
    }
  }

  // A chain may pass through every rank, so this keeps its own stack of what it has to reach.
  void FollowChains(RankMessages& start) {
    struct Goal {
      RankMessages* rank;
      Progress* subgraph;
      int end;
    };
    std::vector<Goal> goals;
    // Returns whether `waiter` has to wait while the subgraph of `message` is taken past it. If
    // that waits too, the algorithm deadlocks, which is for the verifier to report.
    const auto waits_for = [&](Progress& waiter, RankMessages& owner, const Message& message) {
      Progress& theirs = owner.subgraphs[message.subgraph];
      const int index = static_cast<int>(&message - owner.messages.data());
      if (theirs.next > index || theirs.waits) return false;
      goals.push_back({&owner, &theirs, index + 1});
      return waiter.waits = true;
    };
    goals.reserve(start.subgraphs.size());
    for (Progress& subgraph : start.subgraphs) goals.push_back({&start, &subgraph, subgraph.end});
    std::ranges::reverse(goals);
    while (!goals.empty()) {
      const auto [rank, subgraph, end] = goals.back();
      subgraph->waits = false;
      if (subgraph->next >= end) {
        goals.pop_back();
        continue;
      }
      Message& message = rank->messages[subgraph->next];
      if (message.sends) {
        if (message.cause != nullptr && waits_for(*subgraph, *rank, *message.cause)) continue;
        PassSend(*subgraph, message);
        continue;
      }
      Message* send = SendFor(rank->rank, message, subgraph->next == subgraph->begin);
      if (send != nullptr) {
        if (waits_for(*subgraph, *ranks_[message.peer], *send)) continue;
        send->matched = true;
      } else if (!std::exchange(rank->has_counterparts, true)) {
        FindCounterparts(rank->messages);
      }
      const bool is_reply = subgraph->last_send != nullptr && !cost_.division.pipelined;
      PassReceive(*subgraph, message,
                  send != nullptr ? send->chain : Assumed(*subgraph, message, is_reply));
      Raise(cost_.critical_path, subgraph->received);
      cost_.waits_for_replies |= is_reply;
    }
  }

  // Returns null if the sender is beyond the budget. That is larger for a subgraph's first message,
  // about which the receiver's own schedule says nothing.
  Message* SendFor(int rank, const Message& receive, bool is_first) {
    if (!MayRead(receive.peer, is_first)) return nullptr;
    const std::vector<Message*>& theirs = Read(receive.peer).by_lane;
    const std::tuple lane(true, rank, receive.channel);
    const auto next = std::ranges::partition_point(theirs, [&](const Message* message) {
      return LaneOf(message) < lane || (LaneOf(message) == lane && message->matched);
    });
    return next != theirs.end() && LaneOf(*next) == lane ? *next : nullptr;
  }

  // The chain of a message whose sender has not been read. That is taken to be as far on as the
  // receiver was when it sent the counterpart: in this round, or else in an earlier stage.
  Chain Assumed(const Progress& subgraph, const Message& receive, bool is_reply) const {
    const Message* own = receive.counterpart;
    if (!is_reply) return own != nullptr && own->subgraph < receive.subgraph ? own->chain : Chain();
    if (own != nullptr && own->chain.messages > 0 && own->chain.rounds == subgraph.sent.rounds)
      return own->chain;
    // This rank is at the edge of a group. A chain takes its longer route only once in each group.
    const Wide longer_ps =
        std::max<Wide>(receive.hop.latency_ps - subgraph.last_send->hop.latency_ps, 0);
    Chain chain = subgraph.sent;
    chain.latency_ps -= longer_ps - longer_ps / fabric_.hierarchy().MostMembers(0);
    return chain;
  }

  const Algorithm& algorithm_;
  const Collective call_;
  const Routes& routes_;
  const Fabric& fabric_;
  const int64_t enough_for_a_tree_;  // In steps.
  int64_t steps_ = 0;                // Of all ranks that have been read.
  int64_t last_steps_ = 0;           // Of the last one, which the next is expected to have too.
  int unread_;
  std::vector<std::unique_ptr<RankMessages>> ranks_;  // Null until a rank has been read.
  std::vector<int64_t> bytes_;                        // By link.
  std::vector<int64_t> repeated_bytes_;               // By link: what multicasts save it.
  int64_t multicast_bytes_ = 0;
  std::vector<LinkClass> classes_;
  Cost cost_;
};

}  // namespace

Costs DeriveCosts(const Algorithm& algorithm, const Collective& call, const Routes& routes) {
  return Derivation(algorithm, call, routes).Run();
}

Schedule ScheduleAt(const Algorithm& algorithm, const Collective& call, const Fabric& fabric,
                    int position) {
  const Group group = {fabric.order(), position, &fabric};
  Schedule schedule;
  for (const Collective& each : CallsOfRank(call, group.rank(), group.size())) {
    schedule.BeginSubgraph(0);
    algorithm.build(schedule, each, group);
  }
  schedule.division().sends_partials = !algorithm.folds_in_rank_order;
  return schedule;
}

}  // namespace hccl
