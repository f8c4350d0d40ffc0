#include <gmock/gmock.h>

#include <barrier>
#include <deque>

#include "bypass/support.h"

namespace hccl::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class Graphs : public BypassTest {};

std::string DescriptionOf(hcclGraph_t graph, const char* format) {
  const char* text = "";
  EXPECT_HCCL_OK(hcclGraphDescribe(graph, format, &text));
  return text;
}

TEST_P(Graphs, ReplayEveryKindOfCallOnTwoCommunicatorsBetweenOrdinaryCalls) {
  constexpr int kRanks = 3;
  std::mt19937_64 random = SeededRandom();
  std::deque<Trial> trials;
  for (size_t i = 0; i < 2 * kKindNames.size(); ++i) {
    Call call = RandomCall(static_cast<Kind>(i / 2), kRanks, i % 2 == 0 ? 2000 : 700000, random);
    call.allocated = random();
    trials.emplace_back(call, kRanks);
  }
  Run(kRanks, [&](Rank& self) {
    hcclComm_t second = nullptr;
    ASSERT_HCCL_OK(hcclCommSplit(self.comm, 0, self.rank, &second, nullptr));
    std::deque<Part> parts;
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      for (const Trial& trial : trials) {
        Part& part = parts.emplace_back(trial, self.rank);
        EXPECT_HCCL_OK(part.Submit(parts.size() % 3 == 0 ? second : self.comm, stream));
      }
    });
    const ScopedStream stream;
    for (int run = 0; run < 3; ++run) {
      for (Part& part : parts) part.Reset();
      ASSERT_HCCL_OK(hcclGraphLaunch(graph, run == 1 ? nullptr : hcclStream_t{stream}));
      EXPECT_TRUE(Passes(trials[run], self));
      ASSERT_HCCL_OK(hcclStreamSynchronize(stream));
      for (const Part& part : parts) EXPECT_TRUE(part.Correct());
    }
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
    EXPECT_HCCL_OK(hcclCommDestroy(second));
  });
}

TEST_P(Graphs, KeepTheOrderOfCallsThatShareMemory) {
  Run(2, [](Rank& self) {
    std::vector<int> first(kBeyondALink);
    std::vector<int> second(2 * kBeyondALink);
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      EXPECT_HCCL_OK(Sum(first, self.comm, stream));
      EXPECT_HCCL_OK(
          hcclAllGather(first.data(), second.data(), first.size(), hcclInt, self.comm, stream));
      EXPECT_HCCL_OK(Sum(std::span(first).last(5), self.comm, stream));
    });
    std::ranges::fill(first, self.rank + 1);
    const ScopedStream stream;
    const ScopedStream other;
    // Two launches of one graph never run at once, whatever their streams.
    ASSERT_HCCL_OK(hcclGraphLaunch(graph, stream));
    ASSERT_HCCL_OK(hcclGraphLaunch(graph, other));
    ASSERT_HCCL_OK(hcclGraphDestroy(graph));
    ASSERT_HCCL_OK(hcclStreamSynchronize(stream));
    ASSERT_HCCL_OK(hcclStreamSynchronize(other));
    EXPECT_EQ(first.front(), 6);
    EXPECT_EQ(first.back(), 24);
    EXPECT_EQ(second.front(), 6);
    EXPECT_EQ(second.back(), 12);
  });
}

