#include "scheduler/graph.h"

#include <algorithm>

#include "scheduler/stream_commands.h"

namespace hccl {

Graph::Graph(std::deque<Node> nodes) : nodes_(std::move(nodes)) {
  ready_.reserve(nodes_.size());
  running_.reserve(nodes_.size());
  for (uint32_t index = 0; index < nodes_.size(); ++index) {
    Node& node = nodes_[index];
    for (const uint32_t earlier : node.after) nodes_[earlier].before.push_back(index);
    if (auto* wait = dynamic_cast<ValueWait*>(node.launch.command())) {
      wait->CancelBy(waits_cancelled_);
    }
    if (std::ranges::count(runners_, node.runner) == 0) runners_.push_back(node.runner);
  }
}

void Graph::ForEachRegion(RegionVisitor visit) const {
  for (const Node& node : nodes_) hccl::ForEachRegion(node.launch, visit);
}

void Graph::CancelWaits() {
  waits_stay_cancelled_.store(true);
  waits_cancelled_.store(true);
}

StatusOr<Progress> Graph::Advance(const Command::Run& run, bool blocking) {
  if (run_ == nullptr) Begin(run);
  if (run_ != &run) return Progress::kBlocked;
  const bool collected = CollectFinished();
  const bool submitted = SubmitReady(blocking);
  if (ready_.empty() && running_.empty()) {
    HCCL_RETURN_IF_ERROR(End());
    return Progress::kDone;
  }
  return collected || submitted ? Progress::kMoved : Progress::kBlocked;
}

void Graph::Begin(const Command::Run& run) {
  run_ = &run;
  error_ = run.earlier;
  finished_ = 0;
  if (!error_.ok()) waits_cancelled_.store(true);
  for (uint32_t index = 0; index < nodes_.size(); ++index) {
    nodes_[index].unfinished = nodes_[index].after.size();
    nodes_[index].finished = false;
    if (nodes_[index].after.empty()) ready_.push_back(index);
  }
}

// Returns the first error of the run.
Status Graph::End() {
  run_ = nullptr;
  if (!error_.ok()) {
    // In this order, a concurrent CancelWaits is never undone.
    waits_cancelled_.store(false);
    if (waits_stay_cancelled_.load()) waits_cancelled_.store(true);
  }
  return std::exchange(error_, OkStatus());
}

// In capture order, groups finish one by one, so finished_ shows whether the earlier ones have.
bool Graph::IsHeldByCaptureOrder(const Node& node) const {
  return keeps_capture_order_.load() &&
         (finished_ < node.group_begin ||
          (node.previous_in_group && !nodes_[*node.previous_in_group].finished));
}

bool Graph::SubmitReady(bool blocking) {
  size_t kept = 0;
  for (const uint32_t index : ready_) {
    Node& node = nodes_[index];
    if (IsHeldByCaptureOrder(node)) {
      ready_[kept++] = index;
      continue;
    }
    // The node then finds that an earlier launch on its completion counter has failed.
    if (!error_.ok() && !node.completions->has_error())
      node.completions->Fail(node.submitted++, error_);
    Launch launch = node.launch;
    launch.completions = node.completions.get();
    launch.after = node.submitted;
    launch.for_engine = node.for_engine[blocking ? 1 : 0];
    if (node.runner->TrySubmitAndWake(launch)) {
      ++node.submitted;
      running_.push_back(index);
    } else {
      ready_[kept++] = index;
    }
  }
  const bool submitted = kept < ready_.size();
  ready_.resize(kept);
  return submitted;
}

bool Graph::CollectFinished() {
  const size_t erased = std::erase_if(running_, [&](uint32_t index) {
    Node& node = nodes_[index];
    if (node.completions->finished() < node.submitted) return false;
    error_.Update(node.completions->TakeError());
    node.finished = true;
    ++finished_;
    for (const uint32_t later : node.before) {
      if (--nodes_[later].unfinished == 0) ready_.push_back(later);
    }
    return true;
  });
  // A communicator can also break while all that runs is a wait for a word.
  if (erased == 0 && !running_.empty()) error_.Update(FindBrokenCommunicator());
  if (!error_.ok()) waits_cancelled_.store(true);
  return erased > 0;
}

void Graph::Watch(Sleeper& sleeper) {
  for (const uint32_t index : running_) sleeper.Watch(nodes_[index].completions->advanced());
  // Nothing tells when a full doorbell has room again.
  if (!ready_.empty()) sleeper.WakeWithin(std::chrono::microseconds(100));
}

Status Graph::FindBrokenCommunicator() const {
  Status error;
  for (const std::shared_ptr<Runner>& runner : runners_) error.Update(runner->error());
  return error;
}

}  // namespace hccl
