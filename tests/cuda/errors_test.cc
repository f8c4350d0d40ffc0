#include <csignal>
#include <thread>

#include "cuda/gpus.h"

namespace hccl::test {
namespace {

constexpr size_t kManySegments = 2 << 20;

TEST(CudaFailure, ADeathReleasesTheStreamWhichServesTheSurvivors) {
  for (const char* path : {"host", "peer"}) {
    // The ranks are processes, so they count in shared memory how many have made their calls.
    void* const shared = mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(shared, MAP_FAILED);
    std::atomic<int>& callers = *new (shared) std::atomic<int>(0);
    const bool calls_block = std::getenv("CUDA_LAUNCH_BLOCKING") != nullptr;
    OnGpus(3, {{"HCCL_CUDA_PATH", path}}, [&](Rank& self, Gpu& gpu) {
      ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
      auto* values = gpu.Allocate<int32_t>(kManySegments);
      // If calls block, rank 2 cannot wait for them, and its death may overtake even this barrier.
      std::ignore = hcclBarrier(self.comm, nullptr);
      if (self.rank == 2) {
        std::ignore = BecomesTrue([&] { return calls_block || callers == 2; });
        std::ignore = raise(SIGKILL);
      }
      bool submitted = false;
      for (const size_t count : {kManySegments / 8, size_t{1}}) {
        submitted |= hcclAllReduce(values, values, count, hcclInt32, hcclSum, self.comm,
                                   gpu.stream) == hcclSuccess;
      }
      EXPECT_TRUE(submitted || calls_block);
      ++callers;
      EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));

      // Recovery counts as reading the error.
      hcclComm_t rest = nullptr;
      ASSERT_HCCL_OK(hcclCommRecover(self.comm, &rest, nullptr));
      int32_t* value = gpu.Holding<int32_t>({self.rank + 1});
      EXPECT_HCCL_OK(hcclAllReduce(value, value, 1, hcclInt32, hcclSum, rest, gpu.stream));
      EXPECT_EQ(gpu.Read(value, 1)[0], 3);
      EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream),
                        submitted ? hcclRemoteError : hcclSuccess, "rank 2 died");
      EXPECT_HCCL_OK(hcclCommDestroy(rest));
    });
    munmap(shared, sizeof(callers));
  }
}

TEST(CudaFailure, AnOldErrorOnTheStreamDoesNotStopANewCommunicatorConnecting) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    hcclComm_t doomed = nullptr;
    ASSERT_HCCL_OK(hcclCommSplit(self.comm, 0, self.rank, &doomed, nullptr));
    int32_t* value = gpu.Holding<int32_t>({self.rank + 1});
    ASSERT_HCCL_OK(hcclRecv(value, 1, hcclInt32, 1 - self.rank, doomed, gpu.stream));
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    ASSERT_HCCL_OK(hcclCommAbort(doomed));
    EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));

    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    value = gpu.Holding<int32_t>({self.rank + 1});
    EXPECT_HCCL_OK(hcclAllReduce(value, value, 1, hcclInt32, hcclSum, self.comm, gpu.stream));
    EXPECT_EQ(gpu.Read(value, 1)[0], 3);
  });
}

TEST(CudaFailure, AnAbortReleasesACallerThatCudaHasBlocked) {
  InOneThread(2, kSerialised, [](auto& comms, auto& gpus) {
    Gpu& gpu = gpus[0];
    auto* values = gpu.Allocate<int32_t>(kManySegments);
    const uint64_t waits = CallsOf("cuStreamWaitValue64");
    std::jthread aborter([&] {
      // Rank 1 never calls, so the first wait never ends, and more operations follow it than the
      // queue holds. The real driver shows no such state.
      if (OnMock()) {
        EXPECT_TRUE(BecomesTrue([&] { return CallsOf("cuStreamWaitValue64") > waits; }));
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
      }
      EXPECT_HCCL_OK(hcclCommAbort(comms[0]));
    });
    const hcclResult_t submitted =
        hcclAllReduce(values, values, kManySegments, hcclInt32, hcclSum, comms[0], gpu.stream);
    EXPECT_EQ(submitted == hcclSuccess ? hcclStreamSynchronize(gpu.stream) : submitted,
              hcclAborted);
  });
}

TEST(CudaFailure, AStuckStreamIsNamedAndDoesNotHoldUpTheEnd) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    auto* value = gpu.Allocate<float>(1);
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    ASSERT_HCCL_OK(hcclCommSetTimeout(self.comm, self.rank == 0 ? 500 : 60'000));
    const std::optional<Latch> latch = self.rank == 1 ? std::optional(Latch(gpu)) : std::nullopt;
    ASSERT_HCCL_OK(hcclAllReduce(value, value, 1, hcclFloat, hcclSum, self.comm, gpu.stream));
    EXPECT_HCCL_ERROR(hcclCommDestroy(std::exchange(self.comm, nullptr)), hcclTimeout, "rank 1");
    if (latch) latch->Open();
    EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream), hcclTimeout, "");
  });
  OnGpus(1, {}, [](Rank& self, Gpu& gpu) {
    const Latch latch(gpu);
    ASSERT_HCCL_OK(hcclBarrier(self.comm, gpu.stream));
    ASSERT_HCCL_OK(hcclCommSetTimeout(self.comm, 100));  // It reaches the pending call.
    EXPECT_HCCL_ERROR(hcclCommDestroy(std::exchange(self.comm, nullptr)), hcclTimeout,
                      "the CUDA stream has not reached it in 0.2 s");
    latch.Open();
    EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream), hcclTimeout, "");
  });
}

