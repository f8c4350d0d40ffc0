#include <algorithm>

#include "base/hash_map.h"
#include "compiler/passes/passes.h"

namespace hccl {
namespace {

// How often each temporary is named, as a source or a destination.
std::vector<int> CountMentions(const Schedule& schedule) {
  std::vector<int> mentions(schedule.temporaries().size());
  if (mentions.empty()) return mentions;
  for (const Step& step : schedule.steps()) {
    for (const auto* side : {&step.sources, &step.destinations}) {
      for (const Chunks& chunks : *side) {
        if (chunks.space == Space::kScratch) ++mentions[chunks.id];
      }
    }
  }
  return mentions;
}

bool IsReceive(const Step& step) {
  return step.sources.size() == 1 && step.sources[0].space == Space::kLane;
}

// An entry takes at most one frame from a lane, and puts at most one on it.
bool UsesLaneOf(const absl::InlinedVector<Chunks, 2>& side, const Chunks& message) {
  return std::any_of(side.begin(), side.end(), [&](const Chunks& chunks) {
    return chunks.space == Space::kLane && chunks.id == message.id;
  });
}

// Takes the steps that have been fused into others out of a schedule.
class Dropper {
 public:
  explicit Dropper(Schedule& schedule) : steps_(schedule.steps()), first_(steps_.size()) {}

  void Drop(Step& step) {
    step.destinations.clear();
    first_ = std::min<size_t>(first_, &step - steps_.data());
  }
  void Finish() {
    const auto is_dropped = [](const Step& step) { return step.destinations.empty(); };
    steps_.erase(std::remove_if(steps_.begin() + first_, steps_.end(), is_dropped), steps_.end());
  }

 private:
  std::vector<Step>& steps_;
  size_t first_;
};

}  // namespace

// A receive moves down to the one step that reads it. It passes no send, which might then run
// ahead of its cause, and no receive from the same peer.
void FuseReceives(Draft& draft) {
  const std::vector<int> mentions = CountMentions(draft.schedule);
  if (mentions.empty()) return;
  Dropper dropper(draft.schedule);
  struct Pending {
    Step* receive = nullptr;
    size_t sends_before = 0;
  };
  std::vector<Pending> by_temporary(mentions.size());
  HashMap<int, int> temporary_by_peer;
  size_t sends = 0;
  for (Step& step : draft.schedule.steps()) {
    for (Chunks& source : step.sources) {
      if (source.space != Space::kScratch) continue;
      auto& [receive, sends_before] = by_temporary[source.id];
      if (receive == nullptr || sends_before != sends || receive->destinations[0] != source ||
          receive->subgraph != step.subgraph) {
        continue;
      }
      source = receive->sources[0];
      dropper.Drop(*std::exchange(receive, nullptr));
    }

    const Chunks& into = step.destinations[0];
    if (into.space == Space::kLane) {
      ++sends;
    } else if (IsReceive(step)) {
      const auto [earlier, first] = temporary_by_peer.try_emplace(step.sources[0].id, -1);
      if (earlier->second >= 0) by_temporary[earlier->second] = {};
      if (into.space == Space::kScratch && mentions[into.id] == 2) {
        by_temporary[into.id] = {&step, sends};
        earlier->second = into.id;
      }
    }
  }
  dropper.Finish();
}

void FuseSends(Draft& draft) {
  std::vector<int> mentions = CountMentions(draft.schedule);
  Dropper dropper(draft.schedule);
  Step* producer = nullptr;
  for (Step& step : draft.schedule.steps()) {
    if (step.destinations[0].space != Space::kLane) {
      producer = &step;
      continue;
    }
    const Chunks message = step.destinations[0];
    const Chunks data = step.sources[0];
    if (producer == nullptr || producer->subgraph != step.subgraph ||
        producer->destinations[0] != data || producer->destinations.size() == kMaxOperands ||
        UsesLaneOf(producer->destinations, message)) {
      producer = nullptr;
      continue;
    }
    producer->destinations.push_back(message);
    dropper.Drop(step);
    if (data.space == Space::kScratch && --mentions[data.id] == 1) {
      producer->destinations.erase(producer->destinations.begin());
    }
  }
  dropper.Finish();
}

}  // namespace hccl
