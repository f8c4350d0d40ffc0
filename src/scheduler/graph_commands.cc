#include "scheduler/graph_commands.h"

#include "scheduler/stream_commands.h"

namespace hccl {

Status GraphCommands::RunOnce::CheckCapturable() const {
  return Error(hcclInvalidUsage,
               "a graph's launch cannot be captured, since graphs do not nest; make its calls "
               "again instead");
}

void GraphCommands::Trigger::Arm(const uint64_t* trigger, uint64_t* done) {
  StoreWord(*done, 0);
  const MutexLock lock(mutex_);
  trigger_ = trigger;
  done_ = done;
  start_ = LoadWord(trigger);
  armed_ = true;
}

void GraphCommands::Trigger::Disarm() {
  const MutexLock lock(mutex_);
  if (!std::exchange(armed_, false)) return;
  last_trigger_ = LoadWord(trigger_);
  disarming_.store(true);
  graph_.CancelWaits();
}

bool GraphCommands::Trigger::IsPending() const {
  const MutexLock lock(mutex_);
  return armed_ && LoadWord(trigger_) - start_ != runs_.load();
}

StatusOr<Progress> GraphCommands::Trigger::Advance(Run& run) {
  if (!graph_.IsRunningFor(run)) {
    const bool disarming = disarming_.load();
    const uint64_t seen = disarming ? last_trigger_ : LoadWord(trigger_);
    const auto due = static_cast<int64_t>(seen - start_ - runs_.load());
    if (due < 0 && !disarming) {
      return GiveUp(Error(hcclInvalidUsage, "the trigger went back from %d to %d",
                          start_ + runs_.load(), seen));
    }
    if (due <= 0) {
      if (const Status error = graph_.FindBrokenCommunicator(); !error.ok()) return GiveUp(error);
      return disarming ? Progress::kDone : Progress::kBlocked;
    }
  }
  const StatusOr<Progress> progress = graph_.Advance(run, /*blocking=*/false);
  if (!progress.ok()) return GiveUp(progress.status());
  if (*progress != Progress::kDone) return *progress;
  StoreWord(*done_, runs_.fetch_add(1) + 1);
  return Progress::kMoved;
}

Status GraphCommands::Trigger::GiveUp(const Status& error) {
  OnEnd();  // The program may free the words as soon as it sees the failure.
  StoreWord(*done_, kFailedValue);
  return error;
}

void GraphCommands::Trigger::OnEnd() {
  const MutexLock lock(mutex_);
  armed_ = false;
}

void GraphCommands::Trigger::Watch(Run& run, Sleeper& sleeper) {
  graph_.IsRunningFor(run) ? graph_.Watch(sleeper) : run.poll.LimitSleep(sleeper);
}

void GraphCommands::Trigger::ForEachRegion(RegionVisitor visit) const {
  visit({trigger_, sizeof *trigger_, false});
  visit({done_, sizeof *done_, true});
  if (IsPending()) graph_.ForEachRegion(visit);
}

}  // namespace hccl
