// Every call on a communicator goes through here, to its stream or its group.
#pragma once

#include "api/group.h"
#include "comm/blocking_call.h"
#include "cuda/entry.h"

namespace hccl {

inline Status CheckRank(int rank, const char* role, const Communicator& communicator) {
  if (rank >= 0 && rank < communicator.ranks()) return OkStatus();
  return Error(hcclInvalidArgument, "the %s is %d, but the ranks are 0 to %d", role, int{rank},
               communicator.ranks() - 1);
}

// For a process that uses CUDA: an engine would crash on device memory without a CUDA stream.
Status CheckHostMemory(const Launch& launch);
Status SubmitOnDevice(Communicator& communicator, Submitter& submitter, Stream& stream,
                      Launch& launch);
// Stream::SweepDevice on all streams. Returns whether all are idle.
bool SweepAllStreams();

// For a call that returns `error`. If that is the communicator's, the program has now read it.
[[gnu::cold]] Status ReturnErrorOf(Communicator& communicator, Status error);

// The rest of SubmitCall, where there is a stream or the buffers may be a device's.
Status SubmitToStream(Communicators::Pin& communicator, Submitter& submitter, hcclStream_t stream,
                      Launch& launch);

// `fill(communicator, launch, submitter)` checks the arguments and fills in the launch. It may also
// point to a submitter other than the communicator's own.
template <typename Fill>
Status SubmitCall(hcclComm_t comm, hcclStream_t stream, const Fill& fill) {
  Communicators::Pin communicator;
  HCCL_RETURN_IF_ERROR(Use(comm, communicator));
  if (communicator->failed()) [[unlikely]]
    return ReturnErrorOf(*communicator, communicator->error());

  Launch launch;
  Submitter* submitter = &communicator->submitter();
  HCCL_RETURN_IF_ERROR(fill(*communicator, launch, submitter));
  CallGroup* group = CallGroup::Open();
  // Unlike in NCCL, a null stream means that the call blocks.
  if (stream != nullptr || MayHaveCudaDriver()) {
    return SubmitToStream(communicator, *submitter, stream, launch);
  }
  if (group != nullptr) {
    group->Add(communicator, *submitter, {}, launch);
    return OkStatus();
  }
  Status status = RunBlocking(*submitter, launch);
  return status.ok() ? OkStatus() : ReturnErrorOf(*communicator, std::move(status));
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
