// Whole communicators whose RDMA ports look usable and are not. The ranks are threads, since the
// mock lives in one process.
#include <dlfcn.h>

#include <sstream>
#include <vector>

#include "gmock/gmock.h"
#include "support/ranks.h"
#include "transport/verbs/mock.h"

namespace hccl::test {
namespace {

namespace mock = verbs::mock;
using testing::HasSubstr;

class VerbsFallback : public testing::Test {
 protected:
  void SetUp() override {
    void* front = dlopen(VERBS_FRONT, RTLD_NOW);
    ASSERT_NE(front, nullptr);
    *static_cast<const verbs::Library**>(dlsym(front, "verbs_mock_table")) = &library_;
    mock::Install({nic_});
  }

  // Runs an alltoall, in which all ranks dial each other at once, and returns the warnings.
  static std::vector<std::string> Exchange(int ranks, const char* link_timeout = "30s") {
    testing::internal::CaptureStderr();
    RunRanks(ranks, {{"HCCL_TRANSPORT", "verbs,tcp"}, {"HCCL_LINK_TIMEOUT", link_timeout}},
             [](Rank& self) {
               constexpr size_t kBlock = 50000;
               const std::vector<int> sent(kBlock * self.ranks, self.rank);
               std::vector<int> received(sent.size(), -1);
               ASSERT_HCCL_OK(
                   hcclAlltoAll(sent.data(), received.data(), kBlock, hcclInt, self.comm, nullptr));
               for (size_t i = 0; i < received.size(); ++i) ASSERT_EQ(received[i], i / kBlock);
             });
    std::istringstream log(testing::internal::GetCapturedStderr());
    std::vector<std::string> lines;
    for (std::string line; std::getline(log, line);) lines.push_back(line);
    return lines;
  }

  static auto OneForEachOfThreePairs(const char* reason) {
    return testing::AllOf(
        testing::SizeIs(3),
        testing::Each(testing::AllOf(HasSubstr("fall back to tcp, because verbs failed"),
                                     HasSubstr(reason))));
  }

  verbs::Library library_ = mock::TheLibrary();
  mock::DeviceSpec nic_ = mock::RoceDevice("nic0", 1);
};

TEST_F(VerbsFallback, IsNotTakenWhereVerbsWork) {
  EXPECT_THAT(Exchange(4), testing::IsEmpty());
  EXPECT_GT(mock::CountersOf(0).sent_bytes + mock::CountersOf(0).read_bytes,
            12 * 50000 * sizeof(int));
}

TEST_F(VerbsFallback, WhereActivePortsCannotReachEachOther) {
  mock::Cut(0);
  EXPECT_THAT(Exchange(3, "1s"), OneForEachOfThreePairs("nic0:1"));
}

TEST_F(VerbsFallback, WhereNoneOfSeveralRailsWorks) {
  mock::Install({nic_, mock::RoceDevice("nic1", 2)});
  for (const int device : {0, 1}) mock::Cut(device);
  EXPECT_THAT(Exchange(3, "1s"), OneForEachOfThreePairs("nic1:1"));
}

TEST_F(VerbsFallback, IsTakenWithinATimeoutThatWasShortenedLater) {
  mock::Cut(0);
  RunRanks(2, {{"HCCL_TRANSPORT", "verbs,tcp"}}, [](Rank& self) {
    ASSERT_HCCL_OK(hcclCommSetTimeout(self.comm, 4000));
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
  });
}

TEST_F(VerbsFallback, WhereASwitchDropsFullPackets) {
  nic_.switch_mtu = 1024;
  mock::Install({nic_});
  EXPECT_THAT(Exchange(3, "1s"), OneForEachOfThreePairs("nic0:1"));
}

TEST_F(VerbsFallback, WhereNoQueuePairCanBeMade) {
  library_.create_qp = [](ibv_pd* /*domain*/, ibv_qp_init_attr* /*wanted*/) -> ibv_qp* {
    errno = EINVAL;
    return nullptr;
  };
  EXPECT_THAT(Exchange(3), OneForEachOfThreePairs("cannot create a queue pair"));
}

TEST_F(VerbsFallback, WhereNoMemoryCanBePinned) {
  nic_.pinnable_bytes = 64 << 10;
  mock::Install({nic_});
  EXPECT_THAT(Exchange(3), OneForEachOfThreePairs("cannot register"));
}

TEST_F(VerbsFallback, WhereOneRankCannotOpenItsDevice) {
  static std::atomic<int> calls;
  calls = 0;
  library_.alloc_pd = [](ibv_context* context) -> ibv_pd* {
    errno = ENOMEM;
    return calls++ == 0 ? nullptr : mock::TheLibrary().alloc_pd(context);
  };
  EXPECT_THAT(Exchange(3),
              testing::AllOf(testing::SizeIs(2), testing::Each(HasSubstr("protection domain"))));
  EXPECT_GT(mock::CountersOf(0).sent_bytes + mock::CountersOf(0).read_bytes,
            2 * 50000 * sizeof(int));
}

TEST_F(VerbsFallback, IsAnErrorWhereVerbsAreNamedAlone) {
  nic_.pinnable_bytes = 64 << 10;
  mock::Install({nic_});
  const ScopedEnvironment environment({{"HCCL_TRANSPORT", "verbs"}, {"HCCL_SOCKET_IFNAME", "lo"}});
  hcclUniqueId id;
  ASSERT_HCCL_OK(hcclGetUniqueId(&id));
  RunThreads(2, [&](int rank) {
    hcclComm_t comm = nullptr;
    EXPECT_NE(hcclCommInitRank(&comm, 2, id, rank), hcclSuccess);
    EXPECT_THAT(hcclGetLastError(nullptr), HasSubstr("cannot register"));
  });
}

}  // namespace
}  // namespace hccl::test
