// Pinned host memory, and the deferred freeing of CUDA resources. Freeing one may synchronize the
// whole device, so it happens only in calls that are documented to wait.
#pragma once

#include <functional>
#include <memory>

#include "cuda/driver/driver.h"
#include "cuda/entry.h"

namespace hccl::cuda {

// A context with its id. cudaDeviceReset keeps the handle, but changes the id and frees the
// resources.
struct ContextRef {
  static ContextRef Of(CUcontext context) { return {context, IdOf(context).value_or(0)}; }
  static StatusOr<ContextRef> Current();
  bool operator==(const ContextRef&) const = default;

  CUcontext context = nullptr;
  uint64_t id = 0;
};

struct PinnedMemory {
  std::span<std::byte> bytes;
  CUdeviceptr on_device;
  ContextRef owner;
  HostHeap heap;

  // This deleter caches the memory for reuse and calls no CUDA function, so any thread may run it.
  struct Spare {
    void operator()(PinnedMemory* memory) const;
  };
};
using Pinned = std::unique_ptr<PinnedMemory, PinnedMemory::Spare>;

// Returns uninitialised memory that is pinned for the current context.
StatusOr<Pinned> Pin(size_t bytes, HostHeap heap);

// Any thread may call it. `free` runs with the context current, or never if that has been reset.
void FreeLater(ContextRef owner, std::function<void()> free);
// Runs the deferred frees, and frees the cached pinned memory, of this context only: another
// context may have a stream that waits for a call which the caller has yet to make. For the same
// reason it frees nothing, and returns false, while this context has a pending call or a held
// stream.
bool RunDeferredFrees(CUcontext context);

}  // namespace hccl::cuda
