#include "base/process.h"

#include <pthread.h>

#include <csignal>
#include <random>
#include <set>
#include <system_error>

#include "base/mutex.h"

namespace hccl {

void internal::WatchForks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { fork_epoch.fetch_add(1, std::memory_order_relaxed); });
}

uint64_t RandomNumber() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

bool IsFirstTime(const std::string& topic) {
  struct Topics {
    Mutex mutex;
    std::set<std::string> seen ABSL_GUARDED_BY(mutex);
  };
  auto& topics = PerProcess<Topics>();
  const MutexLock lock(topics.mutex);
  return topics.seen.insert(topic).second;
}

uint64_t ProcessKey() {
  struct Key {
    const uint64_t value = RandomNumber();
  };
  return PerProcess<Key>().value;
}

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

StatusOr<std::thread> StartThread(const char* name, std::function<void()> body) {
  const SignalsBlocked inherited;
  try {
    std::thread thread(std::move(body));
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    return SystemError(FormatText("cannot start the thread %s", name), error.code().value());
  }
}

}  // namespace hccl
