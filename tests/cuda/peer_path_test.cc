#include "cuda/gpus.h"

namespace hccl::test {
namespace {

const Variables kPeer = {{"HCCL_CUDA_PATH", "peer"}};

// What the links have carried, which on the peer path is nothing.
uint64_t BytesSent(hcclComm_t comm) {
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  EXPECT_HCCL_OK(hcclCommGetCounters(comm, HCCL_ALL_PEERS, &counters));
  return counters.bytesSent;
}

// Runs a correct call, and says whether it went from GPU to GPU.
bool GoesBetweenGpus(const Call& call, Rank& self, Gpu& gpu) {
  const Trial trial(call, self.ranks);
  GpuPart part(trial, self.rank, gpu);
  const uint64_t before = BytesSent(self.comm);
  EXPECT_HCCL_OK(part.Submit(self.comm));
  EXPECT_TRUE(part.Correct());
  return BytesSent(self.comm) == before;
}

TEST(PeerPath, RunsEveryCall) {
  for (const int ranks : {2, 3}) {
    const std::vector<Trial> trials = AssortedTrials(ranks, 100'000);
    OnGpus(ranks, With(kPeer, ranks == 2 ? kSerialised : Variables{}), [&](Rank& self, Gpu& gpu) {
      ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
      for (const Trial& trial : trials) {
        GpuPart part(trial, self.rank, gpu);
        ASSERT_HCCL_OK(part.Submit(self.comm));
        ASSERT_TRUE(part.Correct());
      }
      // Rounded once and in rank order, as the reference is.
      for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter}) {
        for (const ReduceOp op : {ReduceOp::kAvg, ReduceOp::kPreMulSum}) {
          EXPECT_TRUE(GoesBetweenGpus({kind, 1001, DataType::kBfloat16, op, 0, 1, Values::kAwkward},
                                      self, gpu));
        }
      }
    });
  }
}

TEST(PeerPath, MovesMoreThanItsBuffersHold) {
  OnGpus(2, kPeer, [](Rank& self, Gpu& gpu) {
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    EXPECT_TRUE(GoesBetweenGpus({.kind = Kind::kAllToAll, .count = (4 << 20) + 77, .in_place = 1},
                                self, gpu));
  });
}

TEST(PeerPath, ServesSeveralRanksOfOneThread) {
  const Trial trial({.count = 50'000}, 3);
  InOneThread(3, With(kPeer, {{"CUDA_LAUNCH_BLOCKING", "1"}}), [&](auto& comms, auto& gpus) {
    ASSERT_HCCL_OK(hcclGroupStart());
    for (int rank = 0; rank < 3; ++rank)
      ASSERT_HCCL_OK(hcclCommConnectGpus(comms[rank], gpus[rank].stream));
    ASSERT_HCCL_OK(hcclGroupEnd());
    std::deque<GpuPart> parts;
    for (int rank = 0; rank < 3; ++rank) parts.emplace_back(trial, rank, gpus[rank]);
    const uint64_t kernels = CallsOf("cuLaunchKernel");
    ASSERT_HCCL_OK(hcclGroupStart());
    for (int rank = 0; rank < 3; ++rank) ASSERT_HCCL_OK(parts[rank].Submit(comms[rank]));
    ASSERT_HCCL_OK(hcclGroupEnd());
    for (GpuPart& part : parts) EXPECT_TRUE(part.Correct());
    EXPECT_EQ(CallsOf("cuLaunchKernel") - kernels, OnMock() ? 3 : 0);
  });
}

TEST(PeerPath, IsChosenAlikeOnAllRanks) {
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    for (const size_t count : {1, 10'000, 300'000}) {
      for (const Kind kind : {Kind::kAllReduce, Kind::kAllGather}) {
        int32_t votes = GoesBetweenGpus({kind, count}, self, gpu) ? 1 : 0;
        ASSERT_HCCL_OK(hcclAllReduce(&votes, &votes, 1, hcclInt32, hcclSum, self.comm, nullptr));
        EXPECT_NE(votes, 1);
      }
    }
  });
}

TEST(PeerPath, IsChosenForFloatsWhateverTheTimings) {
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    for (const DataType type : {DataType::kBfloat16, DataType::kFloat32}) {
      const size_t least = (256 << 10) / SizeOf(type);
      EXPECT_FALSE(GoesBetweenGpus({Kind::kAllReduce, least - 1, type}, self, gpu));
      EXPECT_TRUE(GoesBetweenGpus({Kind::kAllReduce, least, type}, self, gpu));
    }
  });
}

