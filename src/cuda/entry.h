// The CUDA functions that the C interface calls. This header includes no CUDA header, and absent.cc
// implements it in a build without CUDA.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "base/device_presence.h"
#include "comm/registrations.h"
#include "scheduler/stream.h"

struct CUstream_st;

namespace hccl::cuda {

namespace internal {
inline std::atomic<bool> in_use{false};
bool IsOnlyOnDevice(const void* pointer);
}  // namespace internal

// Whether a stream has been wrapped.
inline bool InUse() { return internal::in_use.load(std::memory_order_acquire); }

// Returns whether the host cannot access this memory. It neither loads nor initialises the driver.
inline bool IsDeviceMemory(const void* pointer) {
  return pointer != nullptr && MayHaveDeviceDriver() && internal::IsOnlyOnDevice(pointer);
}
inline bool IsDeviceMemory(const void* a, const void* b) {
  return MayHaveDeviceDriver() && (IsDeviceMemory(a) || IsDeviceMemory(b));
}
inline Status RefuseDeviceMemory(const void* pointer, const char* what) {
  if (!IsDeviceMemory(pointer)) return OkStatus();
  return Error(hcclInvalidArgument, "%s must be in host memory, but %p is on a GPU", what, pointer);
}

// Checks that memory which kernels and engines share is pinned. It loads the driver.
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
// Sets up the peer path. `stream` must wrap a CUDA stream.
Status ConnectGpus(Communicator& communicator, Stream& stream);
// Calls Stream::SweepDevice on all streams, and returns whether all are idle.
using SweepStreams = bool (*)();
// Returns a function that frees the communicator's GPU memory after the communicator is gone, or
// null if it has none. The function frees nothing while other calls may be pending, because
// cuMemFree synchronizes the device.
std::function<void(SweepStreams)> PrepareToFree(Communicator& communicator);

// The exit handler calls this. hccl cannot see a graph's replay until the GPU reaches it, so a
// background thread synchronizes each context that has captured calls. The returned function says
// whether any is still busy.
std::function<bool()> WatchForReplays();

// These call no CUDA. See failure_tracker.h.

// Records that the program has been given the communicator's error, if it has one.
void MarkErrorRead(Communicator& communicator);
// Does what MarkErrorRead does, and releases the streams that the error holds.
void ReleaseStreams(Communicator& communicator);
// Does what ReleaseStreams does, and stops later failures from holding a stream, because the
// communicator's graphs may be launched after its end. Returns its error if that held a stream and
// the program has not read it.
Status ReleaseStreamsForGood(Communicator& communicator);
void ReleaseStreamsAtExit();
// The communicator has a new timeout, which its pending and captured calls follow too.
void UpdateTimeout(Communicator& communicator);

}  // namespace hccl::cuda
