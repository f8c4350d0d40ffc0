// The calls of CUDA's driver that hccl makes. libcuda is loaded on first use, so that the library
// loads without it. Only the application's own threads call these; engines never do.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "base/status.h"

namespace hccl::cuda {

// cuda.h turns several of these names into those of later versions, here and at each call alike.
#define HCCL_CUDA_FUNCTIONS(X)         \
  X(cuInit)                            \
  X(cuGetErrorString)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxSetCurrent)                   \
  X(cuCtxGetCurrent)                   \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxSynchronize)                  \
  X(cuCtxGetId)                        \
  X(cuCtxEnablePeerAccess)             \
  X(cuPointerGetAttributes)            \
  X(cuPointerSetAttribute)             \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuMemHostGetDevicePointer)         \
  X(cuMemGetHandleForAddressRange)     \
  X(cuMemcpyAsync)                     \
  X(cuMemcpy2DAsync)                   \
  X(cuIpcGetMemHandle)                 \
  X(cuIpcOpenMemHandle)                \
  X(cuIpcCloseMemHandle)               \
  X(cuStreamCreate)                    \
  X(cuStreamBeginCapture)              \
  X(cuStreamEndCapture)                \
  X(cuStreamDestroy)                   \
  X(cuStreamGetCtx)                    \
  X(cuStreamGetId)                     \
  X(cuStreamQuery)                     \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuStreamWaitValue64)               \
  X(cuStreamWriteValue32)              \
  X(cuStreamWriteValue64)              \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate)                \
  X(cuUserObjectRelease)               \
  X(cuGraphRetainUserObject)           \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphLaunch)                     \
  X(cuGraphDestroy)                    \
  X(cuGraphExecDestroy)                \
  X(cuModuleLoadData)                  \
  X(cuModuleGetFunction)               \
  X(cuLaunchKernel)

struct Driver {
#define HCCL_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  HCCL_CUDA_FUNCTIONS(HCCL_DECLARE)
#undef HCCL_DECLARE
  // cuStreamGetCaptureInfo_v2, since the plain name means another function in each toolkit.
  PFN_cuStreamGetCaptureInfo_v11030 cuStreamCaptureInfo;
};

// Loads and initialises the driver. Later calls give the same answer.
Status LoadDriver();
// After LoadDriver has succeeded.
const Driver& driver();

// hcclUnhandledCudaError, with the driver's own sentence.
Status Check(const char* call, CUresult result);
#define HCCL_CUDA(name, ...) ::hccl::cuda::Check(#name, ::hccl::cuda::driver().name(__VA_ARGS__))

inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Null for memory that CUDA does not know, and for that of its pools and of cuMemMap.
StatusOr<CUcontext> ContextOfMemory(const void* pointer);
// Unlike its handle, a context's id is never given to another, nor kept by cudaDeviceReset.
StatusOr<uint64_t> IdOf(CUcontext context);

// Makes a context current, and lets this thread allocate while a capture is open.
class Scope {
 public:
  explicit Scope(CUcontext context);
  Scope(const Scope&) = delete;
  ~Scope();

 private:
  const bool pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace hccl::cuda
