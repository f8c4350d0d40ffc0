#include "cuda/entry.h"

namespace hccl::cuda {
namespace {

Status Absent() {
  return Error(
      hcclUnhandledCudaError,
      "this hccl was built without CUDA's headers; install the toolkit, and build it again");
}

}  // namespace

bool internal::IsOnlyOnDevice(const void* /*pointer*/) { return false; }
Status RequirePinned(const void* /*pointer*/, size_t /*bytes*/, const char* /*what*/) {
  return Absent();
}
StatusOr<std::unique_ptr<DeviceStream>> WrapStream(CUstream_st* /*stream*/, HostHeap /*heap*/,
                                                   bool /*holds*/) {
  return Absent();
}
std::optional<uint64_t> RegisterForGpuDirect(Registrations& /*registrations*/,
                                             std::span<std::byte> /*region*/) {
  return std::nullopt;
}
Status ConnectGpus(Communicator& /*communicator*/, Stream& /*stream*/) { return Absent(); }
void MarkErrorRead(Communicator& /*communicator*/) {}
void ReleaseStreams(Communicator& /*communicator*/) {}
void ReleaseStreamsForGood(Communicator& /*communicator*/) {}
void ReleaseStreamsAtExit() {}

}  // namespace hccl::cuda
