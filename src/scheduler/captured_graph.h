// What an hcclGraph_t stands for: a graph, and the ways to start it.
#pragma once

#include <atomic>
#include <memory>

#include "scheduler/stream.h"

namespace hccl {

class CapturedGraph {
 public:
  static StatusOr<std::unique_ptr<CapturedGraph>> Make(Capture& capture);
  CapturedGraph(std::shared_ptr<Submitter> scheduler, std::shared_ptr<GraphCommands> commands,
                MaySpin may_spin);
  ~CapturedGraph() { Disarm().IgnoreError(); }

  const Graph& graph() const { return commands_->graph(); }

  // If it is `blocking`, the stream must be the thread's own.
  Status Start(Stream& stream, bool blocking);
  Status Arm(const uint64_t* trigger, uint64_t* done);
  // Waits for the runs that were triggered, and gives their error. Nothing touches the words
  // afterwards.
  Status Disarm();

 private:
  const std::shared_ptr<Submitter> scheduler_;
  const std::shared_ptr<GraphCommands> commands_;
  Submitter submitter_;  // To the scheduler, for callers that also help the graph's workers.

  std::atomic<bool> was_armed_{false};
  Mutex mutex_;
  // It carries the launch that serves the trigger.
  std::unique_ptr<Stream> armed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
