// Tasks that run one after another. Each kind of queue knows how to run one kind of operation.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "base/running_clock.h"
#include "offload/launch.h"

namespace hccl {

// What a worker knows of a launch, beyond the launch itself.
struct TaskState {
  Label label;
  // A message with tag 0 has twice its peer here, plus one for a send.
  uint32_t peer_and_direction = 0;
  uint8_t stage = 0;  // How many queues have passed it on.
  // The recorder keeps only the first two fields of a task, unless this flag asks for all of it.
  bool needs_full_record = false;
  int64_t began = 0;

  // Notes the time at which the task began, unless that is known already.
  void StartClock();
};

// A blocking call's first task is on the caller's stack. Those in queues belong to the worker.
struct Task : TaskState {
  explicit Task(Launch& its_launch) : launch(its_launch) {}

  Launch& launch;
  Task* next = nullptr;
};

// They are in order, so std::max with kMoved says that at least something has moved.
enum class Progress : uint8_t {
  kBlocked,
  kMoved,
  kDone,
  kRequeue,  // The task goes on in another queue.
  kFailed,   // The task ends with the queue's error.
  kBroken,   // The queue's error breaks the communicator.
};

class Queue {
 public:
  using Clock = RunningClock;

  virtual ~Queue() = default;

  // For the task in front, once the launches before it on its stream have finished. Start is called
  // once, in place of the first Advance.
  virtual Progress Start(Task& task) = 0;
  virtual Progress Advance(Task& task) = 0;
  // Tells a sleeper what, besides the links, could let the running task move.
  virtual void Watch(const Task& /*task*/, Sleeper& /*sleeper*/) {}
  virtual std::vector<int> AwaitedPeers(const Task& /*task*/) const { return {}; }
  // Whether the running task has sent or received any of its data.
  virtual bool HasMovedData() const { return false; }
  virtual std::string Position() const { return {}; }

  const Status& error() const { return error_; }

  // If set, its tasks end in this queue and never fail without the communicator. So one may start
  // before it is queued.
  bool starts_in_line = false;

  // Only the thread that holds the worker uses these.
  Task* head = nullptr;
  Task* tail = nullptr;
  bool running = false;
  bool busy_polls = false;  // The thread has nothing else to do, and may spin.
  bool moved = true;        // It has moved since the last look for stalls.
  Clock::time_point last_moved;

 protected:
  Progress Fail(Status error) {
    error_ = std::move(error);
    return Progress::kFailed;
  }
  Progress Break(Status error) {
    error_ = std::move(error);
    return Progress::kBroken;
  }

 private:
  Status error_;
};

// "allreduce(1024 float32, sum)" or "put(64 bytes, peer 2)".
std::string Describe(const Launch& launch);

}  // namespace hccl
