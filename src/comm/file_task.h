// Bounds the wait for a file system, which may hang, so that diagnostics never stop a job.
#pragma once

#include <future>
#include <memory>

#include "base/process.h"
#include "base/running_clock.h"

namespace hccl {

// Returns what `task` does, a Status or StatusOr. If that takes longer than `patience`, the task is
// left to its thread, so it must own all that it uses.
template <typename Task>
auto RunFileTask(std::chrono::milliseconds patience, Task task) -> decltype(task()) {
  const auto packaged = std::make_shared<std::packaged_task<decltype(task())()>>(std::move(task));
  auto result = packaged->get_future();
  HCCL_ASSIGN_OR_RETURN(std::thread thread,
                        StartThread("hccl-file", [packaged] { (*packaged)(); }));
  const RunningClock::time_point deadline = RunningClock::now() + patience;
  while (result.wait_for(RunningClock::SleepFor(deadline)) != std::future_status::ready) {
    if (RunningClock::now() < deadline) continue;
    thread.detach();
    return Error(hcclSystemError, "the file system has not answered for %g s",
                 std::chrono::duration<double>(patience).count());
  }
  thread.join();
  return result.get();
}

}  // namespace hccl
