// Keeps libfabric from changing what belongs to the application. PSM's libraries install signal
// handlers as they load and may pin the calling thread, the shm provider installs handlers with its
// first endpoint, and others start threads that would receive the application's signals.
#pragma once

#include <sched.h>

#include <array>
#include <csignal>
#include <mutex>

#include "base/status.h"

namespace hccl::ofi {

// Hold this during calls that use libfabric's process-wide tables. Once exit() has begun to destroy
// shared libraries, libfabric among them, other threads block here until the process ends.
std::unique_lock<std::recursive_mutex> LockLibrary();

// Blocks signals, which new threads inherit, and then puts the handlers and the CPU mask back as
// they were. One thread of a process holds it at a time.
class ProcessGuard {
 public:
  ProcessGuard();
  ProcessGuard(const ProcessGuard&) = delete;
  ~ProcessGuard();

  // libfabric frees its providers as the process exits. So exit() waits for the guard, and from
  // then on this fails on every other thread, which must then leave libfabric alone.
  Status CheckNotExiting() const;

 private:
  // Only the signals that providers take are restored, because another thread may be installing a
  // handler for another meanwhile.
  static constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};

  std::unique_lock<std::recursive_mutex> lock_;
  std::array<struct sigaction, kSignals.size()> handlers_{};
  sigset_t blocked_{};
  cpu_set_t cpus_{};
  bool has_cpus_;
};

}  // namespace hccl::ofi
