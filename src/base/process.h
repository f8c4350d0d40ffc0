// State that belongs to one process. A forked child abandons its parent's and starts afresh.
#pragma once

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <functional>
#include <thread>

#include "base/status.h"

namespace hccl {

namespace internal {
inline std::atomic<uint32_t> fork_epoch{0};
void WatchForks();
}  // namespace internal

// Counts the forks between the first process and this one.
inline uint32_t ForkEpoch() { return internal::fork_epoch.load(std::memory_order_relaxed); }

// A random number that tells this process from others, even where containers repeat process ids.
uint64_t ProcessKey();
// The result is unpredictable, so it may serve as a key or an id that others must not guess.
uint64_t RandomNumber();
// Returns true only the first time that this process asks about the topic, as for a warning.
bool IsFirstTime(const std::string& topic);

namespace internal {

template <typename T>
struct ProcessInstance {
  uint32_t epoch = ForkEpoch();
  ProcessInstance* inherited = nullptr;  // Keeps the parent's reachable, for leak checkers.
  T value;

  static inline std::atomic<ProcessInstance*> current{nullptr};

  [[gnu::cold, gnu::noinline]] static T& Replace(ProcessInstance* seen) {
    WatchForks();
    auto* fresh = new ProcessInstance();
    fresh->inherited = seen;
    if (current.compare_exchange_strong(seen, fresh, std::memory_order_acq_rel))
      return fresh->value;
    delete fresh;
    return seen->value;
  }
};

template <typename T>
struct ThreadInstance {
  T* value;
  uint32_t epoch;

  static constinit thread_local ThreadInstance current;

  [[gnu::cold, gnu::noinline]] static T& Replace() {
    WatchForks();
    // Keys are destroyed after a thread's thread_local objects, and for the main thread never.
    static const pthread_key_t key = [] {
      pthread_key_t made{};
      pthread_key_create(&made, [](void* /*value*/) {
        if (current.epoch == ForkEpoch()) delete std::exchange(current.value, nullptr);
      });
      return made;
    }();
    current = {new T(), ForkEpoch()};
    pthread_setspecific(key, current.value);
    return *current.value;
  }
};

template <typename T>
constinit thread_local ThreadInstance<T> ThreadInstance<T>::current = {nullptr, 0};

}  // namespace internal

// The process's one T, made on first use. It is never destroyed, since library threads may outlive
// main(). Two threads may each construct one, and the loser's is deleted unused.
template <typename T>
T& PerProcess() {
  using Instance = internal::ProcessInstance<T>;
  Instance* seen = Instance::current.load(std::memory_order_acquire);
  return seen != nullptr && seen->epoch == ForkEpoch() ? seen->value : Instance::Replace(seen);
}

// The calling thread's T, made on first use and destroyed with the thread. Unlike a thread_local
// object, it is still there for the application's calls from destructors that run at exit.
template <typename T>
T& PerThread() {
  using Instance = internal::ThreadInstance<T>;
  const Instance seen = Instance::current;
  return seen.value != nullptr && seen.epoch == ForkEpoch() ? *seen.value : Instance::Replace();
}

// Blocks all signals on this thread for a scope. Threads that are started meanwhile inherit the
// mask.
class SignalsBlocked {
 public:
  SignalsBlocked();
  ~SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t before_;
};

// Starts a named thread with all signals blocked, so that the application's threads receive them.
StatusOr<std::thread> StartThread(const char* name, std::function<void()> body);

}  // namespace hccl
