#include "nccl/gpu.h"

namespace hccl::nccl {

StatusOr<Gpu> GpuNumbered(int ordinal) {
  HCCL_RETURN_IF_ERROR(cuda::LoadDriver());
  int count = 0;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuDeviceGetCount, &count));
  if (ordinal < 0 || ordinal >= count) {
    return Error(hcclInvalidArgument, "there is no device %d: CUDA shows %d", ordinal, count);
  }
  CUdevice device = 0;
  Gpu gpu = {nullptr, ordinal};
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuDeviceGet, &device, ordinal));
  // The context is never released, since memory from ncclMemAlloc may outlive every communicator.
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuDevicePrimaryCtxRetain, &gpu.context, device));
  return gpu;
}

StatusOr<Gpu> CurrentGpu() {
  HCCL_RETURN_IF_ERROR(cuda::LoadDriver());
  Gpu gpu = {};
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuCtxGetCurrent, &gpu.context));
  if (gpu.context == nullptr) return GpuNumbered(0);
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuCtxGetDevice, &gpu.ordinal));
  return gpu;
}

}  // namespace hccl::nccl
