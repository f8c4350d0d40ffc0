// Shows that the mock's hazards fire. Each test has a process, and so a driver, of its own.
#include "cuda/mock/mock.h"

#include <cuda.h>
#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <new>
#include <thread>

// TSan would wait for a second at the end of each process.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "atexit_sleep_ms=0";
}

namespace {

#define CU(call) ASSERT_EQ(call, CUDA_SUCCESS)

pid_t Spawn(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(120);
  body();
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure());
}

void Join(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// Long enough that what is not blocked has probably run. No test needs it to have.
void Pause() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

class MockDriver : public testing::Test {
 protected:
  static constexpr size_t kBytes = 4096;

  void SetUp() override {
    if (!cuda_mock::InUse()) GTEST_SKIP() << "the real driver is in use";
  }

  void Start() {
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context_, 0));
    CU(cuCtxSetCurrent(context_));
    CU(cuStreamCreate(&first_, CU_STREAM_NON_BLOCKING));
    CU(cuStreamCreate(&second_, CU_STREAM_NON_BLOCKING));
    CU(cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING));
    CU(cuMemAlloc(&memory_, kBytes));
    CU(cuMemHostRegister(words_, sizeof(words_), 0));
  }

  void InProcess(const std::function<void()>& body, const char* variable = nullptr,
                 const char* value = "1") {
    Join(Spawn([&] {
      if (variable != nullptr) setenv(variable, value, 1);
      Start();
      body();
    }));
  }

  CUdeviceptr Word(int index) { return reinterpret_cast<CUdeviceptr>(&words_[index]); }
  void Hold(CUstream stream) { CU(cuStreamWaitValue64(stream, Word(0), 1, 0)); }
  void Release() { words_[0] = 1; }
  CUresult Mark(CUstream stream) { return cuStreamWriteValue64(stream, Word(1), 7, 0); }

  // `call` returns only after the held stream is released.
  void ExpectBlocked(const std::function<CUresult()>& call) {
    words_[0] = 0;
    Hold(first_);
    std::thread releaser([&] {
      Pause();
      Release();
    });
    EXPECT_EQ(call(), CUDA_SUCCESS);
    EXPECT_EQ(words_[0], 1u);
    releaser.join();
    CU(cuCtxSynchronize());
  }

  CUcontext context_ = nullptr;
  CUstream first_ = nullptr;
  CUstream second_ = nullptr;
  CUevent event_ = nullptr;
  CUdeviceptr memory_ = 0;
  std::atomic<uint64_t> words_[4] = {};
};

TEST_F(MockDriver, StreamsRunApartUnlessOrdered) {
  InProcess([&] {
    Hold(first_);
    CU(Mark(second_));
    CU(cuStreamSynchronize(second_));
    EXPECT_EQ(words_[1], 7u);
    EXPECT_EQ(cuStreamQuery(first_), CUDA_ERROR_NOT_READY);
    Release();
    CU(cuStreamSynchronize(first_));
    const auto follow = [&](CUstream stream) {
      cuEventRecord(event_, first_);
      return cuStreamWaitEvent(stream, event_, 0);
    };
    ExpectBlocked([&] { return follow(second_), cuStreamSynchronize(second_); });
    ExpectBlocked([&] { return follow(CU_STREAM_PER_THREAD), cuStreamSynchronize(nullptr); });
    ExpectBlocked([&] {
      follow(nullptr);
      Mark(CU_STREAM_PER_THREAD);
      return cuStreamSynchronize(CU_STREAM_PER_THREAD);
    });
  });
}

TEST_F(MockDriver, CallsBlockWhereTheDriversDo) {
  InProcess([&] {
    char pageable = 0;
    CUmodule module = nullptr;
    ExpectBlocked([&] { return cuMemcpyDtoHAsync(&pageable, memory_, 1, first_); });
    ExpectBlocked([&] { return cuMemcpyAsync(Word(2), Word(3), 8, first_); });
    ExpectBlocked([&] { return cuModuleLoadData(&module, ""); });
    ExpectBlocked([&] { return cuMemFree(memory_); });
  });
  InProcess([&] { ExpectBlocked([&] { return Mark(second_), cuStreamSynchronize(second_); }); },
            "CUDA_DEVICE_MAX_CONNECTIONS");
  InProcess([&] { ExpectBlocked([&] { return cuMemsetD8Async(memory_, 0, 1, first_); }); },
            "CUDA_LAUNCH_BLOCKING");
  InProcess([&] { ExpectBlocked([&] { return Mark(first_), Mark(first_); }); },
            "CUDA_MOCK_QUEUE_DEPTH", "2");
}

