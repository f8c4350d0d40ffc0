// Runs the plans without their data, as the executor would: each subgraph blocks on each entry
// until all its frames and credits are there at once. Every lane has one sender and one receiver,
// so no step can disable another, and if one interleaving finishes then all do.
#include <algorithm>
#include <optional>

#include "base/parse.h"
#include "compiler/verify/checks.h"
#include "compiler/verify/layout.h"

namespace hccl {
namespace {

constexpr int kOperations = 2;
constexpr int kNobody = -1;

// What the two ends of a lane must agree on.
struct Frame {
  uint64_t bytes;
  uint64_t iteration;
  uint32_t chunks;
  uint8_t operation;
  bool partial;
  WireFormat format;

  bool operator==(const Frame&) const = default;
};

std::string Describe(const Frame& frame) {
  const bool encoded = frame.format != WireFormat::kExact;
  return FormatText("%d B %s%sin %s, for iteration %d of operation %d", frame.bytes,
                    encoded ? FormatText("(%s) ", Name(frame.format)) : "",
                    frame.partial ? "of partial results " : "", Counted(frame.chunks, "chunk"),
                    frame.iteration, frame.operation + 1);
}

// One direction of a lane.
struct Queue {
  struct Sent {
    Frame frame;
    uint32_t entry;
  };
  std::vector<Sent> frames;  // Oldest first.
  int sender = kNobody;      // Runners.
  int receiver = kNobody;
};

// A subgraph, and how far it has come.
struct Runner {
  int rank;
  Subgraph subgraph;
  uint32_t index = subgraph.begin;
  uint64_t batch = 0;  // Its first iteration.
  uint64_t iteration = 0;
  bool finished = false;

  EntryId at() const { return {rank, index}; }
};

struct RankState {
  uint64_t iterations = 0;
  int operation = 0;
  int first_runner = 0;
  int runners = 0;
  int unfinished = 0;
  std::vector<uint64_t> raised;  // By signal: the iterations for which it is.
  std::vector<int> setters;
};

// Why a runner cannot go on, and who could change that.
struct Obstacle {
  const char* what;
  int runner;
};

int ChannelsIn(const Job& job) {
  int channels = 1;
  for (const Plan& plan : job.plans) {
    for (const Operand& operand : plan.operands) channels = std::max(channels, operand.channel + 1);
  }
  return channels;
}

class Simulation {
 public:
  explicit Simulation(const Job& job)
      : job_(job),
        channels_(ChannelsIn(job)),
        queues_(job.plans.size() * job.plans.size() * channels_) {
    for (const Plan& plan : job.plans) AddRank(plan);
  }

  StatusOr<Trace> Run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (Runner& runner : runners_) {
        while (!runner.finished && !ObstacleOf(runner)) {
          if (!Skips(runner)) HCCL_RETURN_IF_ERROR(Execute(runner));
          Advance(runner);
          moved = true;
        }
      }
    }
    for (int runner = 0; runner < std::ssize(runners_); ++runner) {
      if (!runners_[runner].finished) return Deadlock(runner);
    }
    for (const Queue& queue : queues_) {
      if (queue.frames.empty()) continue;
      return Counterexample("frame left over: nobody receives it\n  %s",
                            job_.Show({runners_[queue.sender].rank, queue.frames[0].entry}));
    }
    return std::move(trace_);
  }

 private:
  Queue& Between(size_t from, size_t to, int channel) {
    return queues_[(from * job_.plans.size() + to) * channels_ + channel];
  }
  Queue& Incoming(int rank, const Operand& lane) { return Between(lane.index, rank, lane.channel); }
  Queue& Outgoing(int rank, const Operand& lane) { return Between(rank, lane.index, lane.channel); }

  void AddRank(const Plan& plan) {
    RankState& state = ranks_.emplace_back();
    state.first_runner = static_cast<int>(runners_.size());
    state.raised.resize(plan.signals);
    state.setters.resize(plan.signals, kNobody);
    trace_.senders.emplace_back(plan.operands.size());
    for (const Subgraph& subgraph : plan.subgraphs) {
      if (subgraph.begin == subgraph.end) continue;
      const int runner = state.first_runner + state.runners++;
      runners_.push_back({.rank = plan.rank, .subgraph = subgraph});
      for (uint32_t i = subgraph.begin; i < subgraph.end; ++i) {
        const Wqe& entry = plan.entries[i];
        state.iterations =
            std::max(state.iterations, plan.slicing.IterationsFor(job_.CountOf({plan.rank, i})));
        if (entry.opcode == Opcode::kSet) state.setters[entry.signal] = runner;
        for (const Operand& source : plan.Sources(entry)) {
          if (IsLane(source)) Incoming(plan.rank, source).receiver = runner;
        }
        for (const Operand& destination : plan.Destinations(entry)) {
          if (IsLane(destination)) Outgoing(plan.rank, destination).sender = runner;
        }
      }
    }
    state.unfinished = state.runners;
  }

  // In alltoallv, an entry whose block has run out.
  bool Skips(const Runner& runner) const {
    const Plan& plan = job_.plans[runner.rank];
    return plan.call.kind == Kind::kAllToAllV && !IsSignal(job_.entry(runner.at())) &&
           runner.iteration >= plan.slicing.IterationsFor(job_.CountOf(runner.at()));
  }

