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
  static constexpr size_t kMostPlansKept = 64;

  [[gnu::cold, gnu::noinline]] Progress OnUnexpectedFrame() {
    const Status proven = ErrorFor(*executor_.unexpected());
    return proven.ok() ? Progress::kBlocked : Fail(proven);
  }
};

}  // namespace hccl
