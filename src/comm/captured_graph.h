// What an hcclGraph_t stands for: a graph, and the ways to start it.
#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "comm/stream.h"

namespace hccl {

class CapturedGraph {
 public:
  static StatusOr<std::unique_ptr<CapturedGraph>> Make(Capture& capture);
  CapturedGraph(std::shared_ptr<Submitter> sequencer, std::shared_ptr<Graph> graph,
                MaySpin may_spin);
  ~CapturedGraph() { Disarm().IgnoreError(); }

  const Graph& graph() const { return *graph_; }

  // It blocks if `stream` is null.
  Status Start(Stream* stream);
  Status Arm(const uint64_t* trigger, uint64_t* done);
  // Waits for the runs that were triggered, and gives their error. Nothing touches the words
  // afterwards.
  Status Disarm();

 private:
  const std::shared_ptr<Submitter> sequencer_;
  const std::shared_ptr<Graph> graph_;
  Submitter submitter_;

  Mutex mutex_;
  std::atomic<const uint64_t*> trigger_{nullptr};
  std::unique_ptr<Stream> armed_
      ABSL_GUARDED_BY(mutex_);  // Carries the launch that serves the trigger.
};

}  // namespace hccl
