// The way of every call on a communicator to its stream or group.
#pragma once

#include "api/group.h"
#include "cuda/entry.h"

namespace hccl {

inline Status CheckRank(int rank, const char* role, const Communicator& communicator) {
  if (rank >= 0 && rank < communicator.ranks()) return OkStatus();
  return Error(hcclInvalidArgument, "the %s is %d, but the ranks are 0 to %d", role, int{rank},
               communicator.ranks() - 1);
}

// For a process that uses CUDA: an engine would crash on device memory without a CUDA stream.
Status CheckHostMemory(const Launch& launch);
Status SubmitOnDevice(Communicator& communicator, Station& station, Stream& stream, Launch& launch);
// Stream::SweepDevice on all streams. Returns whether all are idle.
bool SweepAllStreams();

// For a call that returns `error`. If that is the communicator's, the program has now read it.
[[gnu::cold]] Status ReturnErrorOf(Communicator& communicator, Status error);

// The rest of SubmitCall, where there is a stream or the buffers may be a device's.
Status SubmitToStream(Communicators::Pin& communicator, Station& station, hcclStream_t stream,
                      Launch& launch);

// `bind(communicator, launch, station)` checks the arguments and fills in the launch. It may also
// point to a station other than the communicator's own.
template <typename Bind>
Status SubmitCall(hcclComm_t comm, hcclStream_t stream, const Bind& bind) {
  Communicators::Pin communicator;
  HCCL_RETURN_IF_ERROR(Use(comm, communicator));
  if (communicator->failed()) [[unlikely]]
    return ReturnErrorOf(*communicator, communicator->error());

  Launch launch;
  Station* station = &communicator->station();
  HCCL_RETURN_IF_ERROR(bind(*communicator, launch, station));
  CallGroup* group = CallGroup::Open();
  if (stream != nullptr || MayHaveCudaDriver()) {
    return SubmitToStream(communicator, *station, stream, launch);
  }
  if (group != nullptr) {
    group->Add(communicator, *station, {}, launch);
    return OkStatus();
  }
  Status status = Stream::RunBlocking(*station, launch);
  return status.ok() ? OkStatus() : ReturnErrorOf(*communicator, std::move(status));
}

// For the calls that order a stream's work, which a group's calls have no order for.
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
