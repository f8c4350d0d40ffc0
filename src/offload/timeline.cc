#include "offload/timeline.h"

#include <vector>

#include "base/process.h"

namespace hccl {
namespace {

struct Spares {
  std::mutex mutex;
  std::vector<Timeline*> timelines;
};

}  // namespace

Timeline::Lease Timeline::Take() {
  Spares& spares = PerProcess<Spares>();
  const std::lock_guard lock(spares.mutex);
  if (spares.timelines.empty()) return Lease(new Timeline());
  Lease lease(spares.timelines.back());
  spares.timelines.pop_back();
  return lease;
}

void Timeline::Recycle::operator()(Timeline* timeline) const {
  timeline->set_timeout_paused(false);
  Spares& spares = PerProcess<Spares>();
  const std::lock_guard lock(spares.mutex);
  spares.timelines.push_back(timeline);
}

void Timeline::Fail(uint64_t after, const Status& error) {
  {
    const std::lock_guard lock(mutex_);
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

void Timeline::FinishFailed() {
  const std::lock_guard lock(mutex_);
  while (!failed_.empty() && *failed_.begin() <= finished()) {
    failed_.erase(failed_.begin());
    finished_.fetch_add(1);
  }
  failed_early_.store(!failed_.empty());
}

Status Timeline::ErrorBeforeSlowly(uint64_t after) {
  const std::lock_guard lock(mutex_);
  return earliest_failure_ < after ? error_ : OkStatus();
}

Status Timeline::TakeErrorSlowly() {
  const std::lock_guard lock(mutex_);
  has_error_.store(false);
  return std::exchange(error_, OkStatus());
}

}  // namespace hccl
