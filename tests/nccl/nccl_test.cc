// A program for NCCL, run on our libnccl.
#include <nccl_device/core.h>

#include "nccl/fixture.h"

namespace hccl::test {
namespace {

TEST_F(Nccl, RunsEveryCollective) {
  InitAll();
  ExpectToSum();

  OK(Grouped([](Rank& r) {
    return ncclReduce(r.input, r.rank == 1 ? r.output : nullptr, kCount, ncclFloat, ncclMax, 1,
                      r.comm, r.stream);
  }));
  ranks[1].Expect(kCount, [](size_t i) { return Value(2, i); });

  OK(Grouped([](Rank& r) {
    return ncclReduceScatter(r.input, r.output, kCount, ncclFloat, ncclAvg, r.comm, r.stream);
  }));
  for (Rank& r : ranks) r.Expect(kCount, [&](size_t i) { return Value(1, r.rank * kCount + i); });

  OK(Grouped([](Rank& r) {
    return ncclBroadcast(r.input, r.output, kCount, ncclFloat, 2, r.comm, r.stream);
  }));
  for (Rank& r : ranks) r.Expect(kCount, [](size_t i) { return Value(2, i); });

  OK(Grouped([](Rank& r) {
    return ncclGather(r.input, r.output, kCount, ncclFloat, 1, r.comm, r.stream);
  }));
  const auto gathered = [](size_t i) { return Value(i / kCount, i % kCount); };
  ranks[1].Expect(kRanks * kCount, gathered);

  OK(Grouped([](Rank& r) {
    return ncclBcast(r.output, kRanks * kCount, ncclFloat, 1, r.comm, r.stream);
  }));
  for (Rank& r : ranks) r.Expect(kRanks * kCount, gathered);

  OK(Grouped([](Rank& r) {
    return ncclAlltoAll(r.input, r.output, kCount, ncclFloat, r.comm, r.stream);
  }));
  for (Rank& r : ranks)
    r.Expect(kRanks * kCount,
             [&](size_t i) { return Value(i / kCount, r.rank * kCount + i % kCount); });

  OK(Grouped([](Rank& r) {
    return pncclAllGather(r.input, r.output, kCount, ncclFloat, r.comm, r.stream);
  }));
  for (Rank& r : ranks) r.Expect(kRanks * kCount, gathered);

  OK(Grouped([](Rank& r) {
    return ncclScatter(r.input, r.output, kCount, ncclFloat, 2, r.comm, r.stream);
  }));
  for (Rank& r : ranks) r.Expect(kCount, [&](size_t i) { return Value(2, r.rank * kCount + i); });
}

// As PyTorch makes an uneven alltoall, with a message to itself. nccl-tests also does so in place.
TEST_F(Nccl, ExchangesInNestedGroups) {
  InitAll();
  for (const bool in_place : {false, true}) {
    OK(Grouped([&](Rank& r) {
      OK(ncclGroupStart());
      for (int peer = 0; peer < kRanks; ++peer) {
        OK(ncclRecv(r.output + peer * kCount, kCount, ncclFloat, peer, r.comm, r.stream));
        OK(ncclSend((in_place ? r.output : r.input) + peer * kCount, kCount, ncclFloat, peer,
                    r.comm, r.stream));
      }
      return ncclGroupEnd();
    }));
    if (in_place) continue;  // Its result is undefined.
    for (Rank& r : ranks)
      r.Expect(kRanks * kCount,
               [&](size_t i) { return Value(i / kCount, r.rank * kCount + i % kCount); });
  }
  ExpectToSum();
}

TEST_F(Nccl, PremultipliesByAnOperationThatIsDestroyedBeforeTheGroupEnds) {
  InitAll();
  for (const ncclScalarResidence_t residence : {ncclScalarHostImmediate, ncclScalarDevice}) {
    OK(Grouped([&](Rank& r) {
      float factor = Value(r.rank, 2);
      ncclRedOp_t op = ncclSum;
      OK(ncclRedOpCreatePreMulSum(&op, residence == ncclScalarDevice ? r.input + 2 : &factor,
                                  ncclFloat, residence, r.comm));
      OK(r.AllReduce(op));
      return ncclRedOpDestroy(op, r.comm);
    }));
    for (const Rank& r : ranks) {
      // Even products, whose sum a float still holds exactly.
      r.Expect(100,
               [](size_t i) { return 2 * Value(0, i) + 2002 * Value(1, i) + 4002 * Value(2, i); });
      r.Fill(0);
    }
  }
}

TEST_F(Nccl, TakesNullForTheDefaultStreamOfTheCommunicatorsGpu) {
  InitAll();
  for (Rank& each : ranks) each.stream = nullptr;
  ExpectToSum();
  for (const Rank& each : ranks) each.Fill(1);
  std::thread([&] { OK(Grouped([](Rank& r) { return r.AllReduce(); })); }).join();
  for (const Rank& r : ranks) r.Expect(kCount, [](size_t i) { return SumOfAll(i) + 3; });
}

TEST_F(Nccl, KeepsPinnedMemoryForAStreamButNotForEveryStreamThereEverWas) {
  const auto count = CUDA_MOCK_FIND(cudaMockCount);
  if (count == nullptr) GTEST_SKIP() << "only the mock counts calls";
  const auto pinned = [&] { return count("cuMemHostRegister") - count("cuMemHostUnregister"); };
  Rank& only = ranks[0];
  only.Select();
  OK(ncclCommInitRank(&only.comm, 1, NewId(), 0));
  const auto use = [&] {
    OK(only.AllReduce());
    only.Expect(1, [](size_t i) { return Value(0, i); });
  };
  use();
  const uint64_t registered = count("cuMemHostRegister");
  use();
  EXPECT_EQ(count("cuMemHostRegister"), registered);

  const auto pinned_after = [&](int streams) {
    for (int i = 0; i < streams; ++i) {
      CU(cuStreamCreate(&only.stream, CU_STREAM_NON_BLOCKING));
      use();
      CU(cuStreamDestroy(only.stream));
    }
    return pinned();
  };
  const uint64_t when_full = pinned_after(66);
  EXPECT_LE(pinned_after(6), when_full);
  OK(ncclCommDestroy(std::exchange(only.comm, nullptr)));
  EXPECT_LT(pinned(), when_full / 8);
}

TEST_F(Nccl, TakesConfigsOfOlderAndNewerVersions) {
  const ncclConfig_t current = NCCL_CONFIG_INITIALIZER;
  const size_t sizes[] = {offsetof(ncclConfig_t, minCTAs), sizeof(current), sizeof(current) + 40};
  ncclUniqueId ids[] = {NewId(), NewId()};
  OK(Grouped([&](Rank& r) {
    std::vector<char> bytes(sizes[r.rank], '\xff');
    std::memcpy(bytes.data(), &current, std::min(bytes.size(), sizeof(current)));
    std::memcpy(bytes.data(), &sizes[r.rank], sizeof(size_t));
    r.Select();
    return ncclCommInitRankScalable(&r.comm, kRanks, r.rank, 2, ids,
                                    reinterpret_cast<ncclConfig_t*>(bytes.data()));
  }));
  for (const Rank& r : ranks) {
    int rank = -1, count = -1, device = -1;
    OK(ncclCommUserRank(r.comm, &rank));
    OK(ncclCommCount(r.comm, &count));
    OK(ncclCommCuDevice(r.comm, &device));
    EXPECT_EQ(std::tuple(rank, count, device), std::tuple(r.rank, kRanks, r.device));
    EXPECT_EQ(ncclTeamRankToWorld(r.comm, ncclTeamWorld(r.comm), 1), 1);
    EXPECT_EQ(ncclTeamRankToWorld(r.comm, ncclTeamLsa(r.comm), 0), r.rank);
  }
  ExpectToSum();
}

TEST_F(Nccl, StartsSplitsAndFinalizesWithoutBlocking) {
  const ncclUniqueId id = NewId();
  ncclConfig_t config = NonBlocking();
  for (Rank& r : ranks) {
    r.Select();
    EXPECT_EQ(ncclCommInitRankConfig(&r.comm, kRanks, id, r.rank, &config), ncclInProgress);
    if (r.rank > 0) continue;
    EXPECT_EQ(StateOf(r.comm), ncclInProgress);
    REFUSED(r.AllReduce(), ncclInvalidArgument, "not ready");
    REFUSED(ncclCommDestroy(r.comm), ncclInvalidArgument, "in progress");
  }
  for (const Rank& r : ranks) OK(StateAfter(ncclInProgress, r.comm));
  ExpectToSum();

  ncclComm_t children[kRanks];
  for (const Rank& r : ranks) {
    EXPECT_EQ(ncclCommSplit(r.comm, r.rank == 1 ? NCCL_SPLIT_NOCOLOR : 7, -r.rank,
                            &children[r.rank], nullptr),
              ncclInProgress);
  }
  for (const Rank& r : ranks) OK(StateAfter(ncclInProgress, r.comm));
  EXPECT_EQ(children[1], nullptr);
  int rank = -1;
  OK(ncclCommUserRank(children[0], &rank));
  EXPECT_EQ(rank, 1);
  EXPECT_EQ(ncclCommFinalize(children[0]), ncclInProgress);
  for (ncclComm_t child : children) OK(ncclCommDestroy(child));

  void* registration = nullptr;
  OK(ncclCommRegister(ranks[0].comm, ranks[0].input, kCount, &registration));
  for (const Rank& r : ranks) r.Fill(0);
  OK(Grouped([](Rank& r) { return r.AllReduce(); }));
  for (const Rank& r : ranks) EXPECT_EQ(ncclCommFinalize(r.comm), ncclInProgress);
  for (const Rank& r : ranks) OK(StateAfter(ncclInProgress, r.comm));
  for (const Rank& r : ranks) r.Expect(kCount, SumOfAll);
  REFUSED(ranks[0].AllReduce(), ncclInvalidArgument, "finalized");
  OK(ncclCommDeregister(ranks[0].comm, registration));
}

TEST_F(Nccl, SplitsTwiceInOneGroup) {
  InitAll();
  ncclComm_t alone[kRanks];
  ncclComm_t reversed[kRanks];
  OK(Grouped([&](Rank& r) {
    OK(ncclCommSplit(r.comm, r.rank, 0, &alone[r.rank], nullptr));
    return ncclCommSplit(r.comm, 0, -r.rank, &reversed[r.rank], nullptr);
  }));
  OK(Grouped([&](Rank& r) {
    return ncclBroadcast(r.input, r.output, kCount, ncclFloat, 0, reversed[r.rank], r.stream);
  }));
  for (const Rank& r : ranks) r.Expect(kCount, [](size_t i) { return Value(2, i); });
  for (const Rank& r : ranks) {
    EXPECT_EQ(ncclTeamWorld(alone[r.rank]).nRanks, 1);
    OK(ncclCommFinalize(alone[r.rank]));
    OK(ncclCommDestroy(alone[r.rank]));
    OK(ncclCommDestroy(reversed[r.rank]));
  }
}

TEST_F(Nccl, RefusesBadArgumentsAndStaysUsable) {
  InitAll();
  const Rank& r = ranks[0];
  ncclComm_t made[2] = {};
  ncclConfig_t config = {};
  REFUSED(ncclCommInitRankConfig(made, 1, NewId(), 0, &config), ncclInvalidArgument,
          "NCCL_CONFIG_INITIALIZER");
  REFUSED(ncclCommInitRank(made, 2, NewId(), 2), ncclInvalidArgument, "no rank 2");
  REFUSED(ncclCommInitRank(made, 1, ncclUniqueId{}, 0), ncclInvalidArgument, "unique id");
  EXPECT_EQ(made[0], nullptr);
  const int devices[] = {0, 999};
  REFUSED(ncclCommInitAll(made, 2, devices), ncclInvalidArgument, "no device 999");
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no ncclGroupStart");
  REFUSED(ncclMemFree(made), ncclInvalidArgument, "ncclMemAlloc");
  REFUSED(r.AllReduce(static_cast<ncclRedOp_t>(64)), ncclInvalidArgument, "not a reduction");
  REFUSED(ncclSend(r.input, 1, ncclNumTypes, 1, r.comm, r.stream), ncclInvalidArgument,
          "not a data type");
  REFUSED(ncclSend(r.input, 1, ncclFloat, kRanks, r.comm, r.stream), ncclInvalidArgument,
          "ranks are 0 to 2");

  OK(ncclCommInitRank(made, 1, NewId(), 0));
  OK(ncclCommDestroy(made[0]));
  // The group launches nothing, or the other ranks' next call would not match.
  OK(ncclGroupStart());
  OK(r.AllReduce(ncclMax));
  REFUSED(ncclCommDestroy(r.comm), ncclInvalidUsage, "open group");
  REFUSED(ncclSend(r.input, 1, ncclFloat, 0, made[0], r.stream), ncclInvalidArgument, "destroyed");
  REFUSED(ncclGroupEnd(), ncclInvalidArgument, "destroyed");
  ExpectToSum();
}

TEST_F(Nccl, SaysWhatItLacks) {
  InitAll();
  const Rank& r = ranks[0];
  ncclWindow_t window = nullptr;
  REFUSED(ncclCommWindowRegister(r.comm, r.input, 4096, &window, NCCL_WIN_COLL_SYMMETRIC),
          ncclInvalidUsage, "windows");
  const ncclDevCommRequirements needs = {};
  REFUSED(ncclDevCommCreate(r.comm, &needs, nullptr), ncclInvalidUsage, "device API");
  REFUSED(ncclCommRevoke(r.comm, NCCL_REVOKE_DEFAULT), ncclInvalidUsage, "revoking");
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(r.AllReduce(ncclMax));
  REFUSED(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "estimates");
  ExpectToSum();
}

bool IsSecondProcess() { return std::getenv("HCCL_TEST_SECOND_RANK") != nullptr; }

// The program starts itself as rank 1 of the same test, and hands it the id on its standard input.
class TwoProcesses {
 public:
  TwoProcesses() {
    if (IsSecondProcess()) {
      EXPECT_EQ(std::fread(&id, sizeof(id), 1, stdin), 1U);
      return;
    }
    id = NewId();
    // Only that program gets the library, which a sanitizer's build needs.
    const char* const given = std::getenv("LD_PRELOAD");
    const std::string preload = given != nullptr ? given : "";
    unsetenv("LD_PRELOAD");
    other_ = popen(
        ("NCCL_DEBUG=warn HCCL_TEST_SECOND_RANK=1 LD_PRELOAD='" + preload + "' '" +
         std::filesystem::read_symlink("/proc/self/exe").string() +
         "' --gtest_filter='NcclProcesses." +
         testing::UnitTest::GetInstance()->current_test_info()->name() + "' >" + log_ + " 2>&1")
            .c_str(),
        "w");
    setenv("LD_PRELOAD", preload.c_str(), 1);
    EXPECT_EQ(std::fwrite(&id, sizeof(id), 1, other_), 1U);
    std::fflush(other_);
  }