// The mock aborts a process that frees a buffer which another has open.
TEST(PeerPath, FreesItsBufferOnceThePeersHaveClosedIt) {
  if (!OnMock()) GTEST_SKIP() << "only the mock counts calls";
  OnGpus(2, kPeer, [](Rank& self, Gpu& gpu) {
    const auto connected = [&] {
      hcclComm_t comm = nullptr;
      EXPECT_HCCL_OK(hcclCommSplit(self.comm, 0, 0, &comm, nullptr));
      EXPECT_HCCL_OK(hcclCommConnectGpus(comm, gpu.stream));
      return comm;
    };
    const auto allocated = [] { return CallsOf("cuMemAlloc") - CallsOf("cuMemFree"); };
    EXPECT_HCCL_OK(hcclCommDestroy(connected()));
    EXPECT_EQ(allocated(), 0);

    // Rank 1 keeps the next one open, while rank 0 makes a call that frees what it can.
    hcclComm_t aborted = connected();
    EXPECT_HCCL_OK(hcclBarrier(self.comm, gpu.stream));
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
    if (self.rank == 0) {
      EXPECT_HCCL_OK(hcclCommAbort(aborted));
      std::ignore = Gpu(0).context;
      EXPECT_EQ(CallsOf("cuIpcCloseMemHandle"), 2);
      EXPECT_EQ(allocated(), 1);
    }
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    EXPECT_HCCL_OK(hcclCommAbort(aborted));
    hcclComm_t next = connected();
    EXPECT_EQ(allocated(), 1);
    EXPECT_HCCL_OK(hcclCommDestroy(next));
    EXPECT_EQ(allocated(), 0);
  });
}

TEST(PeerPath, LaunchesNoKernelIfThatIsForbidden) {
  OnGpus(2, With(kPeer, {{"HCCL_CUDA_KERNELS", " Off"}}), [](Rank& self, Gpu& gpu) {
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    EXPECT_FALSE(GoesBetweenGpus({Kind::kAllReduce, 1000}, self, gpu));
    EXPECT_TRUE(GoesBetweenGpus({Kind::kAllGather, 1000}, self, gpu));
    EXPECT_EQ(CallsOf("cuLaunchKernel") + CallsOf("cuModuleLoadData"), 0);
  });
}

TEST(PeerPath, FallsBackToTheHostAndSaysWhy) {
  const std::vector<std::pair<Variables, std::string>> obstacles = {
      {{{"CUDA_MOCK_CORRUPT_PEER", "1"}}, "arrives damaged"},
      {{{"CUDA_MOCK_NO_PEER", "1"}}, "cuIpcOpenMemHandle"},
      {{{"CUDA_MOCK_FAIL", "cuMemAlloc:1"}}, "cuMemAlloc"}};
  for (const auto& obstacle : obstacles) {
    OnGpus(2, With(kPeer, obstacle.first), [&](Rank& self, Gpu& gpu) {
      if (!OnMock()) return;
      testing::internal::CaptureStderr();
      EXPECT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
      const std::string log = testing::internal::GetCapturedStderr();
      EXPECT_EQ(log.find(obstacle.second) != std::string::npos, self.rank == 0) << log;
      EXPECT_EQ(CallsOf("cuMemFree"), obstacle.second == "cuMemAlloc" ? 0 : 1);
      EXPECT_FALSE(GoesBetweenGpus({Kind::kAllReduce, 1000}, self, gpu));
    });
  }
}

TEST(PeerPath, IsLeftByAllRanksIfOneForbidsIt) {
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    // A communicator reads the settings when it is made.
    const ScopedEnvironment own(self.rank == 1 ? Variables{{"NCCL_P2P_DISABLE", "1"}} : kPeer);
    hcclUniqueId id = {};
    if (self.rank == 0) {
      EXPECT_HCCL_OK(hcclGetUniqueId(&id));
    }
    ASSERT_HCCL_OK(hcclBroadcast(&id, &id, sizeof id, hcclUint8, 0, self.comm, nullptr));
    ASSERT_HCCL_OK(hcclCommDestroy(self.comm));
    ASSERT_HCCL_OK(hcclCommInitRank(&self.comm, 2, id, self.rank));
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    EXPECT_EQ(CallsOf("cuMemAlloc"), CallsOf("cuMemFree"));
    EXPECT_FALSE(GoesBetweenGpus({Kind::kAllReduce, 100'000}, self, gpu));
  });
}

TEST(PeerPath, NamesARankWithHostBuffers) {
  OnGpus(2, kPeer, [](Rank& self, Gpu& gpu) {
    ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
    float on_host = 0;
    float* value = self.rank == 0 ? gpu.Allocate<float>(1) : &on_host;
    ASSERT_HCCL_OK(hcclAllReduce(value, value, 1, hcclFloat, hcclSum, self.comm, gpu.stream));
    EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream), hcclMismatch,
                      "rank 0 called allreduce(1 float32, sum, between GPUs)");
  });
}

}  // namespace
}  // namespace hccl::test
