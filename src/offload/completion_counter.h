// Counts a stream's finished launches. It orders them across workers, and tells callers when they
// are done.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>

#include "base/mutex.h"
#include "base/status.h"
#include "offload/sleep.h"

namespace hccl {

class CompletionCounter {
 public:
  // Counters are recycled and never freed, because a worker still notifies one after the count
  // that lets its owner go. A recycled one keeps its count.
  struct Recycle {
    void operator()(CompletionCounter* completions) const;
  };
  using Handle = std::unique_ptr<CompletionCounter, Recycle>;
  static Handle Take();

  uint64_t finished() const { return finished_.load(); }
  bool has_error() const { return has_error_.load(); }
  Event& advanced() { return advanced_; }
  // Only the watchdog reads this flag, and it orders nothing.
  bool timeout_paused() const { return timeout_paused_.load(std::memory_order_relaxed); }
  void set_timeout_paused(bool paused) { timeout_paused_.store(paused, std::memory_order_relaxed); }

  void Finish() {
    finished_.fetch_add(1);
    if (failed_early_.load()) [[unlikely]]
      FinishFailed();
    advanced_.Notify();
  }

  // Finishes a launch with an error. It counts only once `after` launches have finished, or those
  // behind it would start too soon.
  void Fail(uint64_t after, const Status& error);

  // The unreported error of a launch that came before this one, whose input it may have been to
  // write.
  Status ErrorBefore(uint64_t after) {
    return has_error_.load(std::memory_order_relaxed) ? ErrorBeforeSlowly(after) : OkStatus();
  }

  // The first error since the last call.
  Status TakeError() {
    return has_error_.load(std::memory_order_relaxed) ? TakeErrorSlowly() : OkStatus();
  }

 private:
  void FinishFailed();
  Status ErrorBeforeSlowly(uint64_t after);
  Status TakeErrorSlowly();

  alignas(64) std::atomic<uint64_t> finished_{0};
  std::atomic<bool> failed_early_{false};
  std::atomic<bool> has_error_{false};  // Set before the failed launch is counted.
  std::atomic<bool> timeout_paused_{false};
  Event advanced_;

  Mutex mutex_;
  Status error_ ABSL_GUARDED_BY(mutex_);
  uint64_t earliest_failure_ ABSL_GUARDED_BY(mutex_) =
      0;  // The least `after` since error_ was set.
  std::multiset<uint64_t> failed_
      ABSL_GUARDED_BY(mutex_);  // The `after` of each uncounted failure.
};

}  // namespace hccl