  std::string Log() const {
    std::string said;
    std::getline(std::ifstream(log_), said, '\0');
    return said;
  }
  // In the first process. Returns all that the second has written.
  std::string AwaitSuccess() {
    const int status = pclose(other_);
    std::string said = Log();
    std::filesystem::remove(log_);
    EXPECT_EQ(status, 0) << said;
    return said;
  }

  ncclUniqueId id = {};

 private:
  const std::string log_ = testing::TempDir() + "hccl-nccl-test-" + std::to_string(getpid());
  FILE* other_ = nullptr;
};

TEST(NcclProcesses, DeliverAtExitThoughAStartUpAndAReceiveNeverEnd) {
  if (std::getenv("CUDA_LAUNCH_BLOCKING") != nullptr) GTEST_SKIP() << "no call stays pending";
  Rank me(IsSecondProcess() ? 1 : 0);
  TwoProcesses processes;
  ncclConfig_t config = NonBlocking();
  EXPECT_EQ(ncclCommInitRankConfig(&me.comm, 2, processes.id, me.rank, &config), ncclInProgress);
  OK(StateAfter(ncclInProgress, me.comm));
  if (IsSecondProcess()) {
    ncclComm_t never = nullptr;
    EXPECT_EQ(ncclCommInitRankConfig(&never, 2, NewId(), 0, &config), ncclInProgress);
    OK(me.AllReduce());
    OK(ncclRecv(me.input, 1, ncclFloat, 0, me.comm, me.stream));
    // The last handler to be registered runs first.
    ASSERT_EQ(std::atexit([] { std::fputs("the exit has begun\n", stderr); }), 0);
    return;
  }
  EXPECT_TRUE(
      BecomesTrue([&] { return processes.Log().find("exit has begun") != std::string::npos; }));
  OK(me.AllReduce());
  me.Expect(me.count, [](size_t i) { return Value(0, i) + Value(1, i); });
  processes.AwaitSuccess();
  OK(ncclCommAbort(me.comm));
  me.Free();
}

TEST(NcclProcesses, CaptureTheirFirstCallAndSayWhichLibraryTheyHave) {
  constexpr size_t kLarge = 300'007;
  Rank me(IsSecondProcess() ? 1 : 0, kLarge);
  TwoProcesses processes;
  OK(ncclCommInitRank(&me.comm, 2, processes.id, me.rank));
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  CU(cuStreamBeginCapture(me.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(me.AllReduce());
  CU(cuStreamEndCapture(me.stream, &graph));
  CU(cuGraphInstantiateWithFlags(&replay, graph, 0));
  for (const int step : {1, 2, 3}) {
    me.Fill(step);
    if (step == 2) {
      OK(me.AllReduce());
    } else {
      CU(cuGraphLaunch(replay, me.stream));
    }
    me.Expect(kLarge, [&](size_t i) { return Value(0, i) + Value(1, i) + 2 * step; });
  }
  CU(cuGraphExecDestroy(replay));
  CU(cuGraphDestroy(graph));
  for (int i = 0; i < 2; ++i) REFUSED(ncclCommRevoke(me.comm, 0), ncclInvalidUsage, "revoking");
  OK(ncclCommDestroy(me.comm));
  me.Free();
  if (IsSecondProcess()) return;
  const std::string said = processes.AwaitSuccess();
  EXPECT_THAT(said, HasSubstr("NCCL version 2.28.9 is hccl"));
  EXPECT_THAT(said, HasSubstr("warning: ncclCommRevoke"));
  EXPECT_EQ(said.find("ncclCommRevoke"), said.rfind("ncclCommRevoke")) << said;
}

}  // namespace
}  // namespace hccl::test
