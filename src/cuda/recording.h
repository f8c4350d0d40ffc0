// The calls that one CUDA capture has taken from one stream. A replay writes each group's number to
// a word as it gets there, and a sequencer that watches the word submits the group's launches.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "cuda/stage.h"
#include "offload/watcher.h"

namespace hccl::cuda {

class Recording final : private Watcher {
 public:
  // It lasts as long as `graph`, the graphs made from it, and their launches.
  static StatusOr<std::shared_ptr<Recording>> AttachTo(CUgraph graph, HostHeap heap, Mode mode);

  // The contexts that have one, and so may have a capture open or a replay pending.
  static std::vector<Owner> Contexts();

  Recording(std::unique_ptr<Stage> stage, Owner owner);
  // The driver runs it on a thread that all of its callbacks share. So it calls no CUDA, and waits
  // only for a pass of the engines, which never wait for CUDA.
  ~Recording();

  Stage& stage() { return *stage_; }
  // Takes the launch, which has its gate. Groups come in order.
  Status Add(uint64_t group, StreamRequest& request, FailureTracker& tracker);

 private:
  struct Call {
    uint64_t group;
    std::shared_ptr<Worker> worker;
    FailureTracker* tracker;
    BlockTable table;
    Launch launch;
  };

  Progress Poll() override;
  void Abandon() override;
  bool Submit(const Call& call);

  const Owner owner_;
  const std::unique_ptr<Stage> stage_;
  std::mutex mutex_;
  std::deque<Call> calls_;  // Guarded by mutex_.
  std::atomic<bool> closing_{false};

  // The sequencer's.
  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  uint64_t submitted_ = completions_->finished();
  uint64_t before_group_ = 0;
  size_t next_ = 0;  // The calls from here to end_ are due.
  size_t end_ = 0;

  std::shared_ptr<Submitter> sequencer_;
  Stream carrier_;  // Of the launch that polls.
};

}  // namespace hccl::cuda
