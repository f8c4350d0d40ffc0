// The entry points for memory. Unlike hcclMemAlloc, ncclMemAlloc allocates on the current GPU.
#include "nccl/communicator.h"
#include "nccl/variables.h"

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return Enter(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Required(pointer, "the place for the pointer"));
    *pointer = nullptr;
    if (size == 0) return OkStatus();
    HCCL_ASSIGN_OR_RETURN(const Gpu gpu, CurrentGpu());
    const cuda::Scope scope(gpu.context);
    CUdeviceptr address = 0;
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuMemAlloc, &address, size));
    *pointer = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    return OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclMemAlloc);

ncclResult_t ncclMemFree(void* pointer) {
  return Enter(__func__, [&] {
    if (pointer == nullptr) return OkStatus();
    HCCL_RETURN_IF_ERROR(cuda::LoadDriver());
    HCCL_ASSIGN_OR_RETURN(CUcontext owner, cuda::ContextOfMemory(pointer));
    if (owner == nullptr) return Error(hcclInvalidArgument, "%p is not from ncclMemAlloc", pointer);
    const cuda::Scope scope(owner);
    return HCCL_CUDA(cuMemFree, cuda::AddressOf(pointer));
  });
}
HCCL_NCCL_ALIAS(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t size, void** handle) {
  return Enter(__func__, [&] {
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_ASSIGN_OR_RETURN(hcclComm* const inner, communicator->Use());
    if (handle != nullptr && !MayRegisterBuffers()) {
      *handle = nullptr;
      return OkStatus();
    }
    const cuda::Scope scope(communicator->gpu().context);
    return Outcome(hcclCommRegister(inner, buffer, size, handle));
  });
}
HCCL_NCCL_ALIAS(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return Enter(__func__, [&] {
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    hcclComm* const inner = communicator->IfAlive();
    return inner != nullptr ? Outcome(hcclCommDeregister(inner, handle)) : OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclCommDeregister);
