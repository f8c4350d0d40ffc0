// Every call on a communicator goes through here, to its stream or its group.
#pragma once

#include "api/group.h"
#include "cuda/entry.h"
#include "scheduler/stream.h"

namespace hccl {

inline Status CheckRank(int rank, const char* role, const Communicator& communicator) {
  if (rank >= 0 && rank < communicator.ranks()) return OkStatus();
  return Error(hcclInvalidArgument, "the %s is %d, but the ranks are 0 to %d", role, int{rank},
               communicator.ranks() - 1);
}

// Stream::SweepDevice on all streams. Returns whether all are idle.
bool SweepAllStreams();

// For a call that returns `error`. If that is the communicator's, the program has now read it.
[[gnu::cold]] Status ReturnErrorOf(Communicator& communicator, Status error);

// Pins a communicator that can still run calls.
inline Status UseForCall(hcclComm_t comm, Communicators::Pin& communicator) {
  HCCL_RETURN_IF_ERROR(Use(comm, communicator));
  if (communicator->failed()) [[unlikely]]
    return ReturnErrorOf(*communicator, communicator->error());
  return OkStatus();
}

// Finds the plan of the request's launch, and checks that its memory suits its stream.
Status AttachPlanAndCheck(StreamRequest& request);

// Submits a launch whose arguments have been checked, to its stream or its group. It fills in the
// rest of the request. The submitter may be set already, and is otherwise the communicator's own.
Status SubmitLaunch(Communicators::Pin communicator, hcclStream_t stream, StreamRequest request);
// Makes a launch of the call, and submits that.
Status SubmitAsLaunch(Communicators::Pin communicator, hcclStream_t stream, const InLineCall& call);

// Unlike in NCCL, a null stream means that the call blocks. Such a call starts in line if the
// worker has bound its plan. Otherwise it becomes a launch, and the worker binds the plan for that.
inline Status SubmitCall(Communicators::Pin& communicator, hcclStream_t stream, InLineCall& call) {
  if (stream == nullptr && !cuda::IsDeviceMemory(call.input, call.output)) [[likely]] {
    if (CallGroup& group = PerThread<CallGroup>(); group.is_open()) {
      if (group.TryAdd(call, communicator)) return OkStatus();
    } else if (std::optional<Status> ended = group.own_stream().TryRunInLine(
                   communicator->submitter(), std::span<InLineCall, 1>(&call, 1))) {
      return ended->ok() ? OkStatus() : ReturnErrorOf(*communicator, *std::move(ended));
    }
  }
  return SubmitAsLaunch(std::move(communicator), stream, call);
}

// A group's calls have no order, so the calls that order a stream's work are refused in one.
inline Status RefuseInGroup() {
  if (CallGroup::Open() == nullptr) return OkStatus();
  return Error(hcclInvalidUsage, "it cannot be part of a group; call it before or after");
}

inline Status CheckWord(const uint64_t* word, const char* name) {
  HCCL_RETURN_IF_ERROR(NotNull(word, name));
  if (ValueOf(word) % sizeof *word == 0) return cuda::RefuseDeviceMemory(word, name);
  return Error(hcclInvalidArgument, "%s, at %p, is not aligned to 8 bytes", name, word);
}

}  // namespace hccl
