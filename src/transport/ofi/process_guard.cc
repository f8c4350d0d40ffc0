#include "transport/ofi/process_guard.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "base/process.h"

namespace hccl::ofi {
namespace {

struct GuardState {
  // It serialises calls into libfabric, and is recursive because a provider may call exit().
  std::recursive_mutex mutex;
  // The thread that has called exit(). The first is set by an exit handler, and the second when
  // shared libraries are destroyed.
  std::atomic<std::thread::id> exiting;
  std::atomic<std::thread::id> destroying;
};

// It runs before the destructors of all shared libraries.
void AwaitGuardAtExit() {
  GuardState& state = PerProcess<GuardState>();
  const std::lock_guard lock(state.mutex);
  state.exiting = std::this_thread::get_id();
}

// libfabric is loaded after hccl, and the loader then destroys it later too.
[[gnu::destructor]] void KeepThreadsOutOfLibrary() {
  GuardState& state = PerProcess<GuardState>();
  const std::lock_guard lock(state.mutex);
  state.destroying = std::this_thread::get_id();
}

}  // namespace

std::unique_lock<std::recursive_mutex> LockLibrary() {
  GuardState& state = PerProcess<GuardState>();
  std::unique_lock lock(state.mutex);
  const std::thread::id destroying = state.destroying;
  if (destroying != std::thread::id() && destroying != std::this_thread::get_id()) {
    // It is bounded, in case a late exit handler waits for this thread.
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::seconds(10));
    lock.lock();
  }
  return lock;
}

ProcessGuard::ProcessGuard() : lock_(LockLibrary()) {
  [[maybe_unused]] static const int registered = std::atexit(AwaitGuardAtExit);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &blocked_);
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &handlers_[i]);
  has_cpus_ = sched_getaffinity(0, sizeof cpus_, &cpus_) == 0;
}

Status ProcessGuard::CheckNotExiting() const {
  const std::thread::id exiting = PerProcess<GuardState>().exiting;
  if (exiting == std::thread::id() || exiting == std::this_thread::get_id()) return OkStatus();
  return Error(hcclSystemError, "the process is exiting");
}

ProcessGuard::~ProcessGuard() {
  cpu_set_t cpus;
  if (has_cpus_ && sched_getaffinity(0, sizeof cpus, &cpus) == 0 && !CPU_EQUAL(&cpus, &cpus_)) {
    sched_setaffinity(0, sizeof cpus_, &cpus_);
  }
  for (size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction now {};
    sigaction(kSignals[i], nullptr, &now);
    if (now.sa_handler != handlers_[i].sa_handler) sigaction(kSignals[i], &handlers_[i], nullptr);
  }
  pthread_sigmask(SIG_SETMASK, &blocked_, nullptr);
}

}  // namespace hccl::ofi
