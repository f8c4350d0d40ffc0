#include "scheduler/scheduler.h"

#include <array>

#include "base/process.h"

namespace hccl {
namespace {

struct Schedulers {
  Mutex mutex;
  std::array<std::weak_ptr<Submitter>, 3> by_mode ABSL_GUARDED_BY(mutex);
};

}  // namespace

StatusOr<std::shared_ptr<Submitter>> Scheduler::For(Mode mode) {
  Schedulers& schedulers = PerProcess<Schedulers>();
  const MutexLock lock(schedulers.mutex);
  std::weak_ptr<Submitter>& slot = schedulers.by_mode[static_cast<size_t>(mode)];
  if (std::shared_ptr<Submitter> existing = slot.lock()) return existing;
  // It leaves it to the communicators on a stream to say whether waiting for that stream may spin.
  auto made = std::make_shared<Submitter>(Runners{std::make_shared<Scheduler>()}, mode,
                                          MaySpin{true, true});
  HCCL_RETURN_IF_ERROR(made->AttachEngine({}));
  slot = made;
  return made;
}

bool Scheduler::AnyExists() {
  Schedulers& schedulers = PerProcess<Schedulers>();
  const MutexLock lock(schedulers.mutex);
  return !std::ranges::all_of(schedulers.by_mode, &std::weak_ptr<Submitter>::expired);
}

std::vector<std::shared_ptr<Scheduler>> Scheduler::All() {
  Schedulers& schedulers = PerProcess<Schedulers>();
  const MutexLock lock(schedulers.mutex);
  std::vector<std::shared_ptr<Scheduler>> all;
  for (const std::weak_ptr<Submitter>& each : schedulers.by_mode) {
    if (const std::shared_ptr<Submitter> submitter = each.lock()) {
      all.push_back(std::static_pointer_cast<Scheduler>(submitter->runner()));
    }
  }
  return all;
}

Scheduler::Scheduler()
    : Runner(std::make_shared<ErrorLatch>(), Error(hcclSystemError, "out of memory")) {
  abandoned_.reserve(64);  // The scheduler may halt for want of memory.
}

void Scheduler::Fail(const Status& error) {
  Pause();
  latch_->Set(error);
  FailIfBroken();
}

// A scheduler that has halted keeps its commands, since workers may still run a graph's nodes.
void Scheduler::OnEnd(Task& task, bool /*failed*/) {
  task.command()->OnEnd();
  if (!halted_) return;
  task.command()->Abandon();
  abandoned_.push_back(task);
}

Progress Scheduler::CommandQueue::Start(Task& task) {
  run_ = {&task, task.completions->ErrorBefore(task.after)};
  if (task.gate != nullptr) run_.earlier.Update(task.gate->EarlierFailure());
  return Advance(task);
}

Progress Scheduler::CommandQueue::Advance(Task& task) {
  const StatusOr<Progress> progress = task.command()->Advance(run_);
  if (!progress.ok()) return Queue::Fail(progress.status());
  if (*progress == Progress::kMoved) run_.poll.Reset();
  return *progress;
}

}  // namespace hccl
