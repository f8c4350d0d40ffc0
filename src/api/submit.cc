#include "api/submit.h"

namespace hccl {
namespace {

// An engine would crash on device memory without a CUDA stream.
[[gnu::noinline]] Status CheckHostMemory(const Launch& launch) {
  const void* found = nullptr;
  ForEachRegion(launch, [&](const Region& region) {
    if (found == nullptr && cuda::IsDeviceMemory(region.start)) found = region.start;
  });
  if (found == nullptr) return OkStatus();
  return Error(hcclInvalidArgument,
               "%p is device memory, which needs a stream from hcclStreamFromCuda", found);
}

}  // namespace

Status AttachPlanAndCheck(StreamRequest& request) {
  Launch& launch = request.launch;
  if (launch.op.IsCollective() || launch.op.IsMessage()) {
    HCCL_RETURN_IF_ERROR(request.communicator->FindPlan(launch));
  }
  const bool on_device = request.stream != nullptr && request.stream->device() != nullptr;
  return MayHaveDeviceDriver() && !on_device ? CheckHostMemory(launch) : OkStatus();
}

[[gnu::noinline, gnu::flatten]] Status SubmitLaunch(Communicators::Pin communicator,
                                                    hcclStream_t stream, StreamRequest request) {
  Streams::Pin stream_pin;
  if (stream != nullptr) HCCL_RETURN_IF_ERROR(Use(stream, stream_pin));
  if (request.submitter == nullptr) request.submitter = &communicator->submitter();
  request.stream = stream_pin.get();
  request.communicator = communicator.get();
  HCCL_RETURN_IF_ERROR(AttachPlanAndCheck(request));
  CallGroup& group = PerThread<CallGroup>();
  if (group.is_open()) return group.Add(request, communicator, stream_pin);
  Status status =
      stream_pin ? stream_pin->Submit(request) : group.own_stream().RunBlocking(request);
  if (status.ok() || (stream_pin && stream_pin->device() != nullptr)) return status;
  return ReturnErrorOf(*communicator, std::move(status));
}

[[gnu::noinline]] Status SubmitAsLaunch(Communicators::Pin communicator, hcclStream_t stream,
                                        const InLineCall& call) {
  if (call.blocks == nullptr) return SubmitLaunch(std::move(communicator), stream, {{call}});
  return SubmitLaunch(std::move(communicator), stream,
                      {{call, nullptr, CopyForLaunch(*call.blocks)}});
}

}  // namespace hccl
