// The loop in which a thread runs workers and schedulers until something has happened. Engines use
// it, and so do callers, because waking an engine costs a hundred times as much as a small call.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "offload/runner_list.h"

namespace hccl {

// The runners that no engine serves. Every caller that waits long runs all of them, or two
// communicators used in opposite orders would wait for each other.
RunnerList& RunnersWithoutEngine();

struct Wait {
  std::span<const std::shared_ptr<Runner>> helped;  // The runners that this thread may run.
  bool spins = false;
  // Notified when `done` may have become true. If it is null, `done` is polled.
  Event* event = nullptr;
  // An engine takes a runner only for work that no caller is sure to do.
  bool as_engine = false;
};

// Makes what this thread needs for a long wait. When the first one comes is a matter of timing, and
// by then calls should no longer allocate.
void PrepareToWait();

void WaitUntil(absl::FunctionRef<bool()> done, Wait wait);
// For a caller, it can be true only in a signal handler or a stream's callback.
bool IsThisThreadWaiting();

// Moves the runners without an engine as far as they go without waiting.
void AdvanceRunnersWithoutEngine();

}  // namespace hccl
