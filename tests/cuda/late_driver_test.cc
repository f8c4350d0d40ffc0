// A program that is not linked to CUDA's driver, and loads it as CUDA's runtime does.
#include <cuda.h>
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <array>

#include "cuda/mock/mock.h"
#include "hccl/hccl.h"

namespace {

TEST(LateDriver, DeviceMemoryIsRefusedThoughNoStreamWasWrapped) {
  hcclUniqueId id;
  hcclComm_t comm = nullptr;
  ASSERT_EQ(hcclGetUniqueId(&id), hcclSuccess);
  ASSERT_EQ(hcclCommInitRank(&comm, 1, id, 0), hcclSuccess);
  std::array<float, 2> on_host = {};
  const auto copy = [&](const void* from, size_t count) {
    return hcclAllReduce(from, on_host.data(), count, hcclFloat, hcclSum, comm, nullptr);
  };
  ASSERT_EQ(copy(on_host.data(), 1), hcclSuccess);
  ASSERT_EQ(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), nullptr);

  void* const driver = dlopen(MOCK_DRIVER, RTLD_NOW);
  ASSERT_NE(driver, nullptr);
#define CALL(name, symbol, ...) \
  reinterpret_cast<decltype(&(name))>(dlsym(driver, symbol))(__VA_ARGS__)
  ASSERT_EQ(copy(on_host.data(), 2), hcclSuccess);
  int devices = 0;
  EXPECT_EQ(CALL(cuDeviceGetCount, "cuDeviceGetCount", &devices), CUDA_ERROR_NOT_INITIALIZED);

  CUcontext context = nullptr;
  CUdeviceptr address = 0;
  ASSERT_EQ(CALL(cuInit, "cuInit", 0), CUDA_SUCCESS);
  ASSERT_EQ(CALL(cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain", &context, 0), CUDA_SUCCESS);
  ASSERT_EQ(CALL(cuCtxSetCurrent, "cuCtxSetCurrent", context), CUDA_SUCCESS);
  ASSERT_EQ(CALL(cuMemAlloc, "cuMemAlloc_v2", &address, sizeof on_host), CUDA_SUCCESS);
  auto* const on_gpu = reinterpret_cast<uint64_t*>(address);  // NOLINT(performance-no-int-to-ptr)
  EXPECT_EQ(copy(on_gpu, 1), hcclInvalidArgument);
  EXPECT_THAT(hcclGetLastError(nullptr), testing::HasSubstr("is device memory"));
  EXPECT_EQ(hcclStreamWriteValue(nullptr, on_gpu, 1), hcclInvalidArgument);
  EXPECT_EQ(copy(on_host.data(), 1), hcclSuccess);
  EXPECT_EQ(hcclCommDestroy(comm), hcclSuccess);

  // The next communicator asks where the GPU is, to choose its NICs.
  ASSERT_EQ(hcclGetUniqueId(&id), hcclSuccess);
  ASSERT_EQ(hcclCommInitRank(&comm, 1, id, 0), hcclSuccess);
  EXPECT_EQ(CALL(cudaMockCount, "cudaMockCount", "cuDeviceGetPCIBusId"), 1);
  EXPECT_EQ(hcclCommDestroy(comm), hcclSuccess);
}

}  // namespace
