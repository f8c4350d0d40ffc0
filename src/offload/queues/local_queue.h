// Runs one stream's operations that need no link: words of memory, callbacks, graphs and
// watchers.
#pragma once

#include "offload/queue.h"

namespace hccl {

class LocalQueue final : public Queue {
 public:
  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;
  void Watch(const Task& task, Sleeper& sleeper) override;

 private:
  Progress Await(const ValueWait& wait, const CompletionCounter& completions);
  Progress Run(const GraphRun& run);
  Progress Serve(const Trigger& trigger);
  Progress Disarm(const Trigger& trigger, const Status& error);

  Status earlier_;  // The failure of an earlier launch on the stream.
  bool in_run_ = false;
  bool later_graph_is_broken_ = false;
  uint64_t runs_ = 0;
  TimedPoll poll_;
};

}  // namespace hccl
