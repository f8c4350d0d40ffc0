#include <sys/mman.h>

#include <thread>

#include "cuda/gpus.h"

namespace hccl::test {
namespace {

TEST(Replays, RunEveryCallFromTheVeryFirst) {
  const std::vector<Trial> trials = AssortedTrials(2, (kSanitized ? 1 : 3) << 20);
  for (const Variables& settings :
       {Variables{}, With(kSerialised, {{"HCCL_TRANSPORT", "tcp"}, {"HCCL_ENGINES", "2"}})}) {
    OnGpus(2, settings, [&](Rank& self, Gpu& gpu) {
      std::deque<GpuPart> parts;
      for (const Trial& trial : trials) parts.emplace_back(trial, self.rank, gpu);
      const Replay replay(gpu, [&] {
        // Even the stream is made inside the capture, and is gone before any replay.
        hcclStream_t outer = gpu.stream;
        ASSERT_HCCL_OK(hcclStreamFromCuda(&gpu.stream, gpu.cuda));
        for (GpuPart& part : parts) ASSERT_HCCL_OK(part.Submit(self.comm));
        EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream), hcclInvalidUsage, "being captured");
        std::swap(outer, gpu.stream);
        EXPECT_HCCL_OK(hcclStreamDestroy(outer));
      });
      for (int run = 0; run < 2; ++run) {
        replay.Launch(gpu.cuda);
        for (GpuPart& part : parts) {
          EXPECT_TRUE(part.Correct());
          part.Reset();
        }
      }
    });
  }
}

TEST(Replays, TakeNewDataAndMixWithOrdinaryCalls) {
  OnGpus(2, {{"HCCL_CUDA_PATH", "peer"}}, [](Rank& self, Gpu& gpu) {
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    int64_t* value = gpu.Holding<int64_t>({1});
    int64_t* other = gpu.Holding<int64_t>({1});
    CUstream elsewhere = nullptr;
    EXPECT_CUDA_OK(cuStreamCreate(&elsewhere, CU_STREAM_NON_BLOCKING));
    const auto sum = [&](int64_t* of) {
      EXPECT_HCCL_OK(hcclAllReduce(of, of, 1, hcclInt64, hcclSum, self.comm, gpu.stream));
    };
    const Replay twice(gpu, [&] { sum(value), sum(value); });
    const Replay beside(gpu, [&] { sum(other); });
    for (int run = 0; run < 10; ++run) {
      twice.Launch(gpu.cuda);
      beside.Launch(elsewhere);
      sum(value);
    }
    EXPECT_CUDA_OK(cuStreamSynchronize(elsewhere));
    EXPECT_EQ(gpu.Read(value, 1)[0], 1 << 30);
    EXPECT_EQ(gpu.Read(other, 1)[0], 1 << 10);
    EXPECT_CUDA_OK(cuStreamDestroy(elsewhere));
  });
}

TEST(Replays, FlushPeersThatWereFirstWrittenAfterTheCapture) {
  // The ranks share it, so that the origin can look at the moment that its flush ends.
  constexpr size_t kBytes = 8 << 20;
  auto* target = static_cast<uint8_t*>(
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  OnGpus(2, {{"HCCL_TRANSPORT", "tcp"}}, [&](Rank& self, Gpu& gpu) {
    hcclWindow_t window = nullptr;
    ASSERT_HCCL_OK(hcclCommWindowRegister(self.comm, target, kBytes, &window, 0));
    if (self.rank == 0) {
      const Replay flush(gpu,
                         [&] { EXPECT_HCCL_OK(hcclFlush(HCCL_ALL_PEERS, self.comm, gpu.stream)); });
      const std::vector<uint8_t> sevens(kBytes, 7);
      EXPECT_HCCL_OK(hcclPut(sevens.data(), kBytes, hcclUint8, 1, window, 0, self.comm, nullptr));
      flush.Launch(gpu.cuda);
      EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
      EXPECT_EQ(target[kBytes - 1], 7);
    }
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
  });
  munmap(target, kBytes);
}

TEST(Replays, ServeSeveralRanksOnBranchesOfOneGraph) {
  InOneThread(2, With(kSerialised, {{"CUDA_MOCK_DEVICES", "1"}}), [](auto& comms, auto& gpus) {
    const std::array<int32_t*, 2> values = {gpus[0].template Holding<int32_t>({1}),
                                            gpus[1].template Holding<int32_t>({2})};
    CUevent event = nullptr;
    EXPECT_CUDA_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    const auto order = [&](const Gpu& earlier, const Gpu& later) {
      EXPECT_CUDA_OK(cuEventRecord(event, earlier.cuda));
      EXPECT_CUDA_OK(cuStreamWaitEvent(later.cuda, event, 0));
    };
    if (gpus[0].context == gpus[1].context) {
      Replay(gpus[0], [&] {
        order(gpus[0], gpus[1]);
        EXPECT_HCCL_OK(hcclGroupStart());
        for (int rank = 0; rank < 2; ++rank) {
          EXPECT_HCCL_OK(hcclAllReduce(values[rank], values[rank], 1, hcclInt32, hcclSum,
                                       comms[rank], gpus[rank].stream));
        }
        EXPECT_HCCL_OK(hcclGroupEnd());
        order(gpus[1], gpus[0]);
      }).Launch(gpus[0].cuda);
      EXPECT_EQ(gpus[0].Read(values[1], 1)[0], 3);
    }
    EXPECT_CUDA_OK(cuEventDestroy(event));
  });
}

TEST(Replays, PassNothingOnFromAFailedCall) {
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    hcclComm_t alone = nullptr;
    ASSERT_HCCL_OK(hcclCommSplit(self.comm, self.rank, 0, &alone, nullptr));
    int32_t* value = gpu.Holding<int32_t>({1});
    const Replay replay(gpu, [&] {
      for (hcclComm_t comm : {alone, self.comm})
        EXPECT_HCCL_OK(hcclAllReduce(value, value, 1, hcclInt32, hcclSum, comm, gpu.stream));
    });
    std::ignore = hcclBarrier(self.comm, nullptr);  // The failure may overtake it.
    if (self.rank == 0) {
      EXPECT_HCCL_OK(hcclCommAbort(std::exchange(alone, nullptr)));
    }
    replay.Launch(gpu.cuda);
    EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
    hcclResult_t error = hcclSuccess;
    EXPECT_HCCL_OK(hcclCommGetAsyncError(self.comm, &error));
    EXPECT_NE(error, hcclSuccess);
    if (alone != nullptr) {
      EXPECT_HCCL_OK(hcclCommDestroy(alone));
    }
  });
}

