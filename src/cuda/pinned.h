// Host memory that a GPU can reach, and the freeing of CUDA's resources. To free one may wait for
// the whole device, so that happens only in calls that are known to.
#pragma once

#include <functional>
#include <memory>

#include "cuda/driver/driver.h"
#include "cuda/entry.h"

namespace hccl::cuda {

// A context in one of its lives. cudaDeviceReset keeps the handle, but not the id or the resources.
struct Owner {
  static Owner Of(CUcontext context) { return {context, IdOf(context).value_or(0)}; }
  static StatusOr<Owner> Current();
  bool operator==(const Owner&) const = default;

  CUcontext context = nullptr;
  uint64_t id = 0;
};

struct PinnedMemory {
  std::span<std::byte> bytes;
  CUdeviceptr on_device;
  Owner owner;
  HostHeap heap;

  // It keeps the memory for another use and calls no CUDA, so any thread may do it.
  struct Spare {
    void operator()(PinnedMemory* memory) const;
  };
};
using Pinned = std::unique_ptr<PinnedMemory, PinnedMemory::Spare>;

// With any contents, for the current context.
StatusOr<Pinned> Pin(size_t bytes, HostHeap heap);

// Any thread may call it. `free` runs with the context current, or never if that has been reset.
void FreeLater(Owner owner, std::function<void()> free);
// Does that, and frees the spare pinned memory, for this context alone: another may have a stream
// that waits for a call which the caller has yet to make. For that reason it also frees nothing,
// and returns false, while this one has a pending call or a held stream.
bool FreeLeftovers(CUcontext context);

}  // namespace hccl::cuda
