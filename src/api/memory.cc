#include "api/memory.h"

#include "api/entry.h"
#include "base/mutex.h"
#include "base/shared_heap.h"
#include "cuda/entry.h"

namespace hccl {
namespace {

// Keeps the communicators' view of the allocations in step with the heap.
struct AllocationLock {
  Mutex mutex;
};

}  // namespace

void RegisterAllocations(Communicator& communicator) {
  const MutexLock lock(PerProcess<AllocationLock>().mutex);
  for (const std::span<std::byte> each : SharedHeap::Get().Allocations())
    communicator.RegisterAllocation(each);
}

StatusOr<std::span<std::byte>> AllocateShared(size_t bytes) {
  const MutexLock lock(PerProcess<AllocationLock>().mutex);
  HCCL_ASSIGN_OR_RETURN(const std::span<std::byte> memory, SharedHeap::Get().Allocate(bytes));
  PerProcess<Communicators>().ForEach([&](Communicator& each) { each.RegisterAllocation(memory); });
  return memory;
}

Status FreeShared(void* pointer) {
  const MutexLock lock(PerProcess<AllocationLock>().mutex);
  const std::span<std::byte> memory = SharedHeap::Get().Find(pointer);
  if (memory.empty()) {
    return Error(hcclInvalidArgument,
                 "%p is not from this process's hcclMemAlloc, or is already freed", pointer);
  }
  Status status;
  PerProcess<Communicators>().ForEach(
      [&](Communicator& each) { status.Update(each.DeregisterAllocation(memory)); });
  if (status.ok()) SharedHeap::Get().Free(pointer);
  return status;
}

}  // namespace hccl

using namespace hccl;

hcclResult_t hcclMemAlloc(void** ptr, size_t size) {
  return Enter(__func__, [&] {
    HCCL_RETURN_IF_ERROR(NotNull(ptr, "ptr"));
    *ptr = nullptr;
    if (size == 0) return OkStatus();
    HCCL_ASSIGN_OR_RETURN(const std::span<std::byte> memory, AllocateShared(size));
    *ptr = memory.data();
    return OkStatus();
  });
}

hcclResult_t hcclMemFree(void* ptr) {
  return Enter(__func__, [&] { return ptr != nullptr ? FreeShared(ptr) : OkStatus(); });
}

hcclResult_t hcclCommRegister(hcclComm_t comm, void* buff, size_t size, void** handle) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(NotNull(handle, "handle"));
    if (size > 0) HCCL_RETURN_IF_ERROR(NotNull(buff, "buff"));
    Registrations& registrations = communicator->registrations();
    std::span region(static_cast<std::byte*>(buff), size);
    if (size > 0 && communicator->settings().gpudirect) {
      if (const std::optional<uint64_t> id = cuda::RegisterForGpuDirect(registrations, region)) {
        *handle = HandleOf<void*>(*id);
        return OkStatus();
      }
    }
    // Links see only the staging memory of such a buffer.
    if (cuda::IsDeviceMemory(buff)) region = {};
    HCCL_ASSIGN_OR_RETURN(const uint64_t id, registrations.Add(region));
    *handle = HandleOf<void*>(id);
    return OkStatus();
  });
}

hcclResult_t hcclCommDeregister(hcclComm_t comm, void* handle) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    return handle != nullptr ? communicator->registrations().Remove(ValueOf(handle)) : OkStatus();
  });
}
