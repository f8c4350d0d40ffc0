/* hccl on CUDA streams. It needs no CUDA header: cudaStream_t and CUstream are this pointer. */
#ifndef HCCL_CUDA_H_
#define HCCL_CUDA_H_

#include "hccl/hccl.h"

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

struct CUstream_st;

/* Calls on `*stream` take CUDA's pointers, and are ordered with the other work of `cudaStream`,
   which may be a default stream or be in a capture. The stream pins host memory, so keep it for
   many calls. hcclStreamDestroy leaves `cudaStream` as it is, and may follow its destruction. */
hcclResult_t hcclStreamFromCuda(hcclStream_t* stream, struct CUstream_st* cudaStream);

/* When a call fails, its output is undefined. A stream from hcclStreamFromCuda then goes on, so a
   program that waits with CUDA's calls must ask hcclCommGetAsyncError before it uses the output.
   With this flag the stream stays blocked at the failed call, as it does with NCCL, and so does
   each replay of a graph that was captured on it. hcclCommReleaseStreams, hcclCommAbort,
   hcclCommDestroy and the exit of the process release it; hcclCommGetAsyncError does not. */
#define HCCL_STREAM_HOLD_ON_FAILURE 1U
hcclResult_t hcclStreamFromCudaWithFlags(hcclStream_t* stream, struct CUstream_st* cudaStream,
                                         unsigned int flags);
/* Releases the streams that the failure of `comm` holds, and holds none for it again. It does
   nothing if `comm` has not failed. Any thread may call it, and it makes no call of CUDA. */
hcclResult_t hcclCommReleaseStreams(hcclComm_t comm);

/* Lets the collectives of `comm` go from GPU to GPU, if all of its ranks share a host. All ranks
   call it, each with a stream of its GPU, on which it tests and times the copies. From then on each
   collective must have device memory of those GPUs on all ranks, or on none. Where the GPUs cannot
   reach each other, it logs why and succeeds, and data goes through the host as before. */
hcclResult_t hcclCommConnectGpus(hcclComm_t comm, hcclStream_t stream);

/* The ring through which kernels submit puts, with hccl/device.cuh. Of its fields, programs use
   only `done`, the number of puts that have ended. The padding keeps the writers on separate lines.
 */
#define HCCL_DEVICE_QUEUE_ENTRIES 64
#define HCCL_NO_SIGNAL (-1)
typedef struct {
  uint64_t number; /* From 1 up, and written last. */
  uint64_t sourceOffset;
  uint64_t bytes;
  uint64_t peerWinOffset;
  int32_t peer;
  int32_t sigIdx;
  uint64_t padding[3];
} hcclDevicePut_t;
typedef struct {
  uint64_t issued;
  uint64_t issuedPadding[15];
  uint64_t done;
  uint64_t donePadding[15];
  hcclDevicePut_t puts[HCCL_DEVICE_QUEUE_ENTRIES];
} hcclDeviceQueue_t;

/* Empties `*queue`, and has an engine serve the puts that one GPU's kernels submit to it, from
   `source` to `win`. Both are in mapped pinned memory, and must last until the queue is stopped.
   After a failure or a bad put, `done` holds HCCL_VALUE_FAILED and no later put runs. */
hcclResult_t hcclDeviceQueueStart(hcclDeviceQueue_t* queue, const void* source, size_t sourceBytes,
                                  hcclWindow_t win, hcclComm_t comm);
/* Waits for the puts that were submitted, and returns the queue's error. Later waits fail. */
hcclResult_t hcclDeviceQueueStop(hcclDeviceQueue_t* queue);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* HCCL_CUDA_H_ */
