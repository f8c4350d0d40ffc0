// Failures, aborts and late ranks, as a program for NCCL meets them.
#include <atomic>

#include "hccl/hccl.h"
#include "nccl/fixture.h"

namespace {
std::atomic<int64_t> last_timeout_ms;
}  // namespace

// No test can wait out the default timeout, so this sees what the drop-in asks libhccl for.
hcclResult_t hcclCommInitRankConfig(hcclComm_t* comm, int nranks, hcclUniqueId commId, int rank,
                                    hcclConfig_t* config) {
  last_timeout_ms = config->timeoutMs;
  const auto next = reinterpret_cast<decltype(&hcclCommInitRankConfig)>(dlsym(RTLD_NEXT, __func__));
  return next(comm, nranks, commId, rank, config);
}

namespace hccl::test {
namespace {

// A stream that is not held would drain within microseconds.
bool IsHeld(const Rank& rank) {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return cuStreamQuery(rank.stream) == CUDA_ERROR_NOT_READY;
}

size_t CountThreads(const std::string& name) {
  size_t count = 0;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string its;
    std::getline(std::ifstream(thread.path() / "comm"), its);
    count += its == name ? 1 : 0;
  }
  return count;
}

// Only this thread reads the environment between the calls.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { unsetenv(name_); }

 private:
  const char* name_;
};

TEST_F(Nccl, AbortsDuringStartUpAndTellsALatePeer) {
  const ncclUniqueId id = NewId();
  ncclConfig_t config = NonBlocking();
  ncclComm_t early = nullptr;
  ncclComm_t late = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&early, 2, id, 0, &config), ncclInProgress);
  EXPECT_TRUE(BecomesTrue([] { return CountThreads("nccl-call") == 1; }));
  OK(ncclCommAbort(early));
  EXPECT_TRUE(BecomesTrue([] { return CountThreads("nccl-call") == 0; }));
  EXPECT_EQ(ncclCommInitRankConfig(&late, 2, id, 1, &config), ncclInProgress);
  REFUSED(StateAfter(ncclInProgress, late), ncclRemoteError, "rank 0");
  OK(ncclCommAbort(late));
}

TEST_F(Nccl, HoldsTheStreamsWhenAPeerAbortsAndGoesOnWithoutIt) {
  InitAll();
  // On a thread, since CUDA may make a call wait for its end.
  std::thread caller([&] {
    OK(ncclGroupStart());
    ranks[0].AllReduce();
    ranks[1].AllReduce();
    EXPECT_THAT(ncclGroupEnd(), testing::AnyOf(ncclSuccess, ncclRemoteError));
  });
  EXPECT_TRUE(BecomesTrue([&] { return IsHeld(ranks[0]); }));
  const ScopedLog log;
  OK(ncclCommAbort(std::exchange(ranks[2].comm, nullptr)));
  EXPECT_TRUE(log.Shows("rank 0 holds its CUDA stream"));
  EXPECT_TRUE(IsHeld(ranks[0]));
  ncclComm_t shrunk[2];
  int excluded = 2;
  OK(ncclGroupStart());
  for (int rank : {0, 1}) {
    // Rank 0 leaves it to the shrink to release its stream.
    if (rank == 1) {
      REFUSED(StateAfter(ncclSuccess, ranks[rank].comm), ncclRemoteError, "rank 2");
    }
    OK(ncclCommShrink(ranks[rank].comm, &excluded, 1, &shrunk[rank], nullptr, NCCL_SHRINK_ABORT));
  }
  OK(ncclGroupEnd());
  caller.join();
  for (int rank : {0, 1}) CU(cuStreamSynchronize(ranks[rank].stream));
  OK(ncclGroupStart());
  for (int rank : {0, 1}) {
    OK(StateOf(ranks[rank].comm));  // PyTorch waits for this.
    OK(ncclCommAbort(std::exchange(ranks[rank].comm, shrunk[rank])));
    OK(ranks[rank].AllReduce());
  }
  OK(ncclGroupEnd());
  for (int rank : {0, 1})
    ranks[rank].Expect(kCount, [](size_t i) { return Value(0, i) + Value(1, i); });
}

TEST_F(Nccl, ReportsDifferentCallsAsInvalidUsage) {
  InitAll();
  std::thread caller(
      [&] { OK(Grouped([](Rank& r) { return r.AllReduce(r.rank == 2 ? ncclMin : ncclSum); })); });
  for (const Rank& r : ranks) {
    REFUSED(StateAfter(ncclSuccess, r.comm), ncclInvalidUsage, "rank 2");
  }
  caller.join();
  for (const Rank& r : ranks) CU(cuStreamSynchronize(r.stream));
}

