// The entry points that end communicators.
#include "base/process.h"
#include "nccl/start_up.h"
#include "nccl/streams.h"

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return Enter(__func__, [&] {
    if (comm == nullptr) return OkStatus();
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_RETURN_IF_ERROR(communicator->Use().status());
    if (communicator->blocking()) return communicator->Finalize();
    communicator->BeginBackground();
    Status started = RunInBackground([communicator] {
      communicator->Finalize().IgnoreError();  // It becomes the communicator's state.
      communicator->EndBackground();
    });
    if (started.ok()) return InProgress();
    communicator->EndBackground();
    return started;
  });
}
HCCL_NCCL_ALIAS(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return Enter(__func__, [&] {
    if (comm == nullptr) return OkStatus();
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    communicator->AwaitBackground();
    if (communicator->InStartUp()) {
      return Error(hcclInvalidArgument,
                   "start-up is in progress; wait for it, or call ncclCommAbort");
    }
    Status drained = communicator->IfAlive() != nullptr ? communicator->Finalize() : OkStatus();
    if (communicator->IfAlive() == nullptr && PerProcess<Registry>().Remove(comm)) {
      PerProcess<Streams>().Clear();
    }
    return drained;
  });
}
HCCL_NCCL_ALIAS(ncclCommDestroy);

// It keeps the streams, since freeing them can wait for the device.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return Enter(__func__, [&] {
    if (const auto found = Find(comm); found.ok()) (*found)->Abort();
    PerProcess<Registry>().Remove(comm);
    return OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclCommAbort);
