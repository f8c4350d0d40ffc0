// What a worker tells the watchdog, `hccl status` and the flight recorder.
#include <algorithm>

#include "offload/worker.h"

namespace hccl {
namespace {

// A frame of alltoallv carries the count of its own block.
bool IsSameCall(const Label& frame, const Label& call) {
  return frame.signature == call.signature && OptionsOf(frame) == OptionsOf(call) &&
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

// The call is shown where its share has waited longest for a peer.
void AddShare(Worker::Pending& call, const Worker::Pending& share) {
  if (share.peers.empty()) return;
  if (call.peers.empty() || share.stalled > call.stalled) {
    call.entry = share.entry;
    call.stalled = share.stalled;
  }
  for (const int peer : share.peers) {
    if (std::ranges::count(call.peers, peer) == 0) call.peers.push_back(peer);
  }
}

}  // namespace

std::vector<Worker::Pending> Worker::FindStalls(Clock::time_point now) {
  std::vector<Pending> stalls;
  if (!HasLaunches()) return stalls;
  const Exclusive exclusive(*this);
  StartClocks();
  for (Queue* queue : active_) {
    // A launch behind the head waits for it, so one whose time runs is enough. A paused stall is
    // still reported, so that a broken link is found.
    const Task* timed = queue->head;
    while (timed != nullptr && timed->completions->timeout_paused()) timed = timed->next;
    SharedRun* const run = queue->shared_run();
    if (run != nullptr) run->PauseTimeout(timed == nullptr);
    // The other workers report their own stalls.
    const bool awaits_shares =
        run != nullptr && !run->OthersHaveFinished() && queue->AwaitedPeers().empty();
    if (std::exchange(queue->moved, false) || !queue->running || awaits_shares) {
      queue->last_moved = now;
      continue;
    }
    if (timed == nullptr) queue->last_moved = now;
    stalls.push_back(RunningIn(*queue, now));
  }
  return stalls;
}

Worker::Snapshot Worker::TakeSnapshot() {
  Snapshot snapshot = TakeOwnSnapshot();
  for (const auto& other : sharers_.others) {
    for (const Pending& share : static_cast<Worker&>(*other).TakeOwnSnapshot().pending) {
      for (Pending& call : snapshot.pending) {
        // A queue runs one launch at a time, and these fields name the queue.
        if (call.running && call.op.type == share.op.type && call.op.route == share.op.route &&
            call.op.peer == share.op.peer) {
          AddShare(call, share);
        }
      }
    }
  }
  return snapshot;
}

Worker::Snapshot Worker::TakeOwnSnapshot() {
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
