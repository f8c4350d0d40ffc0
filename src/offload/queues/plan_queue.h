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
    const Executor::Outcome outcome = executor_.Advance(busy_polls);
    if (outcome == Executor::Outcome::kDone) return Progress::kDone;
    if (executor_.unexpected() && BreakOnUnexpectedFrame()) [[unlikely]]
      return Progress::kBroken;
    return outcome == Executor::Outcome::kMoved ? Progress::kMoved : Progress::kBlocked;
  }

  // Gives the error that an unexpected frame proves, or no error if that cannot be told yet.
  virtual Status ErrorFor(const Executor::UnexpectedFrame& unexpected) const {
    return Error(hcclMismatch, "rank %d sent %s, but rank %d expected %s from it", unexpected.peer,
                 DescribeData(unexpected.found), rank_, DescribeData(unexpected.expected));
  }

  const int rank_;
  Executor executor_;

 private:
  [[gnu::cold, gnu::noinline]] bool BreakOnUnexpectedFrame() {
    const Status error = ErrorFor(*executor_.unexpected());
    return !error.ok() && Break(error) == Progress::kBroken;
  }
};

}  // namespace hccl