// Run one after another, either pair would deadlock.
TEST_P(Graphs, OverlapCallsThatShareNoMemory) {
  Run(2, [](Rank& self) {
    const std::vector<int> sent(kBeyondALink, self.rank + 1);
    std::vector<int> received(kBeyondALink);
    std::array<std::vector<int>, 2> sums = {sent, sent};
    std::array<hcclGraph_t, 2> graphs = {CapturedSum(sums[0], self.comm),
                                         CapturedSum(sums[1], self.comm)};
    hcclGraph_t exchange = Captured([&](hcclStream_t stream) {
      const int peer = 1 - self.rank;
      EXPECT_HCCL_OK(hcclSend(sent.data(), sent.size(), hcclInt, peer, self.comm, stream));
      EXPECT_HCCL_OK(hcclRecv(received.data(), sent.size(), hcclInt, peer, self.comm, stream));
    });
    ASSERT_HCCL_OK(hcclGraphLaunch(exchange, nullptr));
    EXPECT_TRUE(AllAre(received, 2 - self.rank));

    const ScopedStream stream;
    ASSERT_HCCL_OK(hcclGraphLaunch(graphs[self.rank], stream));
    ASSERT_HCCL_OK(hcclGraphLaunch(graphs[1 - self.rank], nullptr));
    ASSERT_HCCL_OK(hcclStreamSynchronize(stream));
    EXPECT_TRUE(AllAre(sums[0], 3) && AllAre(sums[1], 3));
    for (hcclGraph_t graph : {graphs[0], graphs[1], exchange})
      EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST(Graph, HoldsAsManyCallsAsTheLimitSays) {
  if (kSanitized) GTEST_SKIP() << "comparing every pair of calls is slow under a sanitizer";
  RunRanks(2, [](Rank& self) {
    std::vector<int> values(4096, 1);
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      for (int& value : values) ASSERT_HCCL_OK(Sum({&value, 1}, self.comm, stream));
      EXPECT_HCCL_ERROR(hcclBarrier(self.comm, stream), hcclInvalidUsage, "at most 4096 calls");
    });
    EXPECT_THAT(DescriptionOf(graph, "text"),
                HasSubstr("call 65: allreduce(1 int32, sum), after 1\n"));
    for (int run = 0; run < 2; ++run) ASSERT_HCCL_OK(hcclGraphLaunch(graph, nullptr));
    EXPECT_TRUE(AllAre(values, 4));
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST_P(Graphs, AreWaitedForByTheirCommunicatorsEnd) {
  Run(2, [](Rank& self) {
    std::vector<int> values(kBeyondALink, 1);
    hcclGraph_t graph = CapturedSum(values, self.comm);
    const ScopedStream stream;
    for (int run = 0; run < 3; ++run) ASSERT_HCCL_OK(hcclGraphLaunch(graph, stream));
    ASSERT_HCCL_OK(hcclCommDestroy(std::exchange(self.comm, nullptr)));
    ASSERT_HCCL_OK(hcclStreamSynchronize(stream));
    EXPECT_TRUE(AllAre(values, 8));
    EXPECT_HCCL_ERROR(hcclGraphLaunch(graph, stream), hcclAborted, "communicator was destroyed");
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST_P(Graphs, ShowBothCallsIfRanksCapturedDifferentOnes) {
  for (const bool exchange_frames : {true, false}) {
    std::barrier both(2);
    Run(2, [&](Rank& self) {
      std::vector<int> values(2 + self.rank);
      hcclGraph_t graph = Captured([&](hcclStream_t stream) {
        EXPECT_HCCL_OK(exchange_frames ? Sum(values, self.comm, stream)
                                       : hcclBroadcast(values.data(), values.data(), 2, hcclInt,
                                                       1 - self.rank, self.comm, stream));
      });
      EXPECT_HCCL_ERROR(hcclGraphLaunch(graph, nullptr), hcclMismatch,
                        "ranks disagree on a captured collective");
      EXPECT_HCCL_OK(hcclGraphDestroy(graph));
      both.arrive_and_wait();
      Abandon(self);
    });
  }
}

TEST_P(Graphs, PassAFailureOnToTheCommunicatorsOfLaterCalls) {
  Run(3, [](Rank& self) {
    hcclComm_t pair = nullptr;
    ASSERT_HCCL_OK(
        hcclCommSplit(self.comm, self.rank == 2 ? HCCL_SPLIT_NOCOLOR : 0, 0, &pair, nullptr));
    std::vector<int> values(4, 1);
    uint64_t progress = 0;
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      if (self.rank != 2) {
        EXPECT_HCCL_OK(hcclStreamWaitValue(stream, &progress, 0));
      }
      if (self.rank == 0) {
        EXPECT_HCCL_OK(hcclRecv(values.data(), 3, hcclInt, 1, pair, stream));
      }
      if (self.rank == 1) {
        EXPECT_HCCL_OK(hcclSend(values.data(), 4, hcclInt, 0, pair, stream));
      }
      EXPECT_HCCL_OK(Sum(values, self.comm, stream));
      EXPECT_HCCL_OK(hcclStreamWriteValue(stream, &progress, 1));
    });
    EXPECT_NE(hcclGraphLaunch(graph, nullptr), hcclSuccess);
    EXPECT_THAT(hcclGetLastError(nullptr), HasSubstr("rank 1 sent 4 int32, but rank 0 expected 3"));
    EXPECT_EQ(progress, HCCL_VALUE_FAILED);
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
    EXPECT_HCCL_OK(hcclCommAbort(pair));
    Abandon(self);
  });
}

TEST(Graph, KeepsItsOrderForAWindowThatIsRegisteredAfterTheCapture) {
  std::barrier launched(2);
  RunRanks(2, [&](Rank& self) {
    int exposed = 0;
    int token = 0;
    // Only the message tells rank 0 that its window has been written.
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      if (self.rank == 0) {
        EXPECT_HCCL_OK(hcclRecv(&token, 1, hcclInt, 1, self.comm, stream));
        EXPECT_HCCL_OK(hcclSend(&exposed, 1, hcclInt, 1, self.comm, stream));
      } else {
        EXPECT_HCCL_OK(hcclSend(&token, 1, hcclInt, 0, self.comm, stream));
        EXPECT_HCCL_OK(hcclRecv(&token, 1, hcclInt, 0, self.comm, stream));
      }
    });
    hcclWindow_t window = nullptr;
    ASSERT_HCCL_OK(hcclCommWindowRegister(self.comm, &exposed, sizeof exposed, &window, 0));
    const ScopedStream stream;
    if (self.rank == 0) {
      EXPECT_HCCL_OK(hcclGraphLaunch(graph, stream));
    }
    launched.arrive_and_wait();
    if (self.rank == 1) {
      Pause(20);  // A send that was not held back has left by now.
      const int value = 42;
      EXPECT_HCCL_OK(hcclPut(&value, 1, hcclInt, 0, window, 0, self.comm, nullptr));
      EXPECT_HCCL_OK(hcclFlush(0, self.comm, nullptr));
      EXPECT_HCCL_OK(hcclGraphLaunch(graph, nullptr));
      EXPECT_EQ(token, 42);
    }
    EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST(Graph, KeepsTheOrderOfOnePeersMessagesAndOfCallsOnAWindow) {
  RunRanks(1, {{"HCCL_MODE", "auto"}}, [](Rank& self) {
    std::array<int, 4> values{};
    hcclWindow_t window = nullptr;
    ASSERT_HCCL_OK(hcclCommWindowRegister(self.comm, &values[3], sizeof(int), &window, 0));
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      EXPECT_HCCL_OK(hcclGroupStart());
      EXPECT_HCCL_OK(hcclSend(&values[0], 1, hcclInt, 0, self.comm, stream));
      EXPECT_HCCL_OK(hcclSend(&values[1], 1, hcclInt, 0, self.comm, stream));
      EXPECT_HCCL_OK(hcclRecv(&values[2], 1, hcclInt, 0, self.comm, stream));
      EXPECT_HCCL_OK(hcclGroupEnd());
      EXPECT_HCCL_OK(Sum({&values[3], 1}, self.comm, stream));
      EXPECT_HCCL_OK(hcclFlush(HCCL_ALL_PEERS, self.comm, stream));
    });
    const std::string text = DescriptionOf(graph, "text");
    EXPECT_THAT(text, HasSubstr("call 1: send(1 int32, peer 0), after 0\n"));
    EXPECT_THAT(text, HasSubstr("call 2: recv(1 int32, peer 0)\n"));
    EXPECT_THAT(text, HasSubstr("call 3: allreduce(1 int32, sum), after 1, 2\n"));
    EXPECT_THAT(text, HasSubstr("call 4: flush(peer 0), after 3\n"));
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST(Graph, MismatchThatNoRunNoticesIsFoundByDestroy) {
  std::barrier both(2);
  RunRanks(2, {{"HCCL_TRANSPORT", "shm"}}, [&](Rank& self) {
    int value = 0;
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      EXPECT_HCCL_OK(hcclBroadcast(&value, &value, 1, hcclInt, self.rank, self.comm, stream));
    });
    EXPECT_HCCL_OK(hcclGraphLaunch(graph, nullptr));
    both.arrive_and_wait();
    if (self.rank == 0) {
      EXPECT_HCCL_ERROR(hcclCommDestroy(std::exchange(self.comm, nullptr)), hcclMismatch,
                        "rank 1 called broadcast(1 int32, root 1)");
    }
    both.arrive_and_wait();
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
    Abandon(self);
  });
}

TEST(Graph, BehindAWaitEndsThatWaitWhenItsCommunicatorIsAborted) {
  RunRanks(1, [](Rank& self) {
    const uint64_t never = 0;
    hcclGraph_t graph = CapturedSum({}, self.comm);
    const ScopedStream stream;
    ASSERT_HCCL_OK(hcclStreamWaitValue(stream, &never, 1));
    ASSERT_HCCL_OK(hcclGraphLaunch(graph, stream));
    Abandon(self);
    EXPECT_HCCL_ERROR(hcclStreamSynchronize(stream), hcclAborted, "cancelled");
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

IN_MODES(Graphs, "auto", "host", "offload");

TEST(Graph, ShowsItsCallsAndTheirOrder) {
  RunRanks(2, [](Rank& self) {
    std::vector<int> a(8);
    std::vector<int> b(8);
    uint64_t word = 0;
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      EXPECT_HCCL_OK(Sum(a, self.comm, stream));
      EXPECT_HCCL_OK(Sum(b, self.comm, stream));
      EXPECT_HCCL_OK(hcclSendTagged(a.data(), 8, hcclInt, 0, 7, self.comm, stream));
      EXPECT_HCCL_OK(hcclStreamWriteValue(stream, &word, 1));
    });
    const std::string text = DescriptionOf(graph, " Text\n");
    EXPECT_THAT(text, HasSubstr("call 1: allreduce(8 int32, sum)\n"));
    EXPECT_THAT(text, HasSubstr("call 2: send(8 int32, peer 0, tag 7), after 0\n"));
    EXPECT_THAT(text, HasSubstr(", 1), after 1, 2\n"));
    EXPECT_THAT(text, HasSubstr("SEND"));
    EXPECT_THAT(DescriptionOf(graph, "json"), HasSubstr(R"("after": [1, 2], "plan": null})"));
    const std::string dot = DescriptionOf(graph, "dot");
    EXPECT_THAT(dot, HasSubstr("call0 -> call2;"));
    EXPECT_THAT(dot, Not(HasSubstr("call0 -> call3;")));
    const char* none = nullptr;
    EXPECT_HCCL_ERROR(hcclGraphDescribe(graph, "svg", &none), hcclInvalidArgument,
                      "text, json or dot");
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
    EXPECT_HCCL_ERROR(hcclGraphLaunch(graph, nullptr), hcclInvalidArgument, "has been destroyed");
  });
}

TEST(Graph, RefusesWhatItCannotCaptureAndSaysWhy) {
  RunRanks(1, [](Rank& self) {
    const ScopedStream stream;
    hcclGraph_t empty = Captured([](hcclStream_t /*stream*/) {});
    hcclGraph_t graph = nullptr;
    int value = 0;
    EXPECT_HCCL_OK(hcclGraphLaunch(empty, nullptr));
    EXPECT_HCCL_ERROR(hcclStreamBeginCapture(nullptr), hcclInvalidArgument, "its calls block");
    EXPECT_HCCL_ERROR(hcclStreamEndCapture(stream, &graph), hcclInvalidUsage, "no hcclStreamBegin");
    ASSERT_HCCL_OK(hcclStreamBeginCapture(stream));
    EXPECT_HCCL_ERROR(hcclStreamBeginCapture(stream), hcclInvalidUsage, "already");
    EXPECT_HCCL_ERROR(hcclStreamSynchronize(stream), hcclInvalidUsage, "do not run");
    EXPECT_HCCL_ERROR(hcclStreamQuery(stream), hcclInvalidUsage, "do not run");
    EXPECT_HCCL_ERROR(hcclGraphLaunch(empty, stream), hcclInvalidUsage, "do not nest");
    EXPECT_HCCL_ERROR(hcclStreamAddCallback(
                          stream, [](hcclResult_t, void*) {}, nullptr),
                      hcclInvalidUsage, "application's code");
    EXPECT_HCCL_ERROR(
        hcclRecvTagged(&value, 1, hcclInt, HCCL_ANY_PEER, 0, nullptr, self.comm, stream),
        hcclInvalidUsage, "paired");
    EXPECT_HCCL_OK(hcclGroupStart());
    EXPECT_HCCL_ERROR(hcclStreamEndCapture(stream, &graph), hcclInvalidUsage, "group");
    EXPECT_HCCL_OK(hcclGroupEnd());
    ASSERT_HCCL_OK(hcclStreamEndCapture(stream, &graph));
    EXPECT_THAT(DescriptionOf(graph, "text"), HasSubstr("graph of 0 calls"));
    for (hcclGraph_t each : {empty, graph}) EXPECT_HCCL_OK(hcclGraphDestroy(each));
    // Its end drops a capture that is open.
    ASSERT_HCCL_OK(hcclStreamBeginCapture(stream));
    EXPECT_HCCL_OK(hcclBarrier(self.comm, stream));
  });
}

}  // namespace
}  // namespace hccl::test
