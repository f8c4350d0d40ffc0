// Ranks with a GPU each, on the mock or on the real driver. They are processes, so that several
// can share one GPU, and so that each test can start the driver with its own variables.
#pragma once

#include <cuda.h>

#include <cstdlib>
#include <deque>

#include "api/trial.h"
#include "cuda/mock/mock.h"
#include "cuda/scoped_log.h"
#include "hccl/cuda.h"

#define EXPECT_CUDA_OK(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace hccl::test {

// A stream of the `index`th GPU, wrapping around. It makes that GPU's context current.
class Gpu {
 public:
  explicit Gpu(int index, unsigned flags = 0);
  Gpu(const Gpu&) = delete;
  ~Gpu();

  // It lasts as long as this object.
  template <typename T = std::byte>
  T* Allocate(size_t count) {
    return static_cast<T*>(AllocateBytes(count * sizeof(T)));
  }
  // Both wait for the stream.
  void Copy(void* to, const void* from, size_t bytes) const;
  template <typename T>
  std::vector<T> Read(const T* on_gpu, size_t count) const {
    std::vector<T> values(count);
    Copy(values.data(), on_gpu, count * sizeof(T));
    return values;
  }
  template <typename T>
  T* Holding(const std::vector<T>& values) {
    T* memory = Allocate<T>(values.size());
    Copy(memory, values.data(), values.size() * sizeof(T));
    return memory;
  }

  CUcontext context = nullptr;
  CUstream cuda = nullptr;
  hcclStream_t stream = nullptr;

 private:
  void* AllocateBytes(size_t bytes);

  std::vector<CUdeviceptr> allocations_;
};

// A trial's part, with its buffers and their guards on a GPU.
class GpuPart {
 public:
  GpuPart(const Trial& trial, int rank, Gpu& gpu);

  hcclResult_t Submit(hcclComm_t comm) { return part_.Submit(comm, gpu_.stream); }
  void Reset();
  // It waits with CUDA's own call.
  testing::AssertionResult Correct();
  Bytes Output() const { return part_.Output(); }
  std::span<std::byte> memory() const { return {on_gpu_, part_.memory().size()}; }

 private:
  Part part_;
  Gpu& gpu_;
  std::byte* on_gpu_;
};

// A CUDA graph of what `calls` does on the GPU's stream.
class Replay {
 public:
  Replay(const Gpu& gpu, const std::function<void()>& calls) {
    CUgraph graph = nullptr;
    EXPECT_CUDA_OK(cuStreamBeginCapture(gpu.cuda, CU_STREAM_CAPTURE_MODE_GLOBAL));
    calls();
    EXPECT_CUDA_OK(cuStreamEndCapture(gpu.cuda, &graph));
    EXPECT_CUDA_OK(cuGraphInstantiateWithFlags(&exec_, graph, 0));
    EXPECT_CUDA_OK(cuGraphDestroy(graph));
  }
  Replay(const Replay&) = delete;
  ~Replay() { EXPECT_CUDA_OK(cuGraphExecDestroy(exec_)); }

  void Launch(CUstream stream) const { EXPECT_CUDA_OK(cuGraphLaunch(exec_, stream)); }

 private:
  CUgraphExec exec_ = nullptr;
};

// Holds a stream's later work back until it is opened.
class Latch {
 public:
  explicit Latch(const Gpu& gpu);
  void Open() const { __atomic_store_n(word_, 1, __ATOMIC_RELEASE); }

 private:
  uint64_t* word_ = nullptr;
};

// An exit status by which such a process does not fail its test.
inline constexpr int kIntendedError = 42;

// The test's own process never starts the driver, which would not survive the fork.
void InProcesses(int count, const Variables& settings, const std::function<void(int)>& body);
// The driver destroys a graph's user objects later, on its own thread. The mock does so in order,
// so all earlier objects are gone once a new one is.
void AwaitUserObjectDestructors();
// Each has a rank of one communicator, which is made before any call of CUDA.
void InRankProcesses(int ranks, const Variables& settings, const std::function<void(Rank&)>& body);
void OnGpus(int ranks, const Variables& settings, const std::function<void(Rank&, Gpu&)>& body);
// One thread has all the ranks, each on a GPU of its own if there are enough.
void InOneThread(int ranks, const Variables& settings,
                 const std::function<void(std::vector<hcclComm_t>&, std::deque<Gpu>&)>& body);

// Calls of the driver so far. On the real one it is always 0.
uint64_t CallsOf(const char* name);
inline bool OnMock() { return cuda_mock::InUse(); }

// For a test that needs a call to return while its stream is blocked. scripts/test-gpu also runs
// the tests with this variable, under which no call does.
#define SKIP_IF_LAUNCHES_BLOCK() \
  if (std::getenv("CUDA_LAUNCH_BLOCKING") != nullptr) GTEST_SKIP() << "no call stays pending"

// Variables under which a wrong order of enqueuing deadlocks.
inline const Variables kSerialised = {{"CUDA_DEVICE_MAX_CONNECTIONS", "1"},
                                      {"CUDA_MOCK_QUEUE_DEPTH", "4"}};
Variables With(Variables some, const Variables& more);

// For each kind, calls of several sizes up to `most_bytes` a block, with any type and placement.
std::vector<Trial> AssortedTrials(int ranks, size_t most_bytes);

}  // namespace hccl::test
