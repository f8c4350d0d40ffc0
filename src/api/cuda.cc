#include "hccl/cuda.h"

#include "api/exit.h"
#include "api/memory.h"
#include "api/submit.h"

namespace hccl {
namespace {

Status StreamFromCuda(hcclStream_t* stream, CUstream_st* cuda_stream, unsigned flags) {
  HCCL_RETURN_IF_ERROR(NotNull(stream, "stream"));
  *stream = nullptr;
  if ((flags & ~HCCL_STREAM_HOLD_ON_FAILURE) != 0) {
    return Error(hcclInvalidArgument,
                 "the flags are %d, but must be 0 or HCCL_STREAM_HOLD_ON_FAILURE", flags);
  }
  HCCL_ASSIGN_OR_RETURN(
      std::unique_ptr<DeviceStream> device,
      cuda::WrapStream(cuda_stream, {AllocateShared, FreeShared}, /*holds=*/flags != 0));
  // CUDA has registered its own teardown by now, so that runs after the pending calls have ended.
  RegisterExitHandler<DeviceStream>();
  HCCL_ASSIGN_OR_RETURN(const uint64_t handle,
                        PerProcess<Streams>().Add(std::make_unique<Stream>(std::move(device))));
  *stream = HandleOf<hcclStream_t>(handle);
  return OkStatus();
}

}  // namespace

bool SweepAllStreams() {
  bool idle = true;
  PerProcess<Streams>().ForEach([&](Stream& stream) { idle &= stream.SweepDevice(); });
  return idle;
}

Status ReturnErrorOf(Communicator& communicator, Status error) {
  if (!error.ok() && ResultOf(error) == ResultOf(communicator.error()))
    cuda::MarkErrorRead(communicator);
  return error;
}

}  // namespace hccl

using namespace hccl;

hcclResult_t hcclStreamFromCuda(hcclStream_t* stream, CUstream_st* cudaStream) {
  return Enter(__func__, [&] { return StreamFromCuda(stream, cudaStream, 0); });
}

hcclResult_t hcclStreamFromCudaWithFlags(hcclStream_t* stream, CUstream_st* cudaStream,
                                         unsigned int flags) {
  return Enter(__func__, [&] { return StreamFromCuda(stream, cudaStream, flags); });
}

hcclResult_t hcclCommReleaseStreams(hcclComm_t comm) {
  return Enter(__func__, [&] {
    if (PerProcess<Communicators>().WasAborted(ValueOf(comm))) return OkStatus();
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    cuda::ReleaseStreams(*communicator);
    return OkStatus();
  });
}

hcclResult_t hcclCommConnectGpus(hcclComm_t comm, hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    const auto communicator = std::make_shared<Communicators::Pin>();
    const auto pin = std::make_shared<Streams::Pin>();
    HCCL_RETURN_IF_ERROR(Use(comm, *communicator));
    HCCL_RETURN_IF_ERROR(ReturnErrorOf(**communicator, (*communicator)->error()));
    if (stream != nullptr) HCCL_RETURN_IF_ERROR(Use(stream, *pin));
    if (stream == nullptr || (*pin)->device() == nullptr) {
      return Error(hcclInvalidArgument, "the stream does not come from hcclStreamFromCuda");
    }
    const auto connect = [=] { return cuda::ConnectGpus(**communicator, **pin); };
    if (CallGroup::Open() == nullptr) return connect();
    CallGroup::Open()->Add(ValueOf(comm), connect);
    return OkStatus();
  });
}