TEST(CudaFailure, ADriverErrorInMidCallFailsEveryRank) {
  // A failed call's copies up no longer wait for its copies down. That spoils only its undefined
  // output, but TSan would report it.
  const Variables settings =
      kSanitized ? Variables{{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}} : Variables{};
  for (const char* failing : {"cuMemcpyAsync:1", "cuMemcpyAsync:7", "cuStreamWaitValue64:2"}) {
    OnGpus(2, settings, [&](Rank& self, Gpu& gpu) {
      if (!OnMock()) return;
      auto* values = gpu.Allocate<int32_t>(kManySegments);
      std::ignore = hcclBarrier(self.comm, nullptr);  // The failure may overtake it.
      // No other thread reads the environment between calls of the driver.
      const ScopedEnvironment fault(self.rank == 0 ? Variables{{"CUDA_MOCK_FAIL", failing}}
                                                   : Variables{});
      const hcclResult_t submitted =
          hcclAllReduce(values, values, kManySegments, hcclInt32, hcclSum, self.comm, gpu.stream);
      EXPECT_TRUE(self.rank == 1 || Gave(submitted, hcclUnhandledCudaError, "cu"));
      const hcclResult_t ended = hcclStreamSynchronize(gpu.stream);
      EXPECT_TRUE(ended != hcclSuccess || (self.rank == 1 && submitted != hcclSuccess));
    });
  }
}

TEST(CudaFailure, AFaultOfTheGpuDoesNotHoldUpTheEnd) {
  if (!OnMock()) GTEST_SKIP() << "only the mock can fake a fault";
  OnGpus(1, {}, [](Rank& self, Gpu& gpu) {
    const Latch latch(gpu);
    ASSERT_HCCL_OK(hcclBarrier(self.comm, gpu.stream));
    {
      const ScopedEnvironment fault(Variables{{"CUDA_MOCK_FAIL", "cuStreamQuery:1"}});
      EXPECT_HCCL_ERROR(hcclCommDestroy(std::exchange(self.comm, nullptr)), hcclUnhandledCudaError,
                        "cuStreamQuery");
    }
    latch.Open();
    EXPECT_EQ(hcclStreamSynchronize(gpu.stream), hcclUnhandledCudaError);
  });
}

TEST(CudaStaging, IsSharedByStreamsThatTakeTurnsButNotByThoseThatOverlap) {
  SKIP_IF_LAUNCHES_BLOCK();
  if (!OnMock()) GTEST_SKIP() << "only the mock counts calls";
  OnGpus(1, {}, [](Rank& self, Gpu& first) {
    hcclComm_t other = nullptr;
    ASSERT_HCCL_OK(hcclCommSplit(self.comm, 0, 0, &other, nullptr));
    const auto copy = [](int32_t* values, hcclComm_t comm, const Gpu& gpu) {
      EXPECT_HCCL_OK(hcclAllReduce(values, values + 1, 1, hcclInt32, hcclSum, comm, gpu.stream));
    };
    constexpr int kStreams = 8;
    const uint64_t before = CallsOf("cuMemHostRegister");
    std::deque<Gpu> gpus;
    for (int32_t i = 0; i < kStreams; ++i) {
      int32_t* values = gpus.emplace_back(0).Holding<int32_t>({i, -1});
      copy(values, self.comm, gpus.back());
      EXPECT_EQ(gpus.back().Read(values + 1, 1)[0], i);
    }
    // Each has pinned only the page of its gates.
    EXPECT_EQ(CallsOf("cuMemHostRegister") - before, kStreams);

    int32_t* late = first.Holding<int32_t>({7, -1});
    int32_t* early = gpus[0].Holding<int32_t>({8, -1});
    const Latch latch(first);
    copy(late, other, first);
    copy(early, self.comm, gpus[0]);
    EXPECT_EQ(CallsOf("cuMemHostRegister") - before, kStreams + 1);
    latch.Open();
    EXPECT_EQ(first.Read(late + 1, 1)[0], 7);
    EXPECT_EQ(gpus[0].Read(early + 1, 1)[0], 8);
    EXPECT_HCCL_OK(hcclCommDestroy(other));
  });
}

