#include "cuda/pinned.h"

#include "base/mutex.h"
#include "base/parse.h"
#include "base/process.h"
#include "cuda/failure_tracker.h"
#include "cuda/memory_type.h"

namespace hccl::cuda {
namespace {

struct Deferred {
  ContextRef owner;
  std::function<void()> free;
};

struct DeferredFrees {
  Mutex mutex;
  std::vector<std::unique_ptr<PinnedMemory>> spares ABSL_GUARDED_BY(mutex);
  std::vector<Deferred> frees ABSL_GUARDED_BY(mutex);
};

Pinned TakeSpare(size_t bytes, ContextRef owner) {
  DeferredFrees& pending = PerProcess<DeferredFrees>();
  const MutexLock lock(pending.mutex);
  const auto found = std::ranges::find_if(pending.spares, [&](const auto& each) {
    return each->bytes.size() == bytes && each->owner == owner;
  });
  if (found == pending.spares.end()) return nullptr;
  Pinned spare(found->release());
  pending.spares.erase(found);
  return spare;
}

template <typename T, typename Predicate>
std::vector<T> TakeIf(std::vector<T>& from, Predicate taken) {
  const auto first = std::stable_partition(from.begin(), from.end(), std::not_fn(taken));
  std::vector<T> result(std::make_move_iterator(first), std::make_move_iterator(from.end()));
  from.erase(first, from.end());
  return result;
}

}  // namespace

void PinnedMemory::Spare::operator()(PinnedMemory* memory) const {
  DeferredFrees& pending = PerProcess<DeferredFrees>();
  const MutexLock lock(pending.mutex);
  pending.spares.emplace_back(memory);
}

StatusOr<ContextRef> ContextRef::Current() {
  CUcontext context = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuCtxGetCurrent, &context));
  return Of(context);
}

StatusOr<Pinned> Pin(size_t bytes, HostHeap heap) {
  HCCL_ASSIGN_OR_RETURN(const ContextRef owner, ContextRef::Current());
  if (Pinned spare = TakeSpare(bytes, owner)) return spare;

  // The memory is ours and not the driver's, so engines can use it even once a context is gone.
  HCCL_ASSIGN_OR_RETURN(const std::span<std::byte> allocation, heap.allocate(bytes));
  PinnedMemory memory = {allocation.first(bytes), 0, owner, heap};
  Status status =
      HCCL_CUDA(cuMemHostRegister, allocation.data(), bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
  if (status.ok()) {
    status = HCCL_CUDA(cuMemHostGetDevicePointer, &memory.on_device, allocation.data(), 0);
    if (status.ok()) return Pinned(new PinnedMemory(memory));
    driver().cuMemHostUnregister(allocation.data());
  }
  heap.free(allocation.data()).IgnoreError();
  return WithContext(status, "cannot pin " + FormatBytes(bytes));
}

Status RequirePinned(const void* pointer, size_t bytes, const char* what) {
  HCCL_RETURN_IF_ERROR(LoadDriver());
  if (MemoryTypeOf(pointer) == MemoryType::kPinned && bytes <= UINTPTR_MAX - AddressOf(pointer) &&
      MemoryTypeOf(static_cast<const std::byte*>(pointer) + (bytes - 1)) == MemoryType::kPinned) {
    return OkStatus();
  }
  return Error(hcclInvalidArgument,
               "%s, %d bytes at %p, must be pinned host memory, from cudaHostAlloc or "
               "cudaHostRegister",
               what, bytes, pointer);
}

void FreeLater(ContextRef owner, std::function<void()> free) {
  DeferredFrees& pending = PerProcess<DeferredFrees>();
  const MutexLock lock(pending.mutex);
  pending.frees.push_back({owner, std::move(free)});
}

bool RunDeferredFrees(CUcontext context) {
  const Scope scope(context);
  const ContextRef now = ContextRef::Of(context);
  if (HasBlockedStream(now.id)) return false;
  DeferredFrees& pending = PerProcess<DeferredFrees>();
  MutexLock lock(pending.mutex);
  const auto spares =
      TakeIf(pending.spares, [&](const auto& each) { return each->owner.context == context; });
  const auto frees =
      TakeIf(pending.frees, [&](const auto& each) { return each.owner.context == context; });
  lock.Unlock();
  for (const auto& spare : spares) {
    if (spare->owner == now) driver().cuMemHostUnregister(spare->bytes.data());
    spare->heap.free(spare->bytes.data()).IgnoreError();
  }
  for (const Deferred& deferred : frees) {
    if (deferred.owner == now) deferred.free();
  }
  return true;
}

}  // namespace hccl::cuda
