// What the C interface needs of CUDA. It takes no CUDA header, and absent.cc stands in for the
// files that do where there is none.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "base/cuda_presence.h"
#include "comm/registrations.h"
#include "comm/stream.h"

struct CUstream_st;

namespace hccl::cuda {

namespace internal {
inline std::atomic<bool> in_use{false};
bool IsOnlyOnDevice(const void* pointer);
}  // namespace internal

// Whether a stream has been wrapped.
inline bool InUse() { return internal::in_use.load(std::memory_order_acquire); }

// Memory that the host cannot touch. This neither loads nor initialises the driver.
inline bool IsDeviceMemory(const void* pointer) {
  return pointer != nullptr && MayHaveCudaDriver() && internal::IsOnlyOnDevice(pointer);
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
// Calls Stream::SweepDevice on all streams, and returns whether all are idle.
using SweepStreams = bool (*)();
// Gives what frees the communicator's GPU memory once the communicator is gone, or null if it has
// none. That frees nothing while other calls may be pending, since a free waits for the device.
std::function<void(SweepStreams)> PrepareToFree(Communicator& communicator);

// For the exit. hccl cannot see a graph's replay until the GPU reaches it, so this waits in the
// background for all the work so far of each GPU that has such graphs. The result says whether one
// is still busy with it.
std::function<bool()> WatchForReplays();

// These call no CUDA. See failure_tracker.h.

// The program has been given the communicator's error, if it has one.
void MarkErrorRead(Communicator& communicator);
// The same, and no stream is held for that error any more.
void ReleaseStreams(Communicator& communicator);
// The same for a communicator that is about to end, whose graphs may be launched afterwards.
// Returns its error if that held a stream, and the program has not read it.
Status ReleaseStreamsForGood(Communicator& communicator);
void ReleaseStreamsAtExit();
// The communicator has a new timeout, which its pending and captured calls follow too.
void UpdateTimeout(Communicator& communicator);

}  // namespace hccl::cuda
