// Owns an hcclComm_t and its streams, and turns its results into exceptions. Thread-safe.
#pragma once

#include <hccl/hccl.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "abort_hooks.h"
#include "clock.h"
#include "interrupt.h"

namespace hccl::pytorch {

class Communicator {
 public:
  Communicator(c10d::Store& store, int rank, int ranks, Timeout timeout);
  // Shrinks `parent` to the ranks that are not excluded. `flags` are hcclCommShrink's.
  Communicator(Communicator& parent, std::vector<int> excluded, int flags, Timeout timeout);
  Communicator(const Communicator&) = delete;
  ~Communicator();

  hcclComm_t handle() const { return handle_; }
  // A forked child must leave the object alone: its locks may have been held at the fork.
  bool inherited() const { return getpid() != process_; }

  // Throws the library's message for `result`, which this thread has just been given.
  void Check(hcclResult_t result) {
    if (result != hcclSuccess) Throw(result, hcclGetLastError(nullptr));
  }
  // The same without the abort hooks, for a caller that holds a lock which a hook may need.
  void CheckUnderLock(hcclResult_t result);
  // Returns the error that broke the communicator, or hcclSuccess.
  hcclResult_t state();
  // Returns that error as an exception, or null.
  std::exception_ptr Failure();
  std::vector<int> FailedRanks();
  // They run before a failure is raised, or once the watchdog sees it.
  AbortHooks& abort_hooks() { return abort_hooks_; }
  void RunAbortHooksIfFailed();

  // Each pending operation has a stream to itself, so that it can be awaited apart from the others.
  hcclStream_t BorrowStream();
  void ReturnStream(hcclStream_t stream);

  // The library has one timeout for all operations. It is the longest of the group's and of those
  // that pending operations have asked for.
  Timeout timeout();
  void SetTimeout(Timeout timeout);
  void AddTimeout(Timeout timeout);
  void RemoveTimeout(Timeout timeout);

  // Fails pending and later operations. They report the first `reason` given. A `cause` says that
  // the abort is for a failure, and not the application's wish.
  void Abort(const std::string& reason, hcclResult_t cause = hcclAborted);
  // The handler is told the reason of each abort for a failure, before any operation fails.
  void BeforeFailing(std::function<void(const std::string&)> handler);
  void Destroy();

 private:
  [[noreturn]] void Throw(hcclResult_t result, const std::string& said);
  std::string Explain(hcclResult_t result, const std::string& said);
  Timeout LongestTimeout() const;
  void ApplyTimeout();

  const pid_t process_ = getpid();
  hcclComm_t handle_ = nullptr;
  AbortHooks abort_hooks_;
  std::mutex mutex_;
  // The rest is guarded by mutex_.
  std::vector<hcclStream_t> idle_streams_;
  Timeout timeout_;
  std::multiset<Timeout> added_timeouts_;
  std::function<void(const std::string&)> before_failing_;
  std::string abort_reason_;
  hcclResult_t abort_cause_ = hcclSuccess;
  // What state() and Failure() were when the handle was destroyed.
  hcclResult_t final_state_ = hcclSuccess;
  std::exception_ptr final_failure_;
};

}  // namespace hccl::pytorch
