// Ranks of a program for NCCL. One thread drives them all, on as many GPUs as there are.
#pragma once

#include <cuda.h>
#include <gmock/gmock.h>
#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda/mock/mock.h"
#include "cuda/scoped_log.h"

namespace hccl::test {

using testing::HasSubstr;
using Floats = std::vector<float>;

inline testing::AssertionResult Gave(ncclResult_t result, ncclResult_t expected,
                                     const char* text = "") {
  const std::string message = ncclGetLastError(nullptr);
  if (result == expected && message.find(text) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << ncclGetErrorString(result) << ": " << message;
}

#define OK(call) EXPECT_TRUE(Gave(call, ncclSuccess))
#define REFUSED(call, result, text) EXPECT_TRUE(Gave(call, result, text))
#define CU(call) EXPECT_EQ(call, CUDA_SUCCESS)

inline ncclResult_t StateOf(ncclComm_t comm) {
  ncclResult_t state = ncclInternalError;
  OK(ncclCommGetAsyncError(comm, &state));
  return state;
}

// The first state other than `state`.
inline ncclResult_t StateAfter(ncclResult_t state, ncclComm_t comm) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (StateOf(comm) == state && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return StateOf(comm);
}

inline ncclUniqueId NewId() {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  return id;
}

inline ncclConfig_t NonBlocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

inline float Value(int rank, size_t index) {
  return static_cast<float>(index % 1009 + 2000 * rank);
}

inline constexpr size_t kCount = 1003;
inline constexpr int kRanks = 3;

// A rank's GPU and memory. It also has a stream, unless a test takes the default one.
struct Rank {
  explicit Rank(int number, size_t elements = kRanks * kCount) : rank(number), count(elements) {
    int devices = 1;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&devices));
    device = rank % devices;
    CU(cuDevicePrimaryCtxRetain(&context, device));
    Select();
    CU(cuStreamCreate(&own_stream, CU_STREAM_NON_BLOCKING));
    stream = own_stream;
    OK(ncclMemAlloc(reinterpret_cast<void**>(&input), count * sizeof(float)));
    OK(ncclMemAlloc(reinterpret_cast<void**>(&output), count * sizeof(float)));
    Fill(0);
  }

  void Free() const {
    OK(ncclMemFree(input));
    OK(ncclMemFree(output));
    CU(cuStreamDestroy(own_stream));
  }

  void Select() const { CU(cuCtxSetCurrent(context)); }

  void Fill(float extra) const {
    Floats values(count);
    for (size_t i = 0; i < count; ++i) values[i] = Value(rank, i) + extra;
    Select();
    CU(cuMemcpyHtoDAsync(CUdeviceptr(input), values.data(), count * sizeof(float), stream));
    CU(cuMemsetD8Async(CUdeviceptr(output), 0, count * sizeof(float), stream));
    CU(cuStreamSynchronize(stream));
  }

  // After the stream's work, the output starts with `elements` of `expected(index)`.
  void Expect(size_t elements, const std::function<float(size_t)>& expected) const {
    Floats found(elements);
    Select();
    CU(cuMemcpyDtoHAsync(found.data(), CUdeviceptr(output), elements * sizeof(float), stream));
    CU(cuStreamSynchronize(stream));
    for (size_t i = 0; i < elements; ++i)
      ASSERT_EQ(found[i], expected(i)) << "rank " << rank << ", element " << i;
  }

  ncclResult_t AllReduce(ncclRedOp_t op = ncclSum) const {
    return ncclAllReduce(input, output, count, ncclFloat, op, comm, stream);
  }

  int rank;
  size_t count;
  int device = 0;
  CUcontext context = nullptr;
  CUstream own_stream = nullptr;
  CUstream stream = nullptr;
  float* input = nullptr;
  float* output = nullptr;
  ncclComm_t comm = nullptr;
};

inline float SumOfAll(size_t i) { return Value(0, i) + Value(1, i) + Value(2, i); }

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(rank);
  }

  void TearDown() override {
    for (const Rank& each : ranks) OK(ncclCommDestroy(each.comm));
    for (const Rank& each : ranks) each.Free();
  }

  void InitAll() {
    ncclComm_t comms[kRanks];
    const int devices[] = {ranks[0].device, ranks[1].device, ranks[2].device};
    ASSERT_TRUE(Gave(ncclCommInitAll(comms, kRanks, devices), ncclSuccess));
    for (Rank& each : ranks) each.comm = comms[each.rank];
  }

  ncclResult_t Grouped(const std::function<ncclResult_t(Rank&)>& call) {
    OK(ncclGroupStart());
    for (Rank& each : ranks) OK(call(each));
    return ncclGroupEnd();
  }

  void ExpectToSum() {
    for (const Rank& each : ranks) each.Fill(0);
    OK(Grouped([](Rank& r) { return r.AllReduce(); }));
    for (const Rank& each : ranks) each.Expect(each.count, SumOfAll);
  }

  std::vector<Rank> ranks;
};

}  // namespace hccl::test
