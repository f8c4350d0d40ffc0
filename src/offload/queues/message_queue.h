// Runs sends and receives.
#pragma once

#include <functional>

#include "offload/queues/plan_queue.h"

namespace hccl {

// The sends to one peer with one tag, or the receives.
class MessageQueue final : public PlanQueue {
 public:
  MessageQueue(int rank, LinkSet& links, Recorder& recorder) : PlanQueue(rank, links, recorder) {
    starts_in_line = true;
  }

  // Start, but nothing moves until the next Advance.
  void Begin(const Task& task) {
    Executor::Arguments run = Executor::ArgumentsOf(task.launch, task.label);
    // A receive from any peer was compiled without its own.
    run.peer = std::get<PointToPoint>(task.launch.operation).peer;
    executor_.Load(run);
  }
  [[gnu::flatten]] Progress Start(Task& task) override {
    Begin(task);
    return Run();
  }
  Progress Advance(Task& /*task*/) override { return Run(); }
};

// The receives from any peer with one tag. Each becomes a receive from a peer whose message has
// begun to arrive.
class AnyPeerQueue final : public Queue {
 public:
  // `taken` says whether another receive is running, or could be, on a peer's route.
  AnyPeerQueue(LinkSet& links, std::function<bool(int peer, Route route)> taken)
      : links_(links), taken_(std::move(taken)) {}

  Progress Start(Task& task) override { return Advance(task); }

  Progress Advance(Task& task) override {
    auto& message = std::get<PointToPoint>(task.launch.operation);
    const std::vector<int>& peers = links_.linked();
    for (size_t tried = 0; tried < peers.size(); ++tried) {
      const int peer = peers[next_++ % peers.size()];
      if (!links_.HasFrame(peer, task.launch.route) || taken_(peer, task.launch.route)) continue;
      message.peer = peer;
      if (message.source != nullptr) *message.source = peer;
      return Progress::kRequeue;
    }
    return Progress::kBlocked;
  }

  // It names no peer until all have gone.
  std::vector<int> AwaitedPeers(const Task& task) const override;

 private:
  LinkSet& links_;
  const std::function<bool(int, Route)> taken_;
  size_t next_ = 0;  // Peers take turns, so that a busy one cannot starve the rest.
};

}  // namespace hccl
