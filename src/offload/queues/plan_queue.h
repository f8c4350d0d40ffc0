// A queue with an executor. Used directly, it runs one peer's sends, or its receives, for one tag.
#pragma once

#include "offload/executor.h"
#include "offload/queue.h"

namespace hccl {

class PlanQueue : public Queue {
 public:
  // It keeps `plans_kept` bound plans, and the labels of its last `history` calls, a power of two.
  PlanQueue(LinkSet& links, Recorder& recorder, Sharers* sharers = nullptr, size_t plans_kept = 16,
            size_t history = 1)
      : rank_(links.rank()),
        executor_(links, recorder, sharers, plans_kept),
        history_mask_(history - 1),
        started_(history) {}

  BoundPlan* FindBound(const OpDescriptor& op) { return executor_.FindBound(op); }
  // These two run a plan as far as it goes. The call need not be in the queue yet.
  Progress StartPlan(BoundPlan& bound, const Call& call, const BlockLayout* blocks, bool polls) {
    if (call.op.IsCollective()) Remember(call.op);
    executor_.Load(bound, call, blocks);
    return Run(polls);
  }
  Progress StartPlan(const Launch& launch) {
    Remember(launch.op);
    executor_.Load(launch);
    return Run();
  }

  Progress Start(Task& task) override { return StartPlan(task); }
  Progress Advance(Task& /*task*/) override { return Run(); }
  void Watch(Sleeper& sleeper) override {
    if (shared_run() != nullptr) shared_run()->Watch(sleeper);
  }
  SharedRun* shared_run() const final { return executor_.shared_run(); }
  std::vector<int> AwaitedPeers() const final { return executor_.AwaitedPeers(); }
  bool HasMovedData() const final { return executor_.HasMovedData(); }
  std::string Position() const final { return executor_.Position(); }

 protected:
  void Remember(const OpDescriptor& op) { started_[op.number & history_mask_] = op.label(); }
  // These advance the executor's run.
  Progress Run() { return Run(busy_polls); }
  Progress Run(bool polls) {
    const Progress progress = executor_.Advance(polls);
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
  [[gnu::cold, gnu::noinline]] Progress OnUnexpectedFrame() {
    const Status proven = ErrorFor(*executor_.unexpected());
    return proven.ok() ? Progress::kBlocked : Fail(proven);
  }
};

}  // namespace hccl
