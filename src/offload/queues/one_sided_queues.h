// Runs one-sided operations. The origin sends a request and then a put's bytes. The target's engine
// checks it, and answers a get with the bytes and a flush with an empty frame. Each of these is one
// run of the plan of a send or a receive.
//
// An access goes through its stream's queue, then the queue of requests to its peer, and then, if
// it is answered, the queue of that peer's replies.
#pragma once

#include "offload/queues/plan_queue.h"
#include "offload/window_table.h"

namespace hccl {

// Holds one stream's accesses until their turn, so that they do not hold up another stream's.
class StreamAccessQueue final : public Queue {
 public:
  Progress Advance(Task& /*task*/) override { return Progress::kRequeue; }
};

class TransferQueue : public PlanQueue {
 public:
  TransferQueue(LinkSet& links, Recorder& recorder, WindowTable& window_table)
      : PlanQueue(links, recorder), window_table_(window_table) {}

 protected:
  // An access as it travels to its target.
  struct Request {
    uint64_t bytes;
    uint64_t offset;
    int32_t window;
    int32_t signal;
    OpDescriptor::Type type;
  };

  // These describe a message to or from the peer of the task in front.
  Launch Send(Route route, const void* bytes, uint64_t count) const;
  Launch Receive(Route route, void* bytes, uint64_t count) const;

  WindowTable& window_table_;
  Request request_{};
  bool request_is_done_ = false;
};

class RequestQueue final : public TransferQueue {
 public:
  using TransferQueue::TransferQueue;
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override { return AfterRun(task, Run()); }

 private:
  Progress AfterRun(const Task& task, Progress progress);
};

class ReplyQueue final : public TransferQueue {
 public:
  using TransferQueue::TransferQueue;
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override { return AfterRun(task, Run()); }

 private:
  Progress AfterRun(const Task& task, Progress progress);
};

// Answers one peer's accesses, on their target.
class ServiceQueue final : public TransferQueue {
 public:
  using TransferQueue::TransferQueue;
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override { return AfterRun(task.op.peer, Run()); }

 private:
  bool UsesWindow() const;
  Progress AfterRun(int peer, Progress progress);
  Progress Serve(int peer);
};

// One stream's waits for signals.
class SignalQueue final : public Queue {
 public:
  SignalQueue(LinkSet& links, WindowTable& window_table)
      : links_(links), window_table_(window_table) {}

  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;
  std::vector<int> AwaitedPeers() const override { return {head->op.peer}; }

 private:
  LinkSet& links_;
  WindowTable& window_table_;
};

}  // namespace hccl
