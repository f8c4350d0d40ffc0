// Runs one-sided operations. The origin sends an Access and then a put's bytes. The target's engine
// checks it, and answers a get with the bytes and a flush with an empty frame.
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
  Progress Start(Task& /*task*/) override { return Progress::kRequeue; }
  Progress Advance(Task& /*task*/) override { return Progress::kRequeue; }
};

class TransferQueue : public PlanQueue {
 public:
  TransferQueue(int rank, LinkSet& links, Recorder& recorder, WindowTable& window_table, int peer)
      : PlanQueue(rank, links, recorder), window_table_(window_table), peer_(peer) {}

 protected:
  void StartSend(Route route, const void* bytes, uint64_t count);
  void StartReceive(Route route, void* bytes, uint64_t count);

  WindowTable& window_table_;
  const int peer_;
};

class RequestQueue final : public TransferQueue {
 public:
  using TransferQueue::TransferQueue;
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;

 private:
  bool bytes_remain_ = false;
};

class ReplyQueue final : public TransferQueue {
 public:
  using TransferQueue::TransferQueue;
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;
};

// Answers one peer's accesses, on their target.
class ServiceQueue final : public TransferQueue {
 public:
  using TransferQueue::TransferQueue;
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;

 private:
  Status Admit();

  Access access_{};
  bool admitted_ = false;
};

// One stream's waits for signals.
class SignalQueue final : public Queue {
 public:
  SignalQueue(LinkSet& links, WindowTable& window_table)
      : links_(links), window_table_(window_table) {}

  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;
  std::vector<int> AwaitedPeers(const Task& task) const override {
    return {std::get<SignalWait>(task.launch.operation).peer};
  }

 private:
  LinkSet& links_;
  WindowTable& window_table_;
};

}  // namespace hccl
