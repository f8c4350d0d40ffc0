// What the C interface needs of CUDA. It takes no CUDA header, and absent.cc stands in for the rest
// of the folder where there is none.
#pragma once

#include <atomic>
#include <optional>

#include "comm/registrations.h"
#include "comm/stream.h"

struct CUstream_st;

namespace hccl::cuda {

namespace internal {
inline std::atomic<bool> in_use{false};
bool IsOnlyOnDevice(const void* pointer);
}  // namespace internal

// Until a stream is wrapped, hccl leaves the driver alone, and takes all memory for the host's.
inline bool InUse() { return internal::in_use.load(std::memory_order_acquire); }

// Memory that the host cannot touch.
inline bool IsDeviceMemory(const void* pointer) {
  return pointer != nullptr && InUse() && internal::IsOnlyOnDevice(pointer);
}
inline Status RefuseDeviceMemory(const void* pointer, const char* what) {
  if (!IsDeviceMemory(pointer)) return OkStatus();
  return Error(hcclInvalidArgument, "%s must be in host memory, but %p is on a GPU", what, pointer);
}

// For memory that kernels and engines share. It loads the driver.
Status RequirePinned(const void* pointer, size_t bytes, const char* what);

// The registration's id, or nothing for memory that the host can touch. It loads the driver. If no
// NIC can reach the memory, it logs why, and the registration is empty.
std::optional<uint64_t> RegisterForGpuDirect(Registrations& registrations,
                                             std::span<std::byte> region);

// Where staging memory comes from, so that links can use it in place.
struct HostHeap {
  StatusOr<std::span<std::byte>> (*allocate)(size_t bytes);
  Status (*free)(void* pointer);
};

StatusOr<std::unique_ptr<DeviceStream>> WrapStream(CUstream_st* stream, HostHeap heap, bool holds);
// `stream` has a device.
Status ConnectGpus(Communicator& communicator, Stream& stream);

// These call no CUDA. See failure_tracker.h.

// The program has been given the communicator's error, if it has one.
void MarkErrorRead(Communicator& communicator);
// The same, and no stream is held for that error any more.
void ReleaseStreams(Communicator& communicator);
// The same for a communicator that is about to end, whose graphs may be launched afterwards.
void ReleaseStreamsForGood(Communicator& communicator);
void ReleaseStreamsAtExit();

}  // namespace hccl::cuda
