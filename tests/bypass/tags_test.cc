#include <barrier>
#include <climits>
#include <deque>
#include <numeric>

#include "bypass/support.h"

namespace hccl::test {
namespace {

class Tags : public BypassTest {};

TEST_P(Tags, AreReceivedInAnyOrderAndEachInItsOwn) {
  Run(2, [](Rank& self) {
    const std::array<int, 4> tags = {0, 1, 77, INT_MAX};
    for (const size_t count : {size_t{3}, kBeyondALink}) {
      std::deque<std::vector<int>> messages;
      const ScopedStream stream;
      ASSERT_HCCL_OK(hcclGroupStart());
      for (int i = 0; i < 8; ++i) {
        const std::vector<int>& sent = messages.emplace_back(count, i + 10 * self.rank);
        for (const int peer : {0, 1}) {
          EXPECT_HCCL_OK(
              hcclSendTagged(sent.data(), count, hcclInt, peer, tags[i / 2], self.comm, stream));
        }
      }
      ASSERT_HCCL_OK(hcclGroupEnd());
      std::vector<int> received(count);
      for (const int i : {6, 2, 7, 0, 4, 5, 1, 3}) {
        for (const int peer : {0, 1}) {
          ASSERT_HCCL_OK(hcclRecvTagged(received.data(), count, hcclInt, peer, tags[i / 2], nullptr,
                                        self.comm, nullptr));
          EXPECT_TRUE(AllAre(received, i + 10 * peer));
        }
      }
    }
  });
}

// Each send blocks, so the last is reached only if the receiver takes in those before it.
TEST_P(Tags, ThatNobodyHasReceivedHoldUpNothingElse) {
  Run(2, [](Rank& self) {
    constexpr int kTags = 60;
    const auto pass = [&](int tag) {
      int value = self.rank == 0 ? tag : -1;
      ASSERT_HCCL_OK(self.rank == 0
                         ? hcclSendTagged(&value, 1, hcclInt, 1, tag, self.comm, nullptr)
                         : hcclRecvTagged(&value, 1, hcclInt, 0, tag, nullptr, self.comm, nullptr));
      EXPECT_EQ(value, tag);
    };
    std::array<int, 1> sum = {1};
    hcclGraph_t graph = CapturedSum(sum, self.comm);
    const std::array<std::function<void()>, 3> others = {
        [&] { pass(0); }, [&] { EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr)); },
        [&] { EXPECT_HCCL_OK(hcclGraphLaunch(graph, nullptr)); }};
    for (const std::function<void()>& other : others) {
      if (self.rank == 1) other();
      for (int tag = 1; tag <= kTags; ++tag) pass(self.rank == 0 ? tag : kTags + 1 - tag);
      if (self.rank == 0) other();
    }
    EXPECT_EQ(sum[0], 2);
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST_P(Tags, EachTakeEightMessagesWhileTheReceiverMakesNoCall) {
  std::barrier sent(2);
  Run(2, [&](Rank& self) {
    if (self.rank == 1) sent.arrive_and_wait();
    for (int i = 0; i < 4 * 8; ++i) {
      int value = self.rank == 0 ? i : -1;
      EXPECT_HCCL_OK(
          self.rank == 0
              ? hcclSendTagged(&value, 1, hcclInt, 1, i % 4, self.comm, nullptr)
              : hcclRecvTagged(&value, 1, hcclInt, 0, i % 4, nullptr, self.comm, nullptr));
      EXPECT_EQ(value, i);
    }
    if (self.rank == 0) sent.arrive_and_wait();
  });
}

TEST_P(Tags, CanEachBeUsedOnceWithoutEnd) {
  Run(2, [](Rank& self) {
    for (int tag = 1; tag < 3000; ++tag) {
      int value = self.rank == 0 ? tag : 0;
      ASSERT_HCCL_OK(self.rank == 0
                         ? hcclSendTagged(&value, 1, hcclInt, 1, tag, self.comm, nullptr)
                         : hcclRecvTagged(&value, 1, hcclInt, 0, tag, nullptr, self.comm, nullptr));
      ASSERT_EQ(value, tag);
    }
  });
}

TEST_P(Tags, AReceiveFromAnyPeerTakesEachMessageOnceAndNamesItsSender) {
  Run(4, [](Rank& self) {
    for (const int tag : {0, 5}) {
      constexpr size_t kCount = 100003;
      const std::vector<int> sent(kCount, self.rank);
      if (self.rank > 0) {
        for (int i = 0; i < 2; ++i) {
          ASSERT_HCCL_OK(hcclSendTagged(sent.data(), kCount, hcclInt, 0, tag, self.comm, nullptr));
        }
      } else {
        std::vector<std::vector<int>> received(6, sent);
        std::vector<int> sources(6, -1);
        ASSERT_HCCL_OK(hcclGroupStart());
        for (int i = 0; i < 6; ++i) {
          EXPECT_HCCL_OK(hcclRecvTagged(received[i].data(), kCount, hcclInt,
                                        i == 0 ? 2 : HCCL_ANY_PEER, tag, &sources[i], self.comm,
                                        nullptr));
        }
        ASSERT_HCCL_OK(hcclGroupEnd());
        for (int i = 0; i < 6; ++i) EXPECT_TRUE(AllAre(received[i], sources[i]));
        std::ranges::sort(sources);
        EXPECT_EQ(sources, (std::vector{1, 1, 2, 2, 3, 3}));
      }
    }
  });
}

IN_MODES(Tags, "auto", "host");

TEST(Tag, AnyPeerLeavesAMessageToTheReceiveThatNamesItsSender) {
  RunRanks(2, [](Rank& self) {
    const std::array<int, 2> sent = {10 * self.rank + 1, 10 * self.rank + 2};
    std::array<int, 3> got{};
    if (self.rank == 1) {
      for (const int& each : sent)
        EXPECT_HCCL_OK(hcclSend(&each, 1, hcclInt, 0, self.comm, nullptr));
    }
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    if (self.rank == 1) return;
    const ScopedStream stream;
    ASSERT_HCCL_OK(hcclGroupStart());
    for (int i = 0; i < 3; ++i) {
      EXPECT_HCCL_OK(hcclRecvTagged(&got[i], 1, hcclInt, i < 2 ? 1 : HCCL_ANY_PEER, 0, nullptr,
                                    self.comm, stream));
    }
    ASSERT_HCCL_OK(hcclGroupEnd());
    // This rank's own message is sent only after both of rank 1's have been taken.
    hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
    while (counters.bytesReceived < sizeof sent && hcclStreamQuery(stream) == hcclInProgress) {
      ASSERT_HCCL_OK(hcclCommGetCounters(self.comm, 1, &counters));
      std::this_thread::yield();
    }
    ASSERT_HCCL_OK(hcclSend(sent.data(), 1, hcclInt, 0, self.comm, nullptr));
    ASSERT_HCCL_OK(hcclStreamSynchronize(stream));
    EXPECT_EQ(got, (std::array{11, 12, 1}));
  });
}

TEST(Tag, PastTheBudgetASendWaitsOnlyForItsOwnReceive) {
  if (kSanitized) GTEST_SKIP() << "it moves 300 MiB";
  RunRanks(2, [](Rank& self) {
    constexpr int kTags = 600;
    constexpr size_t kCount = 128 << 10;
    constexpr int kWithinBudget = 500;
    std::vector<int> data(kCount + kTags + 1);
    std::array<int, 1> sum = {1};
    hcclGraph_t graph = CapturedSum(sum, self.comm);
    const ScopedStream stream;
    if (self.rank == 0) {
      std::iota(data.begin(), data.end(), 0);
      const auto send = [&](int tag, hcclStream_t on) {
        EXPECT_HCCL_OK(hcclSendTagged(&data[tag], kCount, hcclInt, 1, tag, self.comm, on));
      };
      int tag = 1;
      for (; tag <= kWithinBudget; ++tag) send(tag, nullptr);
      ASSERT_HCCL_OK(hcclGroupStart());
      for (; tag <= kTags; ++tag) send(tag, stream);
      ASSERT_HCCL_OK(hcclGroupEnd());
    }
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    EXPECT_HCCL_OK(hcclGraphLaunch(graph, nullptr));
    EXPECT_EQ(sum[0], 2);
    if (self.rank == 0) {
      EXPECT_EQ(hcclStreamQuery(stream), hcclInProgress);
    }
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    for (int tag = kTags; self.rank == 1 && tag > 0; --tag) {
      ASSERT_HCCL_OK(hcclRecvTagged(data.data(), kCount, hcclInt, tag % 2 == 0 ? 0 : HCCL_ANY_PEER,
                                    tag, nullptr, self.comm, nullptr));
      ASSERT_EQ(data[0], tag);
      ASSERT_EQ(data[kCount - 1], tag + kCount - 1);
    }
    EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST(Tag, MistakesAreNamed) {
  RunRanks(1, [](Rank& self) {
    int value = 0;
    EXPECT_HCCL_ERROR(hcclSendTagged(&value, 1, hcclInt, 0, -1, self.comm, nullptr),
                      hcclInvalidArgument, "tag is negative");
    EXPECT_HCCL_ERROR(hcclSendTagged(&value, 1, hcclInt, HCCL_ANY_PEER, 1, self.comm, nullptr),
                      hcclInvalidArgument, "the peer is -1");
    EXPECT_HCCL_ERROR(hcclCommSetTimeout(self.comm, 0), hcclInvalidArgument, "from 1 to a year");
    ASSERT_HCCL_OK(hcclCommSetTimeout(self.comm, 50));
    EXPECT_HCCL_ERROR(
        hcclRecvTagged(&value, 1, hcclInt, HCCL_ANY_PEER, 9, nullptr, self.comm, nullptr),
        hcclTimeout, "recv(1 int32, any peer, tag 9) has waited");
  });
}

}  // namespace
}  // namespace hccl::test
