// What a worker tells the watchdog, `hccl status` and the flight recorder.
#include "offload/worker.h"

namespace hccl {
namespace {

// A frame of alltoallv carries the count of its own block.
bool IsSameCall(const Label& frame, const Label& call) {
  return frame.signature == call.signature &&
         (frame.count == call.count || KindOf(call) == Kind::kAllToAllV);
}

Worker::Pending RunningIn(const Queue& queue, Worker::Clock::time_point now) {
  return {.op = queue.head->op,
          .began = queue.head->began,
          .running = true,
          .peers = queue.AwaitedPeers(),
          .entry = queue.Position(),
          .stalled = queue.moved ? Worker::Clock::duration{} : now - queue.last_moved};
}

}  // namespace

std::vector<Worker::Pending> Worker::FindStalls(Clock::time_point now) {
  std::vector<Pending> stalls;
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
    while (timed != nullptr && timed->completions->timeout_paused()) timed = timed->next;
    if (timed == nullptr) queue->last_moved = now;
    stalls.push_back(RunningIn(*queue, now));
  }
  return stalls;
}

Worker::Snapshot Worker::TakeSnapshot() {
  const Exclusive exclusive(*this);
  AdmitLaunches();
  Snapshot snapshot = {dispatcher_.collectives(), recorder_.Last()};
  for (const Queue* queue : active_) {
    if (queue->running) snapshot.pending.push_back(RunningIn(*queue, Clock::now()));
  }
  const size_t most = snapshot.pending.size() + Recorder::kKept;
  for (const Queue* queue : active_) {
    for (const Task* task = queue->running ? queue->head->next : queue->head; task != nullptr;
         task = task->next) {
      if (snapshot.pending.size() < most) {
        snapshot.pending.push_back({task->op, task->began});
      } else {
        ++snapshot.left_out;
      }
    }
  }
  return snapshot;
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
