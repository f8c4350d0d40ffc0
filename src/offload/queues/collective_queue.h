// Runs the collectives of one route, and tells how ranks disagree if they do.
#pragma once

#include <optional>

#include "offload/queues/plan_queue.h"

namespace hccl {

// hcclMismatch, showing the calls that two ranks made in the same place.
Status MismatchError(int rank, const Label& call, int other_rank, const Label& other_call);

class CollectiveQueue final : public PlanQueue {
 public:
  CollectiveQueue(LinkSet& links, Recorder& recorder, Sharers* sharers, size_t plans_kept,
                  size_t history)
      : PlanQueue(links, recorder, sharers, plans_kept, history), recorder_(recorder) {}

  Progress Start(Task& task) override;
  Progress Advance(Task& task) override;

  // The call of that number, if it is pending or recent.
  std::optional<Label> FindCall(uint32_t number) const;
  // A captured call's queue runs only that one.
  const Label& captured_call() const { return started_.front(); }

 private:
  Status ErrorFor(const Executor::UnexpectedFrame& unexpected) const override;

  Progress StartExchangeOfCounts(Task& task);
  Progress StartExchangeOfBlocks(Task& task);

  const Recorder& recorder_;
  bool exchanging_counts_ = false;
  std::vector<uint64_t> counts_;  // Those to send, and then those received.
};

}  // namespace hccl
