// A caller's wait for its launches. It runs the same executor as an engine while it waits, because
// waking an engine costs a hundred times as much as a small collective.
#pragma once

#include <chrono>
#include <span>

#include "absl/functional/function_ref.h"
#include "offload/worker_list.h"

namespace hccl {

// The workers that no engine serves. Every caller that waits long runs all of them, or two
// communicators used in opposite orders would wait for each other.
WorkerList& WorkersWithoutEngine();

struct Wait {
  std::span<const std::shared_ptr<Worker>> helped;  // The workers that this thread may run.
  bool spins = false;
  // Notified when `done` may have become true. If it is null, `done` is polled.
  Event* event = nullptr;
};

// Makes what this thread needs for a long wait. When the first one comes is a matter of timing, and
// by then calls should no longer allocate.
void PrepareToWait();

void WaitUntil(absl::FunctionRef<bool()> done, const Wait& wait);
// It can be true only in a signal handler or a stream's callback.
bool IsThisThreadWaiting();

// Moves the workers without an engine as far as they go without waiting.
void AdvanceWorkersWithoutEngine();

}  // namespace hccl