TEST_F(MockDriver, RefusesWhatTheDriverRefuses) {
  InProcess([&] {
    EXPECT_EQ(cuMemcpyAsync(memory_ + kBytes - 4, Word(0), 8, first_), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuStreamWaitValue64(first_, Word(0) + sizeof(words_), 0, 0),
              CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemHostRegister(&words_[1], 8, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    std::thread([&] { EXPECT_EQ(Mark(first_), CUDA_ERROR_INVALID_CONTEXT); }).join();
    Join(Spawn([] { EXPECT_EQ(cuInit(0), CUDA_ERROR_NOT_INITIALIZED); }));
  });
  InProcess(
      [&] {
        EXPECT_EQ(cuMemAlloc(&memory_, 1), CUDA_ERROR_UNKNOWN);
        CU(cuMemAlloc(&memory_, 1));
        EXPECT_EQ(CUDA_MOCK_FIND(cudaMockCount)("cuMemAlloc"), 3u);
      },
      "CUDA_MOCK_FAIL", "cuMemAlloc:2");
}

TEST_F(MockDriver, AbortsOnFaults) {
  EXPECT_DEATH((Start(), std::memset(reinterpret_cast<void*>(memory_), 0, 1)), "");  // NOLINT
  EXPECT_DEATH((pthread_setname_np(pthread_self(), "hccl-engine"), cuInit(0)), "hccl-engine");
  const auto write_on_another_device = [&] {
    const size_t sizes[] = {sizeof(void*), 0};
    const auto kernel = [](void** parameters, unsigned, unsigned) {
      CUDA_MOCK_FIND(cudaMockReach)(*static_cast<void**>(parameters[0]), 1, true);
    };
    CUDA_MOCK_FIND(cudaMockAddKernel)("write", kernel, sizes);
    Start();
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    void* parameters[] = {&memory_};
    CU(cuDevicePrimaryCtxRetain(&context_, 1));
    CU(cuCtxSetCurrent(context_));
    CU(cuModuleLoadData(&module, ""));
    CU(cuModuleGetFunction(&function, module, "write"));
    CU(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters, nullptr));
    CU(cuCtxSynchronize());
  };
  EXPECT_DEATH(write_on_another_device(), "device 1 has no access");
}

TEST_F(MockDriver, CapturesHaveRules) {
  InProcess([&] {
    CUgraph graph = nullptr;
    CU(cuStreamBeginCapture(first_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_EQ(cuMemAlloc(&memory_, 1), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    EXPECT_EQ(cuStreamEndCapture(first_, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CU(cuStreamBeginCapture(first_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CU(cuThreadExchangeStreamCaptureMode(&mode));
    CU(cuMemAlloc(&memory_, 1));
    CU(cuEventRecord(event_, first_));
    CU(cuStreamWaitEvent(second_, event_, 0));
    CU(Mark(second_));
    EXPECT_EQ(cuStreamEndCapture(first_, &graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  });
}

TEST_F(MockDriver, GraphsReplayTheirBranchesAndKeepTheirObjects) {
  InProcess([&] {
    CUgraph graph = nullptr;
    CU(cuStreamBeginCapture(first_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CU(cuEventRecord(event_, first_));
    CU(cuStreamWaitEvent(second_, event_, 0));
    Hold(first_);
    CU(Mark(second_));
    CU(cuEventRecord(event_, second_));
    CU(cuStreamWaitEvent(first_, event_, 0));
    CU(cuStreamEndCapture(first_, &graph));

    static std::atomic<CUresult> in_destructor = CUDA_SUCCESS;
    const auto destroy = [](void*) { in_destructor = cuCtxSynchronize(); };
    CUuserObject object = nullptr;
    CU(cuUserObjectCreate(&object, nullptr, destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    CU(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    CUgraphExec executable = nullptr;
    CU(cuGraphInstantiate(&executable, graph, 0));
    CU(cuGraphDestroy(graph));
    EXPECT_EQ(words_[1], 0u);
    CU(cuGraphLaunch(executable, first_));
    CU(cuGraphLaunch(executable, second_));
    CU(cuGraphExecDestroy(executable));
    while (words_[1].exchange(0) == 0) Pause();
    Pause();
    EXPECT_EQ(words_[1], 0u) << "the second launch overtook the first";
    EXPECT_EQ(in_destructor, CUDA_SUCCESS);
    Release();
    while (in_destructor == CUDA_SUCCESS) Pause();
    EXPECT_EQ(in_destructor, CUDA_ERROR_NOT_PERMITTED);
    EXPECT_EQ(words_[1], 7u);
  });
}

TEST_F(MockDriver, ProcessesShareMemoryThatAnIommuMayCorrupt) {
  struct Shared {
    CUipcMemHandle handle;
    std::atomic<int> step;
  };
  Shared& shared = *new (mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Shared();
  const pid_t owner = Spawn([&] {
    Start();
    CUdeviceptr opened = 0;
    CU(cuIpcGetMemHandle(&shared.handle, memory_));
    EXPECT_NE(cuIpcOpenMemHandle(&opened, shared.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), 0);
    for (shared.step = 1; shared.step == 1;) Pause();
    char bytes[2] = {};
    CU(cuMemcpyDtoH(bytes, memory_, 2));
    EXPECT_EQ(bytes[0], 'a');
    EXPECT_NE(bytes[1], 'a');
    int file = -1;
    CU(cuMemGetHandleForAddressRange(&file, memory_, getpagesize(),
                                     CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    EXPECT_EQ(read(file, &bytes[1], 1), 1);
    EXPECT_EQ(bytes[1], 'a');
  });
  InProcess([&] {
    while (shared.step == 0) Pause();
    CUdeviceptr opened = 0;
    CU(cuIpcOpenMemHandle(&opened, shared.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CU(cuMemcpyHtoD(opened, "aa", 2));
    setenv("CUDA_MOCK_CORRUPT_PEER", "1", 1);
    CU(cuMemcpyHtoD(opened + 1, "a", 1));
    CU(cuIpcCloseMemHandle(opened));
    setenv("CUDA_MOCK_NO_PEER", "1", 1);
    EXPECT_NE(cuIpcOpenMemHandle(&opened, shared.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), 0);
  });
  shared.step = 2;
  Join(owner);
}

}  // namespace
