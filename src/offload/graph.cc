#include "offload/graph.h"

#include <algorithm>

namespace hccl {

Graph::Graph(std::deque<Node> nodes) : nodes_(std::move(nodes)) {
  ready_.reserve(nodes_.size());
  running_.reserve(nodes_.size());
  for (uint32_t index = 0; index < nodes_.size(); ++index) {
    Node& node = nodes_[index];
    for (const uint32_t earlier : node.after) nodes_[earlier].before.push_back(index);
    if (auto* wait = std::get_if<ValueWait>(&node.launch.operation)) {
      wait->cancelled = &waits_cancelled_;
    }
    if (std::count(workers_.begin(), workers_.end(), node.worker) == 0) {
      workers_.push_back(node.worker);
    }
  }
}

Launch Graph::MakeLaunch(const Operation& operation) {
  return {.plan = {shared_from_this(), nullptr}, .operation = operation};
}

bool Graph::HasPendingRun() {
  if (ended_.load() < launched_.load()) return true;
  const MutexLock lock(trigger_mutex_);
  return trigger_ && __atomic_load_n(trigger_->trigger, __ATOMIC_ACQUIRE) - trigger_->start !=
                         triggered_and_ended_.load();
}

Trigger Graph::Arm(const uint64_t* trigger, uint64_t* done) {
  __atomic_store_n(done, 0, __ATOMIC_RELAXED);
  const MutexLock lock(trigger_mutex_);
  return trigger_.emplace(Trigger{this, trigger, done, __atomic_load_n(trigger, __ATOMIC_ACQUIRE)});
}

void Graph::ForgetTrigger() {
  const MutexLock lock(trigger_mutex_);
  trigger_.reset();
}

void Graph::Disarm(uint64_t last_trigger) {
  ForgetTrigger();
  last_trigger_ = last_trigger;
  disarming_.store(true);
  waits_cancelled_.store(true);
}

bool Graph::TryBegin(const Status& earlier, bool blocking) {
  if (std::exchange(in_run_, true)) return false;
  blocking_ = blocking;
  error_ = earlier;
  finished_ = 0;
  if (!error_.ok()) waits_cancelled_.store(true);
  for (uint32_t index = 0; index < nodes_.size(); ++index) {
    nodes_[index].unfinished = nodes_[index].after.size();
    nodes_[index].finished = false;
    if (nodes_[index].after.empty()) ready_.push_back(index);
  }
  return true;
}

Progress Graph::Advance() {
  const bool collected = CollectFinished();
  const bool submitted = SubmitReady();
  if (ready_.empty() && running_.empty()) return Progress::kDone;
  return collected || submitted ? Progress::kMoved : Progress::kBlocked;
}

Status Graph::End(bool launched) {
  in_run_ = false;
  if (!error_.ok()) {
    waits_cancelled_.store(false);
    if (disarming()) waits_cancelled_.store(true);
  }
  (launched ? ended_ : triggered_and_ended_).fetch_add(1);
  return std::exchange(error_, OkStatus());
}

// Groups then finish in turn, so a count shows that the earlier ones have.
bool Graph::IsHeldByCaptureOrder(const Node& node) const {
  return keeps_capture_order_.load() &&
         (finished_ < node.group_begin ||
          (node.previous_in_group && !nodes_[*node.previous_in_group].finished));
}

bool Graph::SubmitReady() {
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
    Launch launch = node.launch.ForReplay();  // The run keeps the graph alive.
    launch.completions = node.completions.get();
    launch.after = node.submitted;
    launch.for_engine = node.for_engine[blocking_ ? 1 : 0];
    if (!node.worker->TrySubmit(launch)) {
      node.worker->HandOver();
      node.worker->FailIfBroken();
      ready_[kept++] = index;
      continue;
    }
    ++node.submitted;
    running_.push_back(index);
    node.worker->Wake(node.for_engine[blocking_ ? 1 : 0]);
    node.worker->FailIfBroken();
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
  for (const std::shared_ptr<Worker>& worker : workers_) error.Update(worker->error());
  return error;
}

}  // namespace hccl
