#include "scheduler/stream_commands.h"

namespace hccl {

StatusOr<Progress> ValueWait::Advance(Run& run) {
  // This is read first, since a word that was stored before the cancellation still counts.
  const bool cancelled = cancelled_ != nullptr && cancelled_->load();
  const uint64_t seen = LoadWord(word_);
  if (seen == kFailedValue && value_ != kFailedValue) {
    return Error(hcclAborted, "the word reports that what it stands for has failed");
  }
  if (seen >= value_) return Progress::kDone;
  // After a failure the store may never come, and what it was to start is lost anyway.
  if (cancelled || run.task->completions->has_error() || later_graph_is_broken_) {
    return Error(hcclAborted, "the wait was cancelled while the word held %d", seen);
  }
  if (run.poll.Waited() < timeout_) return Progress::kBlocked;
  return Error(hcclTimeout, "the word still holds %d after %.1f s (HCCL_TIMEOUT)", seen,
               std::chrono::duration<double>(timeout_).count());
}

// Unlike a communicator's own launches, a graph's learn of its failure only when they start.
void ValueWait::Watch(Run& run, Sleeper& sleeper) {
  for (const Task* later = run.task->next; later != nullptr; later = later->next) {
    later_graph_is_broken_ |= !later->command()->FindBrokenCommunicator().ok();
  }
  run.poll.LimitSleep(sleeper);
}

}  // namespace hccl
