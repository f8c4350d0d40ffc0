// The calls that one CUDA capture has taken from one stream. A replay writes each group's number to
// a word as it gets there, and a scheduler that watches the word submits the group's launches.
#pragma once

#include <deque>
#include <vector>

#include "base/mutex.h"
#include "cuda/staging_arena.h"
#include "scheduler/poller.h"

namespace hccl::cuda {

class CapturedCalls final : private Poller {
 public:
  // It lasts as long as `graph`, the graphs made from it, and their launches.
  static StatusOr<std::shared_ptr<CapturedCalls>> AttachTo(CUgraph graph, HostHeap heap, Mode mode);

  // Returns the contexts that have captured calls, and so may have a capture open or a replay
  // pending.
  static std::vector<ContextRef> Contexts();

  CapturedCalls(std::unique_ptr<StagingArena> arena, ContextRef owner);
  // The driver runs it on a thread that all of its callbacks share. So it calls no CUDA, and waits
  // only for a pass of the engines, which never wait for CUDA.
  ~CapturedCalls() override;

  StagingArena& arena() { return *arena_; }
  // Takes the launch, which has its gate. Groups come in order.
  Status Add(uint64_t group, StreamRequest& request, StreamGate& gate);

 private:
  struct Call {
    uint64_t group;
    std::shared_ptr<Runner> worker;
    StreamGate* gate;
    Launch launch;
  };

  Progress Poll() override;
  void Abandon() override;
  bool Submit(const Call& call);

  const ContextRef owner_;
  const std::unique_ptr<StagingArena> arena_;
  Mutex mutex_;
  std::deque<Call> calls_ ABSL_GUARDED_BY(mutex_);

  // The calls from next_ to end_ are due. Only Poll uses these.
  size_t next_ = 0;
  size_t end_ = 0;
};

}  // namespace hccl::cuda
