// The calls that one CUDA capture has taken from one stream. A replay writes each group's number to
// a word as it gets there, and a sequencer that watches the word submits the group's launches.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "cuda/staging_arena.h"
#include "offload/watcher.h"

namespace hccl::cuda {

class CapturedCalls final : private Watcher {
 public:
  // It lasts as long as `graph`, the graphs made from it, and their launches.
  static StatusOr<std::shared_ptr<CapturedCalls>> AttachTo(CUgraph graph, HostHeap heap, Mode mode);

  // Returns the contexts that have captured calls, and so may have a capture open or a replay
  // pending.
  static std::vector<ContextRef> Contexts();

  CapturedCalls(std::unique_ptr<StagingArena> arena, ContextRef owner);
  // The driver runs it on a thread that all of its callbacks share. So it calls no CUDA, and waits
  // only for a pass of the engines, which never wait for CUDA.
  ~CapturedCalls();

  StagingArena& arena() { return *arena_; }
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

  const ContextRef owner_;
  const std::unique_ptr<StagingArena> arena_;
  std::mutex mutex_;
  std::deque<Call> calls_;  // Guarded by mutex_.
  std::atomic<bool> closing_{false};

  // Only the sequencer's thread uses these.
  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  uint64_t submitted_ = completions_->finished();
  uint64_t before_group_ = 0;
  size_t next_ = 0;  // The calls from here to end_ are due.
  size_t end_ = 0;

  std::shared_ptr<Submitter> sequencer_;
  Stream poll_stream_;  // The launch that calls Poll runs on it.
};

}  // namespace hccl::cuda
