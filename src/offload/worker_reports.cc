// What a worker tells the watchdog, `hccl status` and the flight recorder.
#include "offload/worker.h"

namespace hccl {
namespace {

// A frame of alltoallv carries the count of its own block.
bool IsSameCall(const Label& frame, const Label& call) {
  return frame.signature == call.signature &&
         (frame.count == call.count || KindOf(call) == Kind::kAllToAllV);
}

}  // namespace

std::vector<Worker::Stall> Worker::FindStalls(Clock::time_point now) {
  std::vector<Stall> stalls;
  if (!HasLaunches()) return stalls;
  const Exclusive exclusive(*this);
  StartClocks();
  for (Queue* queue : active_) {
    if (std::exchange(queue->moved, false) || !queue->running) {
      queue->last_moved = now;
      continue;
    }
    // A launch behind the head waits for it, so one whose time runs is enough. A paused stall is
    // still reported, so that a broken link is found.
    const Task* timed = queue->head;
    while (timed != nullptr && timed->launch.completions != nullptr &&
           timed->launch.completions->timeout_paused()) {
      timed = timed->next;
    }
    if (timed == nullptr) queue->last_moved = now;
    stalls.push_back(StallOf(*queue, now));
  }
  return stalls;
}

Worker::Stall Worker::StallOf(const Queue& queue, Clock::time_point now) const {
  const Task& task = *queue.head;
  Label call = task.label;
  if (IsCaptured(task.launch.route)) call.route = task.launch.route;
  return {call,
          Describe(task),
          task.launch.IsCollective(),
          queue.AwaitedPeers(task),
          queue.moved ? Clock::duration{} : now - queue.last_moved,
          queue.Position()};
}

Worker::Activity Worker::Inspect() {
  const Exclusive exclusive(*this);
  AdmitLaunches();
  Activity activity = {.collectives = dispatcher_.collectives()};
  for (const Recorder::Record& last : recorder_.Last(1)) {
    activity.last_finished = DescribeInFull(last.operation);
  }
  for (const Queue* queue : active_) {
    if (queue->running) activity.running.push_back(StallOf(*queue, Clock::now()));
    for (const Task* task = queue->head; task != nullptr; task = task->next) ++activity.queued;
  }
  activity.queued -= activity.running.size();
  return activity;
}

Worker::History Worker::ReadHistory() {
  const Exclusive exclusive(*this);
  AdmitLaunches();
  History history = {.finished = recorder_.Last(Recorder::kKept)};
  std::vector<History::Pending> queued;
  for (const Queue* queue : active_) {
    for (const Task* task = queue->head; task != nullptr; task = task->next) {
      const OpDescriptor operation = DescriptorOf(task->launch, task->label.number);
      if (task == queue->head && queue->running) {
        history.pending.push_back(
            {operation, task->began, true, queue->AwaitedPeers(*task), queue->Position()});
      } else if (queued.size() < Recorder::kKept) {
        queued.push_back({operation, task->began, false});
      } else {
        ++history.left_out;
      }
    }
  }
  history.pending.insert(history.pending.end(), queued.begin(), queued.end());
  return history;
}

void Worker::WithRecorder(absl::FunctionRef<void(Recorder&)> use) {
  const Exclusive exclusive(*this);
  CountRetries();
  use(recorder_);
}

bool Worker::HasPendingLaunch() {
  const Exclusive exclusive(*this);
  AdmitLaunches();
  return !active_.empty();
}

void Worker::ForEachPending(absl::FunctionRef<void(const Launch&, Stage)> visit) {
  if (!HasLaunches()) return;
  const Exclusive exclusive(*this);
  AdmitLaunches();
  for (const Queue* queue : active_) {
    for (const Task* task = queue->head; task != nullptr; task = task->next) {
      const Launch& launch = task->launch;
      if (task == queue->head && queue->running) {
        visit(launch, queue->HasMovedData() ? Stage::kMovingData : Stage::kStarted);
      } else {
        const bool at_gate =
            launch.gate != nullptr && launch.completions->finished() >= launch.after;
        visit(launch, at_gate ? Stage::kStarted : Stage::kQueued);
      }
    }
  }
}

bool Worker::UsesMemory(absl::FunctionRef<bool(const void*)> matches) {
  bool uses = false;
  ForEachPending(
      [&](const Launch& launch, Stage /*stage*/) { uses = uses || launch.UsesMemory(matches); });
  return uses;
}

Status Worker::CheckNothingIsLeft() {
  const Exclusive exclusive(*this);
  links_->Poll();
  for (const int peer : links_->linked()) {
    for (const Label& left : links_->UnreadCollectives(peer)) {
      const std::optional<Label> mine = dispatcher_.FindCall(left);
      // The same captured call is a later run, which this rank never made.
      if (mine && active_.empty() && !(IsCaptured(left.route) && IsSameCall(left, *mine))) {
        return MismatchError(peer, left, rank_, *mine);
      }
    }
  }
  return OkStatus();
}

std::optional<Label> Worker::CounterpartOf(const Label& call) {
  const Exclusive exclusive(*this);
  AdmitLaunches();
  return dispatcher_.FindCall(call);
}

}  // namespace hccl
