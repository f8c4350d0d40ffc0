#include <cstring>
#include <numeric>
#include <thread>

#include "cuda/gpus.h"

namespace hccl::test {
namespace {

// More segments than slots, for every kind.
constexpr size_t kPipelined = (kSanitized ? 3 : 5) << 20;

void ExpectAllCorrect(int ranks, const Variables& settings, size_t most_bytes, int host_rank = -1) {
  const std::vector<Trial> trials = AssortedTrials(ranks, most_bytes);
  OnGpus(ranks, settings, [&](Rank& self, Gpu& gpu) {
    for (const Trial& trial : trials) {
      if (self.rank == host_rank) {
        ASSERT_TRUE(Passes(trial, self));
        continue;
      }
      GpuPart part(trial, self.rank, gpu);
      ASSERT_HCCL_OK(part.Submit(self.comm));
      ASSERT_TRUE(part.Correct());
      ASSERT_HCCL_OK(hcclStreamQuery(gpu.stream));
    }
    EXPECT_EQ(CallsOf("cuLaunchKernel"), 0);
  });
}

TEST(HostPath, RunsEveryCall) {
  ExpectAllCorrect(1, {}, 1 << 20);
  ExpectAllCorrect(2, {}, kPipelined);
}

TEST(HostPath, MixesWithHostBuffersOnEveryTransport) {
  for (const char* transport : {"shm", "tcp"}) {
    ExpectAllCorrect(3, {{"HCCL_TRANSPORT", transport}}, kPipelined / 2, /*host_rank=*/1);
  }
}

// A segment ends once all engines have run their shares of it, and a rank on the host has none.
TEST(HostPath, MixesWithHostBuffersOnSeveralEngines) {
  ExpectAllCorrect(2, {{"HCCL_ENGINES", "3"}}, kPipelined, /*host_rank=*/1);
}

TEST(HostPath, IsSharedByEnginesInLittleMemory) {
  const Trial trial({.count = 2'000'003}, 2);
  OnGpus(2, {{"HCCL_ENGINES", "2"}, {"HCCL_CUDA_STAGING", "16 MiB"}}, [&](Rank& self, Gpu& gpu) {
    GpuPart part(trial, self.rank, gpu);
    ASSERT_HCCL_OK(part.Submit(self.comm));
    EXPECT_TRUE(part.Correct());
  });
}

TEST(HostPath, WorksWhenTheDeviceRunsOneThingAtATime) {
  ExpectAllCorrect(2, kSerialised, kPipelined);
  ExpectAllCorrect(2, {{"CUDA_LAUNCH_BLOCKING", "1"}, {"HCCL_MODE", "offload"}}, kPipelined / 2);
}

TEST(HostPath, RunsEveryAlgorithmInLittleMemoryWithTheBitsOfTheCpu) {
  constexpr int kRanks = 4;
  const Trial trial({.count = 700'001, .values = Values::kAwkward}, kRanks);
  for (const char* algorithm :
       {"ring", "biring", "tree", "halving-doubling", "hierarchical", "torus"}) {
    const Variables settings = {
        {"HCCL_ALGO", algorithm},
        {"HCCL_CUDA_STAGING", "16 MiB"},
        {"HCCL_TOPOLOGY", std::string(algorithm) == "torus" ? "torus:2x2" : "racks:2x2"}};
    OnGpus(kRanks, settings, [&](Rank& self, Gpu& gpu) {
      Part on_host(trial, self.rank);
      ASSERT_HCCL_OK(on_host.Submit(self.comm));
      GpuPart on_gpu(trial, self.rank, gpu);
      ASSERT_HCCL_OK(on_gpu.Submit(self.comm));
      std::ignore = on_gpu.Correct();  // The reference folds in another order.
      EXPECT_TRUE(on_gpu.Output() == on_host.Output());
    });
  }
}

TEST(HostPath, StagesPackedBlocks) {
  const Trial trial({.kind = Kind::kAllToAll, .count = 200'003}, 5);
  OnGpus(5, {{"HCCL_ALGO", "bruck"}}, [&](Rank& self, Gpu& gpu) {
    GpuPart part(trial, self.rank, gpu);
    ASSERT_HCCL_OK(part.Submit(self.comm));
    EXPECT_TRUE(part.Correct());
  });
}

TEST(HostPath, KeepsTheStreamsOrderAndNeitherAllocatesNorWaits) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    constexpr size_t kCount = 1000;
    const int32_t* source = gpu.Holding(std::vector<int32_t>(kCount, self.rank + 1));
    auto* values = gpu.Allocate<int32_t>(kCount);
    const auto heavy_calls = [] {
      return CallsOf("cuMemHostRegister") + CallsOf("cuMemAlloc") + CallsOf("cuMemFree") +
             CallsOf("cuStreamSynchronize") + CallsOf("cuCtxSynchronize");
    };
    const uint64_t before = heavy_calls();
    const Latch latch(gpu);
    EXPECT_CUDA_OK(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(values),
                                 reinterpret_cast<CUdeviceptr>(source), kCount * 4, gpu.cuda));
    for (int i = 0; i < 20; ++i) {
      ASSERT_HCCL_OK(
          hcclAllReduce(values, values, kCount, hcclInt32, hcclSum, self.comm, gpu.stream));
    }
    EXPECT_EQ(hcclStreamQuery(gpu.stream), hcclInProgress);
    EXPECT_EQ(heavy_calls(), before);
    latch.Open();
    // It holds the context until the stream has drained, which the engine must not need.
    CUdeviceptr spare = 0;
    EXPECT_CUDA_OK(cuMemAlloc(&spare, 64));
    EXPECT_CUDA_OK(cuMemFree(spare));
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
    EXPECT_EQ(gpu.Read(values, kCount), std::vector<int32_t>(kCount, 3 << 19));
  });
}

TEST(HostPath, ServesSeveralRanksOfOneThread) {
  const std::vector<Trial> trials = AssortedTrials(3, kPipelined / 2);
  // With one GPU, the ranks' streams share a queue.
  InOneThread(3, With(kSerialised, {{"CUDA_MOCK_DEVICES", "1"}}), [&](auto& comms, auto& gpus) {
    std::deque<GpuPart> parts;
    for (const Trial& trial : trials) {
      for (int rank = 0; rank < 3; ++rank) parts.emplace_back(trial, rank, gpus[rank]);
    }
    ASSERT_HCCL_OK(hcclGroupStart());
    for (size_t rank = 0; rank < 3; ++rank) {
      for (size_t i = rank; i < parts.size(); i += 3) ASSERT_HCCL_OK(parts[i].Submit(comms[rank]));
    }
    ASSERT_HCCL_OK(hcclGroupEnd());
    for (GpuPart& part : parts) EXPECT_TRUE(part.Correct());
  });
}

TEST(HostPath, KeepsEachStreamsOrderInAGroup) {
  InOneThread(2, {}, [](auto& comms, auto& gpus) {
    hcclComm_t alone = nullptr;
    hcclUniqueId id;
    ASSERT_HCCL_OK(hcclGetUniqueId(&id));
    ASSERT_HCCL_OK(hcclCommInitRank(&alone, 1, id, 0));
    int32_t* first = gpus[0].template Holding<int32_t>({1});
    int32_t* second = gpus[1].template Holding<int32_t>({0, 10});
    ASSERT_HCCL_OK(hcclGroupStart());
    EXPECT_HCCL_OK(hcclAllReduce(first, first, 1, hcclInt32, hcclSum, comms[0], gpus[0].stream));
    EXPECT_HCCL_OK(hcclAllReduce(second + 1, second, 1, hcclInt32, hcclSum, alone, gpus[1].stream));
    EXPECT_HCCL_OK(hcclAllReduce(second, second, 1, hcclInt32, hcclSum, comms[1], gpus[1].stream));
    ASSERT_HCCL_OK(hcclGroupEnd());
    EXPECT_EQ(gpus[0].Read(first, 1)[0], 11);
    EXPECT_HCCL_OK(hcclCommDestroy(alone));
  });
}

// As the stages of a pipeline do.
TEST(HostPath, AnswersAGroupOfMessagesOneAtATime) {
  OnGpus(2, kSerialised, [](Rank& self, Gpu& gpu) {
    constexpr size_t kCount = kPipelined;
    const uint8_t* sent = gpu.Holding(std::vector<uint8_t>(kCount, self.rank + 1));
    auto* received = gpu.Allocate<uint8_t>(kCount);
    const int peer = 1 - self.rank;
    if (self.rank == 0) {
      ASSERT_HCCL_OK(hcclGroupStart());
    }
    ASSERT_HCCL_OK(hcclRecv(received, kCount, hcclUint8, peer, self.comm, gpu.stream));
    ASSERT_HCCL_OK(hcclSend(sent, kCount, hcclUint8, peer, self.comm, gpu.stream));
    if (self.rank == 0) {
      ASSERT_HCCL_OK(hcclGroupEnd());
    }
    EXPECT_TRUE(gpu.Read(received, kCount) == std::vector<uint8_t>(kCount, peer + 1));
  });
}

TEST(HostPath, ExchangesMoreThanItMayPin) {
  OnGpus(2, With(kSerialised, {{"HCCL_CUDA_STAGING", "2M"}}), [](Rank& self, Gpu& gpu) {
    constexpr size_t kCount = 3 << 20;
    const uint8_t* sent = gpu.Holding(std::vector<uint8_t>(2 * kCount, self.rank + 1));
    auto* received = gpu.Allocate<uint8_t>(2 * kCount);
    const int peer = 1 - self.rank;
    const uint64_t pinned = CallsOf("cuMemHostRegister");
    ASSERT_HCCL_OK(hcclGroupStart());
    for (const size_t offset : {size_t{0}, kCount}) {
      ASSERT_HCCL_OK(hcclSend(sent + offset, kCount, hcclUint8, peer, self.comm, gpu.stream));
      ASSERT_HCCL_OK(hcclRecv(received + offset, kCount, hcclUint8, peer, self.comm, gpu.stream));
    }
    ASSERT_HCCL_OK(hcclGroupEnd());
    EXPECT_TRUE(gpu.Read(received, 2 * kCount) == std::vector<uint8_t>(2 * kCount, peer + 1));
    EXPECT_EQ(CallsOf("cuMemHostRegister"), pinned);
  });
}

TEST(HostPath, ReadsCountsAndScalarsFromTheGpu) {
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    const auto mine = static_cast<float>(self.rank);
    float* values = gpu.Holding<float>({mine, mine + 10, mine + 20});
    float* received = gpu.Holding(std::vector<float>(5, -1));
    const size_t* send_counts = gpu.Holding<size_t>({1, 2});
    auto* receive_counts = gpu.Allocate<size_t>(2);
    ASSERT_HCCL_OK(hcclAlltoAllvDynamic(values, 3, send_counts, nullptr, received, 5,
                                        receive_counts, hcclFloat, self.comm, gpu.stream));
    const std::vector<std::vector<float>> expected = {{0, 1, -1, -1, -1}, {10, 20, 11, 21, -1}};
    EXPECT_EQ(gpu.Read(received, 5), expected[self.rank]);
    EXPECT_EQ(gpu.Read(receive_counts, 2), std::vector<size_t>(2, self.rank + 1));

    hcclRedOp_t op{};
    ASSERT_HCCL_OK(hcclRedOpCreatePreMulSum(&op, gpu.Holding<float>({mine + 2}), hcclFloat,
                                            hcclScalarDevice, self.comm));
    ASSERT_HCCL_OK(hcclAllReduce(values, values, 3, hcclFloat, op, self.comm, gpu.stream));
    EXPECT_EQ(gpu.Read(values, 3), (std::vector<float>{3, 53, 103}));
  });
}

