#include "base/process.h"

#include <pthread.h>

#include <csignal>
#include <random>
#include <system_error>

namespace hccl {

void internal::WatchForks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { fork_epoch.fetch_add(1, std::memory_order_relaxed); });
}

uint64_t ProcessKey() {
  struct Key {
    const uint64_t value = uint64_t{std::random_device()()} << 32 | std::random_device()();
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
