// A queue with an executor. As it is, it runs the sends to one peer with one tag, or the receives.
#pragma once

#include "offload/executor.h"
#include "offload/queue.h"

namespace hccl {

class PlanQueue : public Queue {
 public:
  // It remembers the last `history` calls, a power of two, and the bound plans of some of them.
  PlanQueue(LinkSet& links, Recorder& recorder, size_t history = 1)
      : rank_(links.rank()),
        executor_(links, recorder, std::clamp<size_t>(history, 2, kMostPlansKept)),
        history_mask_(history - 1),
        started_(history) {}

  // Runs the launch's plan as far as it goes. The launch need not be in the queue yet.
  Progress StartPlan(const Launch& launch) {
    started_[launch.op.number & history_mask_] = launch.op.label();
    executor_.Load(launch);
    return Run();
  }

  Progress Start(Task& task) override { return StartPlan(task); }
  Progress Advance(Task& /*task*/) override { return Run(); }
  std::vector<int> AwaitedPeers() const final { return executor_.AwaitedPeers(); }
  bool HasMovedData() const final { return executor_.HasMovedData(); }
  std::string Position() const final { return executor_.Position(); }

 protected:
  // Advances the executor's run.
  Progress Run() {
    const Progress progress = executor_.Advance(busy_polls);
    return progress != Progress::kDone && executor_.unexpected() ? OnUnexpectedFrame() : progress;
  }
  // Starts a further run for the same launch.
  Progress Continue(const Launch& next) {
    executor_.Load(next);
    executor_.CountAsContinuation();
    return std::max(Run(), Progress::kMoved);
  }

  // Gives the error that an unexpected frame proves, or no error if that cannot be told yet.
  virtual Status ErrorFor(const Executor::UnexpectedFrame& unexpected) const {
    return Error(hcclMismatch, "rank %d sent %s, but rank %d expected %s from it", unexpected.peer,
                 DescribeData(unexpected.found), rank_, DescribeData(unexpected.expected));
  }

  const int rank_;
  Executor executor_;
  const size_t history_mask_;
  std::vector<Label> started_;  // By number.

 private:
  static constexpr size_t kMostPlansKept = 64;

  [[gnu::cold, gnu::noinline]] Progress OnUnexpectedFrame() {
    const Status proven = ErrorFor(*executor_.unexpected());
    return proven.ok() ? Progress::kBlocked : Fail(proven);
  }
};

}  // namespace hccl
