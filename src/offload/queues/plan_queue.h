// The base of the queues whose tasks run plans.
#pragma once

#include "offload/executor.h"
#include "offload/queue.h"

namespace hccl {

class PlanQueue : public Queue {
 public:
  PlanQueue(int rank, LinkSet& links, Recorder& recorder, size_t plans_kept = 2)
      : rank_(rank), executor_(links, recorder, plans_kept) {}

  std::vector<int> AwaitedPeers(const Task& /*task*/) const final {
    return executor_.AwaitedPeers();
  }
  bool HasMovedData() const final { return executor_.HasMovedData(); }
  std::string Position() const final { return executor_.Position(); }

 protected:
  // Advances the executor's run.
  Progress Run() {
    const Executor::Outcome outcome = executor_.Advance(lingers);
    if (outcome == Executor::Outcome::kDone) return Progress::kDone;
    if (executor_.stray() && BreakOnStray()) [[unlikely]]
      return Progress::kBroken;
    return outcome == Executor::Outcome::kMoved ? Progress::kMoved : Progress::kBlocked;
  }

  // What a frame that the run did not expect shows, if that can be told yet.
  virtual Status Judge(const Executor::Stray& stray) const {
    return Error(hcclMismatch, "rank %d sent %s, but rank %d expected %s from it", stray.peer,
                 DescribeData(stray.found), rank_, DescribeData(stray.expected));
  }

  const int rank_;
  Executor executor_;

 private:
  [[gnu::cold, gnu::noinline]] bool BreakOnStray() {
    const Status verdict = Judge(*executor_.stray());
    return !verdict.ok() && Break(verdict) == Progress::kBroken;
  }
};

}  // namespace hccl