TEST(HostPath, OrdersPutsGetsWordsAndHostBuffers) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    const int peer = 1 - self.rank;
    std::array<int32_t, 2> exposed = {0, self.rank + 50};
    hcclWindow_t window = nullptr;
    ASSERT_HCCL_OK(hcclCommWindowRegister(self.comm, exposed.data(), sizeof exposed, &window, 0));
    int32_t* values = gpu.Holding<int32_t>({self.rank + 7, 0});
    const hcclWaitSignalDesc_t signal = {1, peer, 0, 0};
    uint64_t word = 0;
    int32_t sum = 0;
    const Latch latch(gpu);
    EXPECT_HCCL_OK(hcclGet(values + 1, 1, hcclInt32, peer, window, 4, self.comm, gpu.stream));
    EXPECT_HCCL_OK(
        hcclPutSignal(values, 1, hcclInt32, peer, window, 0, 0, 0, 0, self.comm, gpu.stream));
    EXPECT_HCCL_OK(hcclWaitSignal(1, &signal, self.comm, gpu.stream));
    EXPECT_HCCL_OK(
        hcclAllReduce(exposed.data(), &sum, 1, hcclInt32, hcclSum, self.comm, gpu.stream));
    EXPECT_HCCL_OK(hcclStreamWriteValue(gpu.stream, &word, 9));
    EXPECT_EQ(__atomic_load_n(&word, __ATOMIC_ACQUIRE), 0);
    latch.Open();
    EXPECT_EQ(gpu.Read(values + 1, 1)[0], peer + 50);
    EXPECT_EQ(sum, 15);
    EXPECT_EQ(word, 9);
  });
}

TEST(HostPath, TakesTheDefaultStreams) {
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    for (CUstream cuda : {CUstream{}, CU_STREAM_PER_THREAD}) {
      hcclStream_t stream = nullptr;
      int32_t* value = gpu.Holding<int32_t>({self.rank + 1});
      ASSERT_HCCL_OK(hcclStreamFromCuda(&stream, cuda));
      EXPECT_CUDA_OK(cuCtxSetCurrent(nullptr));
      EXPECT_HCCL_OK(hcclAllReduce(value, value, 1, hcclInt32, hcclSum, self.comm, stream));
      EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
      EXPECT_EQ(gpu.Read(value, 1)[0], 3);
      if (cuda != nullptr) {
        std::jthread([&] {
          EXPECT_HCCL_ERROR(hcclBarrier(self.comm, stream), hcclInvalidUsage, "another thread");
        }).join();
      }
      EXPECT_HCCL_OK(hcclStreamDestroy(stream));
    }
  });
}

}  // namespace
}  // namespace hccl::test
