// A process that exits with calls pending on its CUDA streams.
#include <gmock/gmock.h>

#include "cuda/gpus.h"

namespace hccl::test {
namespace {

constexpr size_t kValues = 300'000;

// Like CUDA's runtime, it registers its teardown after the communicator was made, and waits for the
// device there.
void TearDownCudaAtExit() {
  static CUcontext context = nullptr;
  EXPECT_CUDA_OK(cuInit(0));
  EXPECT_CUDA_OK(cuDevicePrimaryCtxRetain(&context, 0));
  EXPECT_EQ(std::atexit([] {
              static std::atomic<bool> ended = false;
              std::thread([] {
                cuCtxSetCurrent(context);
                cuCtxSynchronize();
                ended = true;
              }).detach();
              if (!BecomesTrue([] { return ended.load(); })) _exit(2);
            }),
            0);
}

// Rank 0 exits inside `body`, and so destroys nothing.
void WithLateCuda(const Variables& settings, const std::function<void(Rank&, Gpu&)>& body) {
  InRankProcesses(2, settings, [&](Rank& self) {
    if (self.rank == 0) TearDownCudaAtExit();
    Gpu gpu(self.rank, self.rank == 0 ? HCCL_STREAM_HOLD_ON_FAILURE : 0);
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    body(self, gpu);
  });
}

[[noreturn]] void Exit() {
  std::exit(testing::Test::HasFailure() ? 1 : 0);  // NOLINT(concurrency-mt-unsafe)
}

// It stands for a kernel that is still running when the exit begins.
void DelayUntilExit(const Gpu& gpu, std::chrono::milliseconds delay) {
  std::thread([latch = Latch(gpu), delay] {
    std::this_thread::sleep_for(delay);
    latch.Open();
  }).detach();
}

TEST(CudaExit, DeliversPendingCallsAndReplays) {
  for (const char* path : {"host", "peer", "replay"}) {
    const bool replays = path[0] == 'r';
    WithLateCuda({{"HCCL_CUDA_PATH", replays ? "host" : path}}, [&](Rank& self, Gpu& gpu) {
      int32_t* values = gpu.Holding(std::vector<int32_t>(kValues, self.rank + 1));
      int32_t* message = gpu.Holding<int32_t>({self.rank == 0 ? 7 : 0});
      const auto calls = [&] {
        EXPECT_HCCL_OK(
            hcclAllReduce(values, values, kValues, hcclInt32, hcclSum, self.comm, gpu.stream));
        EXPECT_HCCL_OK(self.rank == 0 ? hcclSend(message, 1, hcclInt32, 1, self.comm, gpu.stream)
                                      : hcclRecv(message, 1, hcclInt32, 0, self.comm, gpu.stream));
      };
      const Replay replay(gpu, [&] {
        if (replays) calls();
      });
      // For a replay, longer than an exit waits for work that it cannot see moving.
      if (self.rank == 0) DelayUntilExit(gpu, std::chrono::milliseconds(replays ? 2300 : 100));
      for (int run = 0; run < 2; ++run) replays ? replay.Launch(gpu.cuda) : calls();
      if (self.rank == 0) Exit();
      EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
      EXPECT_EQ(gpu.Read(values, kValues), std::vector<int32_t>(kValues, 6));
      EXPECT_EQ(gpu.Read(message, 1)[0], 7);
    });
  }
}

TEST(CudaExit, DeliversAReplaysSendFromBehindItsReceive) {
  SKIP_IF_LAUNCHES_BLOCK();
  WithLateCuda({}, [](Rank& self, Gpu& gpu) {
    int32_t* values = gpu.Holding<int32_t>({self.rank == 1 ? 7 : 0, 0});
    const Replay replay(gpu, [&] {
      if (self.rank == 0) {
        EXPECT_HCCL_OK(hcclRecv(values, 1, hcclInt32, 1, self.comm, gpu.stream));
      }
      EXPECT_HCCL_OK(hcclSend(values, 1, hcclInt32, 1 - self.rank, self.comm, gpu.stream));
      if (self.rank == 1) {
        EXPECT_HCCL_OK(hcclRecv(values + 1, 1, hcclInt32, 0, self.comm, gpu.stream));
      }
    });
    // Longer than an exit waits for an ordinary receive.
    if (self.rank == 1) DelayUntilExit(gpu, std::chrono::milliseconds(2300));
    replay.Launch(gpu.cuda);
    if (self.rank == 0) Exit();
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
    EXPECT_EQ(gpu.Read(values + 1, 1)[0], 7);
  });
}

TEST(CudaExit, DoesNotWaitForTheGpuWithNoCommunicatorLeft) {
  if (!OnMock()) GTEST_SKIP() << "only the mock counts calls";
  InProcesses(1, {}, [](int /*index*/) {
    // It runs after hccl's handler.
    ASSERT_EQ(
        std::atexit([] {
          std::this_thread::sleep_for(std::chrono::milliseconds(50));  // For a thread to start.
          if (CallsOf("cuCtxSynchronize") > 0) _exit(2);
        }),
        0);
    hcclUniqueId id;
    hcclComm_t comm = nullptr;
    ASSERT_HCCL_OK(hcclGetUniqueId(&id));
    ASSERT_HCCL_OK(hcclCommInitRank(&comm, 1, id, 0));
    const Gpu gpu(0);
    const Replay replay(gpu, [&] { EXPECT_HCCL_OK(hcclBarrier(comm, gpu.stream)); });
    ASSERT_HCCL_OK(hcclCommDestroy(comm));
    Exit();
  });
}

TEST(CudaExit, ReleasesAHeldStreamAndSendsNothingFromBehindIt) {
  SKIP_IF_LAUNCHES_BLOCK();
  WithLateCuda({}, [](Rank& self, Gpu& gpu) {
    hcclComm_t doomed = nullptr;
    ASSERT_HCCL_OK(hcclCommSplit(self.comm, 0, self.rank, &doomed, nullptr));
    int32_t* value = gpu.Holding<int32_t>({1});
    const Replay forward(gpu, [&] {
      EXPECT_HCCL_OK(hcclBroadcast(value, value, 1, hcclInt32, 0, self.comm, gpu.stream));
    });
    const ScopedLog log;
    if (self.rank == 0) {
      EXPECT_HCCL_OK(hcclRecv(value, 1, hcclInt32, 1, doomed, gpu.stream));
    }
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    forward.Launch(gpu.cuda);
    if (self.rank == 0) {
      EXPECT_TRUE(log.Shows("holds its CUDA stream"));
      Exit();
    }
    EXPECT_HCCL_OK(hcclCommAbort(doomed));
    EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream), hcclRemoteError, "");
  });
}

TEST(CudaExit, ByAnErrorWaitsForNoPeer) {
  SKIP_IF_LAUNCHES_BLOCK();
  WithLateCuda({{"HCCL_TIMEOUT", "1h"}}, [](Rank& self, Gpu& gpu) {
    std::ignore = hcclBarrier(self.comm, nullptr);  // The failure may overtake it.
    if (self.rank == 0) {
      auto* value = gpu.Allocate<int32_t>(1);
      EXPECT_HCCL_OK(hcclAllReduce(value, value, 1, hcclInt32, hcclSum, self.comm, gpu.stream));
      std::exit(testing::Test::HasFailure() ? 1 : kIntendedError);  // NOLINT(concurrency-mt-unsafe)
    }
    hcclResult_t error = hcclSuccess;
    EXPECT_TRUE(BecomesTrue([&] {
      return hcclCommGetAsyncError(self.comm, &error) != hcclSuccess || error != hcclSuccess;
    }));
    EXPECT_THAT(hcclGetLastError(self.comm), testing::HasSubstr("exited with operations pending"));
  });
}

}  // namespace
}  // namespace hccl::test
