#include "cuda/entry.h"

namespace hccl::cuda {
namespace {

Status Absent() {
  return Error(
      hcclUnhandledCudaError,
      "this hccl was built without CUDA's headers; install the toolkit, and build it again");
}

}  // namespace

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
std::function<void(SweepStreams)> PrepareToFree(Communicator& /*communicator*/) { return nullptr; }
std::function<bool()> WatchForReplays() {
  return [] { return false; };
}
void MarkErrorRead(Communicator& /*communicator*/) {}
void ReleaseStreams(Communicator& /*communicator*/) {}
Status ReleaseStreamsForGood(Communicator& /*communicator*/) { return OkStatus(); }
void ReleaseStreamsAtExit() {}
void UpdateTimeout(Communicator& /*communicator*/) {}

}  // namespace hccl::cuda