TEST(CudaLeftovers, OfOneGpuAreNotFreedWithAnothersStream) {
  InProcesses(1, {}, [](int /*index*/) {
    if (!OnMock()) return;
    const Gpu busy(0);
    hcclStream_t captured = nullptr;
    CUgraph graph = nullptr;
    EXPECT_CUDA_OK(cuStreamBeginCapture(busy.cuda, CU_STREAM_CAPTURE_MODE_GLOBAL));
    ASSERT_HCCL_OK(hcclStreamFromCuda(&captured, busy.cuda));
    EXPECT_HCCL_OK(hcclStreamDestroy(captured));  // It may free nothing yet.
    EXPECT_CUDA_OK(cuStreamEndCapture(busy.cuda, &graph));
    const Latch latch(busy);
    std::ignore = Gpu(1).context;  // It would wait for the latch, if it freed for both.
    latch.Open();
    EXPECT_CUDA_OK(cuGraphDestroy(graph));
  });
}

TEST(CudaLeftovers, AreNotFreedWhileAReceiveWaitsForTheCallersNextCall) {
  SKIP_IF_LAUNCHES_BLOCK();
  if (!OnMock()) GTEST_SKIP() << "real streams may share a queue of the device";
  OnGpus(2, {{"HCCL_TIMEOUT", "10s"}, {"HCCL_CUDA_PATH", "peer"}}, [](Rank& self, Gpu& gpu) {
    const Gpu receiver(self.rank);
    int32_t* values = gpu.Holding<int32_t>({self.rank + 1, 0});
    const auto connect_and_end = [&] {
      hcclComm_t comm = nullptr;
      ASSERT_HCCL_OK(hcclCommSplit(self.comm, 0, 0, &comm, nullptr));
      EXPECT_HCCL_OK(hcclCommConnectGpus(comm, gpu.stream));
      EXPECT_HCCL_OK(hcclCommDestroy(comm));
    };
    connect_and_end();  // The first loads the kernel.
    const int peer = 1 - self.rank;
    ASSERT_HCCL_OK(hcclRecv(values + 1, 1, hcclInt32, peer, self.comm, receiver.stream));
    connect_and_end();
    connect_and_end();
    std::ignore = Gpu(self.rank).context;
    ASSERT_HCCL_OK(hcclSend(values, 1, hcclInt32, peer, self.comm, gpu.stream));
    EXPECT_EQ(receiver.Read(values + 1, 1)[0], peer + 1);
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
  });
}

TEST(CudaMistake, GetsAClearErrorAndBreaksNothing) {
  OnGpus(1, {{"HCCL_CUDA_STAGING", "1M"}}, [](Rank& self, Gpu& gpu) {
    float* on_gpu = gpu.Holding(std::vector<float>(1 << 19, 2));
    float on_host = 0;
    hcclWindow_t window = nullptr;
    const ScopedStream plain;
    const auto sum = [&](const float* from, float* to, hcclStream_t stream) {
      return hcclAllReduce(from, to, 1, hcclFloat, hcclSum, self.comm, stream);
    };
    EXPECT_HCCL_ERROR(sum(on_gpu, on_gpu, nullptr), hcclInvalidArgument, "hcclStreamFromCuda");
    EXPECT_HCCL_ERROR(sum(&on_host, on_gpu, plain), hcclInvalidArgument, "hcclStreamFromCuda");
    EXPECT_HCCL_ERROR(sum(on_gpu, &on_host, gpu.stream), hcclInvalidArgument,
                      "receive buffer is pageable");
    EXPECT_HCCL_ERROR(hcclCommWindowRegister(self.comm, on_gpu, 4, &window, 0), hcclInvalidArgument,
                      "a window must be in host memory");
    EXPECT_HCCL_ERROR(hcclStreamWriteValue(gpu.stream, reinterpret_cast<uint64_t*>(on_gpu), 1),
                      hcclInvalidArgument, "is on a GPU");
    EXPECT_HCCL_ERROR(hcclStreamBeginCapture(gpu.stream), hcclInvalidUsage,
                      "cudaStreamBeginCapture");
    EXPECT_HCCL_ERROR(hcclCommConnectGpus(self.comm, plain), hcclInvalidArgument,
                      "hcclStreamFromCuda");
    size_t counts[] = {1, 0};
    EXPECT_HCCL_ERROR(hcclAlltoAllvDynamic(on_gpu, 1, counts, nullptr, on_gpu + 1, (1 << 19) - 1,
                                           counts + 1, hcclFloat, self.comm, gpu.stream),
                      hcclInvalidUsage, "HCCL_CUDA_STAGING allows 1 MiB");
    void* registration = nullptr;
    EXPECT_HCCL_OK(hcclCommRegister(self.comm, on_gpu, 8, &registration));
    EXPECT_HCCL_OK(sum(on_gpu, on_gpu + 1, gpu.stream));
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
    EXPECT_HCCL_OK(hcclCommDeregister(self.comm, registration));
  });
  OnGpus(1, {{"HCCL_MODE", "host"}}, [](Rank& self, Gpu& gpu) {
    EXPECT_HCCL_ERROR(hcclBarrier(self.comm, gpu.stream), hcclInvalidUsage, "HCCL_MODE=host");
  });
  InProcesses(1, {}, [](int /*index*/) {
    hcclStream_t stream = nullptr;
    EXPECT_HCCL_ERROR(hcclStreamFromCuda(&stream, nullptr), hcclUnhandledCudaError,
                      "cudaSetDevice");
  });
}

}  // namespace
}  // namespace hccl::test
