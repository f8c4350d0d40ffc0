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

// For a process that uses CUDA: an engine would crash on device memory without a CUDA stream.
Status CheckHostMemory(const Launch& launch);

// `fill(communicator, request)` checks the arguments and fills in the request's launch. It may also
// point the request to a submitter other than the communicator's own.
template <typename Fill>
Status SubmitCall(hcclComm_t comm, hcclStream_t stream, const Fill& fill) {
  Communicators::Pin communicator;
  HCCL_RETURN_IF_ERROR(Use(comm, communicator));
  if (communicator->failed()) [[unlikely]]
    return ReturnErrorOf(*communicator, communicator->error());

  StreamRequest request = {.submitter = &communicator->submitter(), .communicator = &*communicator};
  HCCL_RETURN_IF_ERROR(fill(*communicator, request));
  // Unlike in NCCL, a null stream means that the call blocks.
  Streams::Pin stream_pin;
  if (stream != nullptr) {
    HCCL_RETURN_IF_ERROR(Use(stream, stream_pin));
    request.stream = &*stream_pin;
  }
  const bool on_device = stream != nullptr && request.stream->device() != nullptr;
  if (MayHaveDeviceDriver() && !on_device) [[unlikely]]
    HCCL_RETURN_IF_ERROR(CheckHostMemory(request.launch));

  if (CallGroup* group = CallGroup::Open()) {
    group->Add(request, communicator, stream_pin);
    return OkStatus();
  }
  Status status =
      stream != nullptr ? request.stream->Submit(request) : Stream::RunBlocking(request);
  return status.ok() || on_device ? status : ReturnErrorOf(*communicator, std::move(status));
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