TEST(Replays, ReuseTheMemoryOfDestroyedGraphs) {
  OnGpus(1, {}, [](Rank& self, Gpu& gpu) {
    int32_t* values = gpu.Holding<int32_t>({5, 0});
    const auto run_one_graph = [&] {
      Replay(gpu, [&] {
        EXPECT_HCCL_OK(
            hcclAllReduce(values, values + 1, 1, hcclInt32, hcclSum, self.comm, gpu.stream));
      }).Launch(gpu.cuda);
      EXPECT_EQ(gpu.Read(values + 1, 1)[0], 5);
      AwaitUserObjectDestructors();
    };
    const uint64_t before = CallsOf("cuMemHostRegister");
    run_one_graph();
    const uint64_t after_first = CallsOf("cuMemHostRegister");
    EXPECT_EQ(after_first > before, OnMock());
    for (int i = 0; i < 40; ++i) run_one_graph();
    EXPECT_EQ(CallsOf("cuMemHostRegister"), after_first);
  });
}

TEST(Replays, EndAfterAnAbortAndWarnThatTheyHaveOutlivedTheCommunicator) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    constexpr size_t kCount = 1 << 20;
    auto* values = gpu.Allocate<int32_t>(kCount);
    const Replay replay(gpu, [&] {
      EXPECT_HCCL_OK(
          hcclAllReduce(values, values, kCount, hcclInt32, hcclSum, self.comm, gpu.stream));
      uint64_t word = 0;
      EXPECT_HCCL_ERROR(hcclStreamWriteValue(gpu.stream, &word, 1), hcclInvalidUsage,
                        "only calls on a communicator");
    });
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    const ScopedLog log;
    char under_way = 0;
    if (self.rank == 0) {
      const auto bytes_sent = [&] {
        hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
        EXPECT_HCCL_OK(hcclCommGetCounters(self.comm, 1, &counters));
        return counters.bytesSent;
      };
      const uint64_t before = bytes_sent();
      replay.Launch(gpu.cuda);
      // Rank 1 aborts once it hears that the replay is under way.
      EXPECT_TRUE(BecomesTrue([&] { return bytes_sent() > before; }));
      EXPECT_HCCL_OK(hcclSend(&under_way, 1, hcclChar, 1, self.comm, nullptr));
      hcclResult_t error = hcclSuccess;
      EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
      EXPECT_HCCL_OK(hcclCommGetAsyncError(self.comm, &error));
      EXPECT_NE(error, hcclSuccess);
    } else {
      EXPECT_HCCL_OK(hcclRecv(&under_way, 1, hcclChar, 0, self.comm, nullptr));
    }
    EXPECT_HCCL_OK(hcclCommAbort(self.comm));
    for (int run = 0; run < 3; ++run) replay.Launch(gpu.cuda);
    EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
    EXPECT_TRUE(log.Shows("replays a CUDA graph whose results are undefined"));
  });
}

}  // namespace
}  // namespace hccl::test