TEST_F(Nccl, NamesTheCulpritAndHoldsAReplayUntilTheProgramKnows) {
  const ScopedVariable quiet("NCCL_DEBUG", "NONE");
  const std::vector<std::function<void(Rank&)>> ways = {
      [](Rank& r) { EXPECT_EQ(StateOf(r.comm), ncclRemoteError); },
      [](Rank& r) { REFUSED(r.AllReduce(), ncclRemoteError, "rank 2"); },
      [](Rank& r) {
        REFUSED(ncclCommDestroy(std::exchange(r.comm, nullptr)), ncclRemoteError, "rank 2");
      },
      [](Rank& r) { OK(ncclCommAbort(std::exchange(r.comm, nullptr))); }};
  for (const auto& learn : ways) {
    InitAll();
    Rank& r = ranks[0];
    CUgraph graph = nullptr;
    CUgraphExec replay = nullptr;
    r.Select();
    CU(cuStreamBeginCapture(r.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(r.AllReduce());
    CU(cuStreamEndCapture(r.stream, &graph));
    CU(cuGraphInstantiateWithFlags(&replay, graph, 0));
    const ScopedLog log;
    OK(ncclCommAbort(std::exchange(ranks[2].comm, nullptr)));
    // On a thread, since CUDA may make a launch wait for its end.
    std::thread launcher([&] {
      r.Select();
      CU(cuGraphLaunch(replay, r.stream));
    });
    EXPECT_TRUE(log.Shows("rank 0 holds its CUDA stream"));
    EXPECT_THAT(log.Text(), HasSubstr("rank 2 aborted"));
    EXPECT_TRUE(IsHeld(r));
    learn(r);
    launcher.join();
    CU(cuGraphLaunch(replay, r.stream));
    CU(cuStreamSynchronize(r.stream));
    EXPECT_TRUE(log.Shows("rank 0 replays a CUDA graph whose results are undefined"));
    CU(cuGraphExecDestroy(replay));
    CU(cuGraphDestroy(graph));
    for (Rank& each : ranks) OK(ncclCommAbort(std::exchange(each.comm, nullptr)));
  }
}

TEST_F(Nccl, LeavesItToTheProgramToGiveUpOnALateRank) {
  if (std::getenv("HCCL_TIMEOUT") != nullptr) GTEST_SKIP() << "HCCL_TIMEOUT is set";
  InitAll();
  EXPECT_GE(std::chrono::milliseconds(last_timeout_ms), std::chrono::days(365));
}

TEST_F(Nccl, GivesUpOnALateRankIfHcclTimeoutIsSet) {
  const ScopedVariable timeout("HCCL_TIMEOUT", "1s");
  InitAll();
  std::thread caller([&] { OK(ranks[0].AllReduce()); });
  REFUSED(StateAfter(ncclSuccess, ranks[0].comm), ncclRemoteError, "not made the call");
  caller.join();
}

TEST_F(Nccl, LeavesNoSocketForTheOtherIdsOfAScalableStartUp) {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto start_and_end = [&](int count) {
    std::vector<ncclUniqueId> ids(count);
    for (ncclUniqueId& id : ids) id = NewId();
    OK(Grouped([&](Rank& r) {
      r.Select();
      return ncclCommInitRankScalable(&r.comm, kRanks, r.rank, count, ids.data(), nullptr);
    }));
    ExpectToSum();
    for (Rank& r : ranks) OK(ncclCommDestroy(std::exchange(r.comm, nullptr)));
  };
  start_and_end(1);
  const auto before = descriptors();
  start_and_end(5);
  EXPECT_TRUE(BecomesTrue([&] { return descriptors() <= before; })) << descriptors() - before;
}

TEST_F(Nccl, FollowsItsVariablesAsNcclReadsThem) {
  Rank& r = ranks[0];
  r.Select();
  {
    const ScopedVariable blocking("NCCL_COMM_BLOCKING", "0x1");
    ncclConfig_t config = NonBlocking();
    OK(ncclCommInitRankConfig(&r.comm, 1, NewId(), 0, &config));
  }
  {
    const ScopedVariable forbidden("NCCL_LOCAL_REGISTER", "0");
    void* handle = &r;
    OK(ncclCommRegister(r.comm, r.input, kCount, &handle));
    EXPECT_EQ(handle, nullptr);
    OK(ncclCommDeregister(r.comm, handle));
  }
  int peer = 1;
  for (const auto& [value, prints] : {std::pair("Info", true),
                                      {"ABORT", true},
                                      {"VERSION", false},
                                      {"OFF", false},
                                      {"1", false}}) {
    const ScopedVariable debug("NCCL_DEBUG", value);
    const ScopedLog log;
    EXPECT_EQ(ncclSend(r.input, 1, ncclFloat, ++peer, r.comm, r.stream), ncclInvalidArgument);
    EXPECT_EQ(log.Text().find("ncclSend") != std::string::npos, prints) << value;
  }
}

}  // namespace
}  // namespace hccl::test
