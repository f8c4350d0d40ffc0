#include "watchdog.h"

#include "exit.h"

namespace hccl::pytorch {
namespace {

// A number that changes whenever the group moves data or finishes an operation.
uint64_t ProgressOf(Communicator& communicator) {
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  hcclCommGetCounters(communicator.handle(), HCCL_ALL_PEERS, &counters);
  return counters.operations + counters.bytesSent + counters.bytesReceived;
}

void FailQueuedCalls(const Group& group, Timeout timeout) {
  AbortInBackground(
      group,
      c10::str("a future's callback has not returned within the timeout of ", timeout.count(),
               " ms, and the group's later collectives come after it. A callback must not wait "
               "for what the application does after a later collective"),
      hcclTimeout);
}

}  // namespace

void Watchdog::Tick(const std::vector<Group>& groups) {
  const InterpreterUse interpreter;
  if (interpreter) HandleInterrupts(groups);
  std::map<Position, Stall> stalls;
  for (const Group& group : groups) {
    if (interpreter) {
      group.communicator->RunAbortHooksIfFailed();
      for (const c10::intrusive_ptr<Work>& work : group.completer->Pending()) work->Watch();
    }
    if (group.gpu != nullptr) group.gpu->HandleFailure();
    if (!group.sequencer->HoldsCalls()) continue;
    Stall stall = {ProgressOf(*group.communicator), Clock::now()};
    const auto before = stalls_.find(group.sequencer->id());
    if (before != stalls_.end() && before->second.progress == stall.progress) {
      stall = before->second;
    }
    // If the calls wait for an operation, the library has time to name the rank at fault first.
    const Timeout timeout = group.communicator->timeout();
    if (Clock::now() - stall.since > timeout + timeout / 10 + kGrace) {
      FailQueuedCalls(group, timeout);
    } else {
      stalls.emplace(group.sequencer->id(), stall);
    }
  }
  stalls_ = std::move(stalls);
}

}  // namespace hccl::pytorch
