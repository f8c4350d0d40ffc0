// Launches that run one after another. Each kind of queue knows how to run one kind of operation.
#pragma once

#include <string>
#include <vector>

#include "base/running_clock.h"
#include "offload/launch.h"

namespace hccl {

// A launch that is in a queue.
struct Task : Launch {
  Task* next = nullptr;
  int64_t began = 0;  // In SteadyNanoseconds, or 0 while it is not timed.
  uint8_t hops = 0;   // How many queues have passed it on.
  // For a get or a flush, how many puts to its peer had started before it.
  uint64_t puts_before = 0;
};

class Queue {
 public:
  virtual ~Queue() = default;

  // These are for the task in front, once the launches before it on its stream have finished. Start
  // is called once, in place of the first Advance.
  virtual Progress Start(Task& task) { return Advance(task); }
  virtual Progress Advance(Task& /*task*/) { return Progress::kBlocked; }
  // Tells a sleeper what, besides the links, could let the running task move.
  virtual void Watch(Sleeper& /*sleeper*/) {}
  virtual std::vector<int> AwaitedPeers() const { return {}; }
  // Whether the running task has sent or received any of its data.
  virtual bool HasMovedData() const { return false; }
  // Where the running task stands in its plan, if it has one.
  virtual std::string Position() const { return {}; }
  // Null unless other workers run shares of the running task.
  virtual SharedRun* shared_run() const { return nullptr; }

  // Only the thread that holds the runner uses these.
  Task* head = nullptr;
  Task* tail = nullptr;
  Status error;  // Why its task has failed.
  // No peer waits for its tasks, so one may fail, or follow a failed one, and the runner goes on.
  bool fails_singly = false;
  bool running = false;
  bool busy_polls = false;  // The thread has nothing else to do, and may spin.
  bool moved = true;        // It has moved since the last look for stalls.
  RunningClock::time_point last_moved;

 protected:
  Progress Fail(Status why) {
    error = std::move(why);
    return Progress::kFailed;
  }
};

}  // namespace hccl
