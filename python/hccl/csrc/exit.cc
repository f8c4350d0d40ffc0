#include "exit.h"

#include <algorithm>

#include "per_process.h"

namespace hccl::pytorch {
namespace {

constexpr char kExiting[] = "the interpreter is exiting";

struct Exit {
  std::mutex mutex;
  std::condition_variable unused;
  // The rest is guarded by mutex.
  int uses = 0;
  bool has_begun = false;
};

bool IsReceive(const c10::intrusive_ptr<Work>& work) {
  const c10d::OpType type = work->retrieveOpType();
  return type == c10d::OpType::RECV || type == c10d::OpType::RECVANYSOURCE;
}

// A receive may have been posted in vain, so it has only until the deadline.
void AwaitReceives(const Group& group, Clock::time_point deadline, bool only_with_futures) {
  for (const c10::intrusive_ptr<Work>& work : group.completer->Pending()) {
    if (IsReceive(work) && (!only_with_futures || work->NeedsCompleter())) work->AwaitEnd(deadline);
  }
}

// The extra time lets a call that is timing out name the rank at fault.
bool AwaitGpu(const Group& group) {
  return group.gpu == nullptr ||
         group.gpu->AwaitIdle(After(group.communicator->timeout() + kGrace));
}

// Waits for work that needs Python. Returns whether there was any, since its callbacks may have
// started more.
bool AwaitWorkOfInterpreter(const Group& group) {
  bool any = group.sequencer->HasCallsOrCallbacks();
  if (any) group.sequencer->Drain();
  for (const c10::intrusive_ptr<Work>& work : group.completer->Pending()) {
    if (IsReceive(work) || !work->NeedsCompleter()) continue;
    work->AwaitEnd();
    any = true;
  }
  return any;
}

void AwaitAllButReceives(const Group& group) {
  for (const c10::intrusive_ptr<Work>& work : group.completer->Pending()) {
    if (!IsReceive(work)) work->AwaitEnd();
  }
}

// A callback that does not return may be waiting for work, which this thread must then end.
void StopCallbacks(const Group& group, bool failing) {
  if (group.completer->Stop(After(kGrace))) return;
  if (!failing) AwaitAllButReceives(group);
  for (const c10::intrusive_ptr<Work>& work : group.completer->Pending()) {
    group.communicator->Abort(kExiting);
    work->AwaitEnd();
  }
  group.completer->Stop(After(failing ? kGrace : group.communicator->timeout()));
}

}  // namespace

void ShutDown(const Group& group) {
  group.sequencer->Drain();
  AwaitAllButReceives(group);
  if (!AwaitGpu(group)) {
    group.communicator->Abort("the process group was destroyed with work pending on the GPU",
                              hcclTimeout);
  }
  group.gpu->HandleFailure();
  AwaitReceives(group, After(kGrace), /*only_with_futures=*/false);
  // The library drops paused receives. An abort would fail a peer that has yet to take a message.
  const std::vector<c10::intrusive_ptr<Work>> left = group.completer->Pending();
  for (const c10::intrusive_ptr<Work>& work : left) work->PauseTimeout(true);
  group.completer->Retire();
  group.communicator->Destroy();
  for (const c10::intrusive_ptr<Work>& work : left) work->AwaitEnd();
}

void PrepareToExit(bool failing) {
  const std::vector<Group> groups = LiveGroups();
  if (!failing) {
    while (std::ranges::count_if(groups, AwaitWorkOfInterpreter) > 0) continue;
    // CUDA's runtime may end before the library's handler runs.
    std::ranges::for_each(groups, AwaitGpu);
    const Clock::time_point deadline = After(kGrace);
    for (const Group& group : groups) AwaitReceives(group, deadline, /*only_with_futures=*/true);
  }
  for (const Group& group : groups) {
    const bool gpu_is_busy = group.gpu != nullptr && !group.gpu->AwaitIdle(Clock::now());
    if (group.gpu != nullptr && !failing) group.gpu->HandleFailure();
    if (gpu_is_busy || group.sequencer->HoldsCalls()) {
      group.communicator->Abort(kExiting);
    }
    StopCallbacks(group, failing);
    group.sequencer->Open();
  }
  // An abort hook may be writing the flight recorder's dump.
  constexpr std::chrono::seconds kLongestHook{40};
  Exit& exit = PerProcess<Exit>();
  std::unique_lock lock(exit.mutex);
  exit.has_begun = true;
  Clock::WaitUntil(exit.unused, lock, After(kLongestHook), [&] { return exit.uses == 0; });
}

InterpreterUse::InterpreterUse() {
  Exit& exit = PerProcess<Exit>();
  const std::lock_guard lock(exit.mutex);
  is_allowed_ = !exit.has_begun;
  if (is_allowed_) ++exit.uses;
}

InterpreterUse::~InterpreterUse() {
  if (!is_allowed_) return;
  Exit& exit = PerProcess<Exit>();
  const std::lock_guard lock(exit.mutex);
  if (--exit.uses == 0) exit.unused.notify_all();
}

}  // namespace hccl::pytorch
