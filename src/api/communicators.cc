#include "api/start_up.h"
#include "api/submit.h"
#include "control/rendezvous.h"

namespace hccl {
namespace {

// No handle has this value.
constexpr uint64_t kEnvironmentSequence = 1;

// Stores a property of a communicator.
template <typename T, typename Read>
hcclResult_t Get(const char* function, hcclComm_t comm, T* value, const Read& read) {
  return Enter(function, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(NotNull(value, "the place for the result"));
    *value = std::invoke(read, *communicator);
    return OkStatus();
  });
}

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclGetUniqueId(hcclUniqueId* uniqueId) {
  return Enter(__func__, [&] {
    HCCL_RETURN_IF_ERROR(NotNull(uniqueId, "uniqueId"));
    HCCL_ASSIGN_OR_RETURN(const RendezvousId rendezvous_id, NewRendezvous());
    *uniqueId = UniqueIdOf(rendezvous_id);
    return OkStatus();
  });
}

hcclResult_t hcclCommGetUniqueId(hcclComm_t comm, hcclUniqueId* uniqueId) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(NotNull(uniqueId, "uniqueId"));
    HCCL_ASSIGN_OR_RETURN(const RendezvousId rendezvous_id,
                          OpenRendezvous(communicator->address()));
    *uniqueId = UniqueIdOf(rendezvous_id);
    return OkStatus();
  });
}

hcclResult_t hcclCommInitRank(hcclComm_t* comm, int nranks, hcclUniqueId commId, int rank) {
  return EnterInGroup(__func__, [&] { return InitRank(comm, nranks, commId, rank, nullptr); });
}

hcclResult_t hcclCommInitRankConfig(hcclComm_t* comm, int nranks, hcclUniqueId commId, int rank,
                                    hcclConfig_t* config) {
  return EnterInGroup(__func__, [&] { return InitRank(comm, nranks, commId, rank, config); });
}

hcclResult_t hcclCommInitFromEnv(hcclComm_t* comm) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Clear(comm));
    return StartUp(comm, kEnvironmentSequence, JoinJobFromEnvironment);
  });
}

hcclResult_t hcclCommSplit(hcclComm_t comm, int color, int key, hcclComm_t* newcomm,
                           hcclConfig_t* config) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Clear(newcomm));
    const auto parent = std::make_shared<Communicators::Pin>();
    HCCL_RETURN_IF_ERROR(Use(comm, *parent));
    if (color < HCCL_SPLIT_NOCOLOR) {
      return Error(hcclInvalidArgument,
                   "the color is %d, but must be HCCL_SPLIT_NOCOLOR or at least 0", color);
    }
    HCCL_ASSIGN_OR_RETURN(const Config chosen, ConfigOf(config, (*parent)->ConfigToInherit()));
    return StartUp(newcomm, ValueOf(comm), [=]() -> NewCommunicator {
      NewCommunicator child = Split(**parent, color, key, chosen);
      if (!child.ok()) return ReturnErrorOf(**parent, child.status());
      return child;
    });
  });
}

hcclResult_t hcclCommDestroy(hcclComm_t comm) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    const Status usable = Use(comm, communicator);
    if (!usable.ok()) {
      const bool nothing_to_do = comm == nullptr || ResultOf(usable) == hcclAborted ||
                                 Communicators::IsInherited(ValueOf(comm));
      return nothing_to_do ? OkStatus() : usable;
    }
    if (CallGroup::Open() != nullptr && CallGroup::Open()->Uses(*communicator)) {
      return Error(hcclInvalidUsage, "the open group has calls on the communicator; end it first");
    }
    // Calls on a GPU that has failed would never end. After a failure none is pending, and a call
    // of CUDA could block behind a cudaFree that waits for a stream which is still held.
    if (cuda::InUse() && communicator->error().ok()) SweepAllStreams();
    Status drained = communicator->Drain();
    drained.Update(cuda::ReleaseStreamsForGood(*communicator));
    const std::function<void(cuda::SweepStreams)> free_gpu_memory =
        cuda::PrepareToFree(*communicator);
    communicator.Close();
    communicator = {};
    if (free_gpu_memory) free_gpu_memory(SweepAllStreams);
    return drained;
  });
}

hcclResult_t hcclCommAbort(hcclComm_t comm) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    const Status usable = Use(comm, communicator);
    if (!usable.ok())
      return comm == nullptr || Communicators::IsHandle(ValueOf(comm)) ? OkStatus() : usable;
    communicator->Abort("aborted the communicator");
    cuda::ReleaseStreamsForGood(*communicator).IgnoreError();
    communicator.Close(/*aborted=*/true);
    return OkStatus();
  });
}

hcclResult_t hcclCommSetTimeout(hcclComm_t comm, int64_t timeoutMs) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    const std::chrono::milliseconds timeout(timeoutMs);
    if (timeout.count() <= 0 || timeout > kLongestTimeout) {
      return Error(hcclInvalidArgument, "timeoutMs is %d, but must be from 1 to a year", timeoutMs);
    }
    communicator->SetTimeout(timeout);
    cuda::UpdateTimeout(*communicator);
    return OkStatus();
  });
}

hcclResult_t hcclCommCount(hcclComm_t comm, int* count) {
  return Get(__func__, comm, count, &Communicator::ranks);
}

hcclResult_t hcclCommUserRank(hcclComm_t comm, int* rank) {
  return Get(__func__, comm, rank, &Communicator::rank);
}

hcclResult_t hcclCommGetAsyncError(hcclComm_t comm, hcclResult_t* asyncError) {
  if (asyncError != nullptr && PerProcess<Communicators>().WasAborted(ValueOf(comm))) {
    *asyncError = hcclAborted;
    return hcclSuccess;
  }
  return Get(__func__, comm, asyncError, [](Communicator& communicator) {
    return ResultOf(ReturnErrorOf(communicator, communicator.error()));
  });
}