  std::optional<Obstacle> ObstacleOf(const Runner& runner) {
    if (Skips(runner)) return std::nullopt;
    const Plan& plan = job_.plans[runner.rank];
    const Wqe& entry = plan.entries[runner.index];
    const RankState& state = ranks_[runner.rank];
    if (entry.opcode == Opcode::kWait && state.raised[entry.signal] <= runner.iteration) {
      return Obstacle{"a signal", state.setters[entry.signal]};
    }
    for (const Operand& source : plan.Sources(entry)) {
      if (!IsLane(source)) continue;
      const Queue& queue = Incoming(runner.rank, source);
      if (queue.frames.empty()) return Obstacle{"a frame", queue.sender};
    }
    for (const Operand& destination : plan.Destinations(entry)) {
      if (!IsLane(destination)) continue;
      const Queue& queue = Outgoing(runner.rank, destination);
      const size_t slots = plan.IsLocal(destination) ? plan.local_slots : job_.target.slots;
      if (queue.frames.size() >= slots) {
        return Obstacle{"a credit", queue.receiver};
      }
    }
    return std::nullopt;
  }

  Status Execute(const Runner& runner) {
    const Plan& plan = job_.plans[runner.rank];
    const Wqe& entry = plan.entries[runner.index];
    RankState& state = ranks_[runner.rank];
    const bool traced = state.operation == 0 && runner.iteration == 0;
    if (traced) trace_.order.push_back(runner.at());
    if (entry.opcode == Opcode::kSet) state.raised[entry.signal] = runner.iteration + 1;

    const uint64_t elements =
        plan.slicing.ExtentOf(entry, runner.iteration, job_.CountOf(runner.at())).length;
    const auto frame_on = [&](const Operand& lane) {
      return Frame{entry.blocks * BytesOf(plan.call, lane, elements),
                   runner.iteration,
                   ChunksIn(entry),
                   static_cast<uint8_t>(state.operation),
                   lane.partial,
                   lane.encoded ? plan.call.options.wire : WireFormat::kExact};
    };
    for (const Operand& source : plan.Sources(entry)) {
      if (!IsLane(source)) continue;
      std::vector<Queue::Sent>& frames = Incoming(runner.rank, source).frames;
      const Queue::Sent sent = frames.front();
      frames.erase(frames.begin());
      if (sent.frame != frame_on(source)) {
        return Counterexample(
            "wrong frame: the ends of a lane disagree\n  %s\n    sends %s\n  %s\n    expects %s",
            job_.Show({static_cast<int>(source.index), sent.entry}), Describe(sent.frame),
            job_.Show(runner.at()), Describe(frame_on(source)));
      }
      if (traced) trace_.senders[runner.rank][&source - plan.operands.data()] = sent.entry;
    }
    for (const Operand& destination : plan.Destinations(entry)) {
      if (!IsLane(destination)) continue;
      const Frame frame = frame_on(destination);
      // The executor sizes the slots of a local lane by its frames, which are never encoded.
      if (frame.bytes > job_.target.slot_bytes && !plan.IsLocal(destination)) {
        return Counterexample("frame too large: %d B in slots of %d B\n  %s", frame.bytes,
                              job_.target.slot_bytes, job_.Show(runner.at()));
      }
      Outgoing(runner.rank, destination).frames.push_back({frame, runner.index});
    }
    return OkStatus();
  }

  void Advance(Runner& runner) {
    RankState& state = ranks_[runner.rank];
    const uint64_t batch_end =
        std::min(runner.batch + job_.plans[runner.rank].slicing.window, state.iterations);
    if (++runner.iteration < batch_end) return;
    if (++runner.index == runner.subgraph.end) {
      runner.index = runner.subgraph.begin;
      runner.batch = batch_end;
    }
    runner.iteration = runner.batch;
    if (runner.batch < state.iterations) return;

    runner.finished = true;
    if (--state.unfinished > 0 || ++state.operation == kOperations) return;
    state.unfinished = state.runners;
    std::fill(state.raised.begin(), state.raised.end(), 0);
    for (Runner& next : std::span(runners_).subspan(state.first_runner, state.runners)) {
      next = {.rank = next.rank, .subgraph = next.subgraph};
    }
  }

  // The runner itself, or if it has finished its operation, one that holds up its rank's next.
  int StillRunning(int runner) const {
    if (runner == kNobody || !runners_[runner].finished) return runner;
    const RankState& state = ranks_[runners_[runner].rank];
    for (int other = state.first_runner; other < state.first_runner + state.runners; ++other) {
      if (!runners_[other].finished) return other;
    }
    return kNobody;
  }

  // Follows who waits for whom, to a cycle or a dead end.
  Status Deadlock(int runner) {
    std::vector<int> path;
    std::vector<const char*> needs;
    while (runner != kNobody && std::find(path.begin(), path.end(), runner) == path.end()) {
      const Obstacle obstacle = ObstacleOf(runners_[runner]).value_or(Obstacle{"", kNobody});
      path.push_back(runner);
      needs.push_back(obstacle.what);
      runner = StillRunning(obstacle.runner);
    }
    const bool cycle = runner != kNobody;
    std::string text = cycle ? "deadlock: these wait for each other in a cycle"
                             : "deadlock: an entry waits for ever";
    const size_t first =
        cycle ? std::find(path.begin(), path.end(), runner) - path.begin() : path.size() - 1;
    path.push_back(runner);
    for (size_t i = first; i < needs.size(); ++i) {
      const Runner& waiter = runners_[path[i]];
      AppendText(
          &text, "\n  %s\n    in iteration %d of operation %d, needs %s %s", job_.Show(waiter.at()),
          waiter.iteration, ranks_[waiter.rank].operation + 1, needs[i],
          cycle ? FormatText("from rank %d", runners_[path[i + 1]].rank) : "that never comes");
    }
    return Counterexample("%s", text);
  }

  const Job& job_;
  const int channels_;
  std::vector<Queue> queues_;
  std::vector<Runner> runners_;
  std::vector<RankState> ranks_;
  Trace trace_;
};

}  // namespace

StatusOr<Trace> CheckProgress(const Job& job) { return Simulation(job).Run(); }

}  // namespace hccl
