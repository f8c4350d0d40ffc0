// Real sleep for threads that wait: on events inside the process, and on descriptors.
#pragma once

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "base/fd.h"
#include "base/mutex.h"

namespace hccl {

class Sleeper;

// No wake-up is lost if the notifier changes its state and then notifies, the sleeper watches and
// then reads that state, and both use sequentially consistent operations on it.
class Event {
 public:
  // Has room for its usual sleepers, so that a first long wait does not allocate.
  Event() { sleepers_.reserve(32); }

  void Notify() {
    if (watched_.load()) [[unlikely]]
      WakeAll();
  }

 private:
  friend class Sleeper;
  void WakeAll();

  std::atomic<bool> watched_{false};
  Mutex mutex_;
  std::vector<Sleeper*> sleepers_ ABSL_GUARDED_BY(mutex_);
};

class Sleeper {
 public:
  static Sleeper& ForThisThread();
  Sleeper() {
    events_.reserve(64);
    fds_.reserve(64);
  }

  // Events must live until Reset.
  void Watch(Event& event);
  void Watch(int fd) { fds_.push_back({.fd = fd, .events = POLLIN}); }
  void WakeWithin(std::chrono::nanoseconds longest) { longest_ = std::min(longest_, longest); }
  // It may return early.
  void Sleep();
  // Stops watching everything.
  void Reset();

 private:
  friend class Event;

  static constexpr std::chrono::nanoseconds kForever = std::chrono::nanoseconds::max();

  Fd eventfd_;
  std::chrono::nanoseconds longest_ = kForever;
  std::vector<Event*> events_;
  std::vector<pollfd> fds_;
};

}  // namespace hccl
