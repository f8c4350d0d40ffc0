// Keeps the first error that it is given. All workers of a communicator share one.
#pragma once

#include <atomic>

#include "base/mutex.h"
#include "base/status.h"

namespace hccl {

// Every submission reads it, so it has a cache line to itself.
class alignas(64) ErrorLatch {
 public:
  bool failed() const { return failed_.load(); }
  Status error() const { return failed() ? error_ : OkStatus(); }

  void Set(const Status& error) {
    const MutexLock lock(mutex_);
    if (failed()) return;
    error_ = error;
    failed_.store(true);
  }

 private:
  std::atomic<bool> failed_{false};
  Status error_;  // It is written once, before failed_ is set.
  Mutex mutex_;
};

}  // namespace hccl
