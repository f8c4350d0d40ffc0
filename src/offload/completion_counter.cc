#include "offload/completion_counter.h"

#include <vector>

#include "base/mutex.h"
#include "base/process.h"

namespace hccl {
namespace {

struct Spares {
  Mutex mutex;
  std::vector<CompletionCounter*> counters ABSL_GUARDED_BY(mutex);
};

}  // namespace

CompletionCounter::Handle CompletionCounter::Take() {
  Spares& spares = PerProcess<Spares>();
  const MutexLock lock(spares.mutex);
  if (spares.counters.empty()) return Handle(new CompletionCounter());
  Handle recycled(spares.counters.back());
  spares.counters.pop_back();
  return recycled;
}

void CompletionCounter::Recycle::operator()(CompletionCounter* completions) const {
  completions->set_timeout_paused(false);
  completions->TakeError().IgnoreError();  // The next owner must not be given it.
  Spares& spares = PerProcess<Spares>();
  const MutexLock lock(spares.mutex);
  spares.counters.push_back(completions);
}

void CompletionCounter::Fail(uint64_t after, const Status& error) {
  {
    const MutexLock lock(mutex_);
    earliest_failure_ = error_.ok() ? after : std::min(earliest_failure_, after);
    error_.Update(error);
    has_error_.store(true);
    try {
      failed_.insert(after);
      failed_early_.store(true);
    } catch (const std::bad_alloc&) {
      finished_.fetch_add(1);  // Too soon is better than never, and later launches see the error.
    }
  }
  FinishFailed();
  advanced_.Notify();
}

void CompletionCounter::FinishFailed() {
  const MutexLock lock(mutex_);
  while (!failed_.empty() && *failed_.begin() <= finished()) {
    failed_.erase(failed_.begin());
    finished_.fetch_add(1);
  }
  failed_early_.store(!failed_.empty());
}

Status CompletionCounter::ErrorBeforeSlowly(uint64_t after) {
  const MutexLock lock(mutex_);
  return earliest_failure_ < after ? error_ : OkStatus();
}

Status CompletionCounter::TakeErrorSlowly() {
  const MutexLock lock(mutex_);
  has_error_.store(false);
  return std::exchange(error_, OkStatus());
}

}  // namespace hccl
