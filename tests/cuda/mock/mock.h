// What tests can ask of the mock of libcuda.so.1. They look it up at run time, so that they also
// run on the real driver.
//
// Read by cuInit:
//   CUDA_MOCK_DEVICES=2          how many devices there are
//   CUDA_MOCK_QUEUE_DEPTH=1024   how many operations a queue takes before it blocks its caller
//   CUDA_DEVICE_MAX_CONNECTIONS=1  a context has one queue, which runs in the order of submission
//   CUDA_LAUNCH_BLOCKING=1         launches and copies return when they have run
// Read by each call:
//   CUDA_MOCK_CORRUPT_PEER=1     copies and kernels corrupt what they write to IPC or peer memory
//   CUDA_MOCK_NO_PEER=1          IPC handles do not open, and peer access is unsupported
//   CUDA_MOCK_FAIL=cuMemAlloc:3  the third such call since the variable took this value fails
//
// It aborts on what would be a fault on a GPU or undefined in the driver, and on any call from one
// of hccl's own threads. A dma-buf is the allocation's memfd, positioned at the start of the range.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// `name` has no version suffix.
uint64_t cudaMockCount(const char* name);

// Runs a whole grid, on its stream's thread.
using CudaMockKernel = void (*)(void** parameters, unsigned blocks, unsigned threads);

// From now on every module has this kernel. `sizes` are those of its parameters, then 0.
void cudaMockAddKernel(const char* name, CudaMockKernel kernel, const size_t* sizes);

// For such a kernel: where the host can touch this memory, which the device must be able to reach.
void* cudaMockReach(const void* address, size_t bytes, bool writes);
}
#pragma GCC visibility pop

// One of the functions above, or null on the real driver.
#define CUDA_MOCK_FIND(name) reinterpret_cast<decltype(&(name))>(::cuda_mock::FindInDriver(#name))

namespace cuda_mock {

inline void* FindInDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

inline bool InUse() { return CUDA_MOCK_FIND(cudaMockCount) != nullptr; }

}  // namespace cuda_mock
