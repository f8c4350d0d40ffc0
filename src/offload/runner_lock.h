// The lock of a runner. The data path only tries it, and so never waits for another thread.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "absl/base/thread_annotations.h"

namespace hccl {

class ABSL_LOCKABLE RunnerLock {
 public:
  // It fails while a thread is in Lock, which a spinning caller would otherwise starve.
  bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) {
    return !IsAwaited() && holder_.load() == kNobody && TakeIfFree();
  }
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    waiting_.fetch_add(1);
    // It sleeps, since the holder may need this very core.
    while (!TakeIfFree()) std::this_thread::sleep_for(std::chrono::microseconds(20));
    waiting_.fetch_sub(1);
  }
  // Sequentially consistent, since the holder next looks for launches that were rung meanwhile.
  void Unlock() ABSL_UNLOCK_FUNCTION() { holder_.store(kNobody); }
  // It checks nothing. It tells the analysis what that cannot see.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

  bool IsAwaited() const { return waiting_.load() != 0; }
  bool IsHeldByThisThread() const { return holder_.load() == pthread_self(); }

 private:
  static constexpr pthread_t kNobody{};

  bool TakeIfFree() {
    pthread_t expected = kNobody;
    return holder_.compare_exchange_strong(expected, pthread_self());
  }

  std::atomic<pthread_t> holder_{kNobody};
  std::atomic<int> waiting_{0};
};

}  // namespace hccl
