// Runs the commands of streams, each in its stream's order. It has no links: it starts a graph's
// calls by ringing their workers' doorbells. A process has one scheduler for each HCCL_MODE in use.
#pragma once

#include <memory>
#include <vector>

#include "base/hash_map.h"
#include "scheduler/command.h"
#include "scheduler/submitter.h"

namespace hccl {

class Scheduler final : public Runner {
 public:
  // The scheduler has its engine for as long as a stream or a graph keeps the result.
  static StatusOr<std::shared_ptr<Submitter>> For(Mode mode);
  // These two are for the exit of the process. The first does not allocate.
  static bool AnyExists();
  static std::vector<std::shared_ptr<Scheduler>> All();

  Scheduler();
  // Fails every command, later ones too.
  void Fail(const Status& error);

 private:
  // One stream's commands.
  class CommandQueue final : public Queue {
   public:
    CommandQueue() { fails_singly = true; }
    Progress Start(Task& task) override;
    Progress Advance(Task& task) override;
    void Watch(Sleeper& sleeper) override { head->command()->Watch(run_, sleeper); }

   private:
    Command::Run run_;
  };

  // Completion counters are recycled, so there are never more queues than streams have been.
  Queue& QueueFor(Task& task) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return queues_[task.completions];
  }
  void OnHalt(const Status& error) override { latch_->Set(error); }
  void OnEnd(Task& task, bool failed) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Status FailureOf(const Task& task, const Status& error) const override {
    return WithContext(error, task.command()->Describe());
  }

  HashMap<const CompletionCounter*, CommandQueue> queues_ ABSL_GUARDED_BY(lock_);
  std::vector<Launch> abandoned_ ABSL_GUARDED_BY(lock_);
};

}  // namespace hccl
