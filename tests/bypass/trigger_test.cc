// Armed graphs, and the words and callbacks of streams.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <barrier>
#include <csignal>

#include "bypass/support.h"

namespace hccl::test {
namespace {

class Triggers : public BypassTest {};

thread_local std::atomic<int>* trapped_calls = nullptr;

// Runs `body` on a thread whose system calls are counted, and not made. Returns their number.
int CountSystemCalls(const std::function<void()>& body) {
  std::atomic<int> count = 0;
  std::signal(SIGSYS, [](int /*signal*/) { ++*trapped_calls; });
  std::thread([&] {
    trapped_calls = &count;
    std::array<sock_filter, 5> rules = {{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    }};
    const sock_fprog filter = {rules.size(), rules.data()};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
    body();
    syscall(SYS_exit, 0);  // The C library's way out makes further calls.
  }).join();
  return count;
}

TEST_P(Triggers, NeedNoSystemCallOfTheApplication) {
  if (kSanitized) GTEST_SKIP() << "sanitizers make system calls of their own";
  ASSERT_EQ(CountSystemCalls([] { getppid(); }), 1);
  Run(2, [](Rank& self) {
    std::vector<int> values(50000);
    uint64_t trigger = 0;
    uint64_t done = 0;
    hcclGraph_t graph = CapturedSum(values, self.comm);
    ASSERT_HCCL_OK(hcclGraphArm(graph, &trigger, &done));
    int right = 0;
    EXPECT_EQ(0, CountSystemCalls([&] {
                for (int run = 1; run <= 10; ++run) {
                  std::ranges::fill(values, run + self.rank);
                  Store(trigger, run);
                  while (Load(done) < trigger) {
                  }
                  right += AllAre(values, 2 * run + 1) ? 1 : 0;
                }
              }));
    EXPECT_EQ(right, 10);
    EXPECT_EQ(done, 10);
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST_P(Triggers, CountEveryIncrementAfterAPauseLongerThanTheTimeout) {
  Run(2, [](Rank& self) {
    std::vector<int> values(8, 1);
    uint64_t trigger = 40;
    uint64_t done = 99;
    hcclGraph_t graph = CapturedSum(values, self.comm);
    ASSERT_HCCL_OK(hcclGraphArm(graph, &trigger, &done));
    EXPECT_HCCL_ERROR(hcclGraphArm(graph, &trigger, &done), hcclInvalidUsage, "armed already");
    EXPECT_HCCL_ERROR(hcclGraphLaunch(graph, nullptr), hcclInvalidUsage, "only its trigger");
    ASSERT_HCCL_OK(hcclCommSetTimeout(self.comm, 100));
    Pause(400);
    ASSERT_HCCL_OK(hcclCommSetTimeout(self.comm, 60000));
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    EXPECT_EQ(Load(done), 0);
    Store(trigger, 43);
    EXPECT_EQ(AwaitWord(done, 3), 3);
    EXPECT_TRUE(AllAre(values, 8));
    // The end of the graph waits for these two.
    Store(trigger, 45);
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
    EXPECT_EQ(done, 5);
    Store(trigger, 46);
    Pause(10);
    EXPECT_EQ(done, 5);
    EXPECT_TRUE(AllAre(values, 32));
  });
}

TEST_P(Triggers, ShowAFailureInTheDoneWord) {
  for (const bool triggered : {false, true}) {
    std::barrier armed(2);
    Run(2, [&](Rank& self) {
      std::vector<int> values(8);
      uint64_t trigger = 0;
      uint64_t done = 0;
      hcclGraph_t graph = CapturedSum(values, self.comm);
      ASSERT_HCCL_OK(hcclGraphArm(graph, &trigger, &done));
      if (triggered && self.rank == 0) Store(trigger, 1);
      armed.arrive_and_wait();
      if (self.rank == 1) Abandon(self);
      EXPECT_EQ(AwaitWord(done, 1), HCCL_VALUE_FAILED);
      EXPECT_HCCL_ERROR(hcclGraphDestroy(graph), self.rank == 1 ? hcclAborted : hcclRemoteError,
                        "rank 1 aborted");
    });
  }
}

TEST_P(Triggers, AreDestroyedInTheMiddleOfAWait) {
  std::barrier both_started(2);
  Run(2, [&](Rank& self) {
    std::vector<int> values(8);
    uint64_t trigger = 0;
    uint64_t done = 0;
    uint64_t started = 0;
    const uint64_t never = 0;
    hcclGraph_t graph = Captured([&](hcclStream_t stream) {
      EXPECT_HCCL_OK(hcclStreamWriteValue(stream, &started, 1));
      if (self.rank == 0) {
        EXPECT_HCCL_OK(hcclStreamWaitValue(stream, &never, 1));
      }
      EXPECT_HCCL_OK(Sum(values, self.comm, stream));
    });
    ASSERT_HCCL_OK(hcclGraphArm(graph, &trigger, &done));
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    Store(trigger, 1);
    EXPECT_EQ(AwaitWord(started, 1), 1);
    both_started.arrive_and_wait();
    EXPECT_HCCL_ERROR(hcclGraphDestroy(graph), self.rank == 0 ? hcclAborted : hcclRemoteError,
                      "the wait was cancelled");
    EXPECT_EQ(done, HCCL_VALUE_FAILED);
    Abandon(self);
  });
}

TEST_P(Triggers, MoveEachBucketAsItIsMarkedReady) {
  Run(2, [](Rank& self) {
    std::array<std::vector<int>, 3> buckets;
    buckets.fill(std::vector<int>(20000));
    uint64_t ready = 0;
    uint64_t reduced = 0;
    const ScopedStream stream;
    for (size_t i = 0; i < buckets.size(); ++i) {
      ASSERT_HCCL_OK(hcclStreamWaitValue(stream, &ready, i + 1));
      ASSERT_HCCL_OK(Sum(buckets[i], self.comm, stream));
      ASSERT_HCCL_OK(hcclStreamWriteValue(stream, &reduced, i + 1));
    }
    for (size_t i = 0; i < buckets.size(); ++i) {
      Pause(5);
      EXPECT_EQ(Load(reduced), i);
      std::ranges::fill(buckets[i], self.rank + 1);
      Store(ready, i + 1);
      ASSERT_EQ(AwaitWord(reduced, i + 1), i + 1);
      EXPECT_TRUE(AllAre(buckets[i], 3));
    }
  });
}

TEST_P(Triggers, AreWaitedForByTheirCommunicatorsEnd) {
  Run(2, [](Rank& self) {
    std::vector<int> values(8, 1);
    uint64_t trigger = 0;
    uint64_t done = 0;
    hcclGraph_t graph = CapturedSum(values, self.comm);
    ASSERT_HCCL_OK(hcclGraphArm(graph, &trigger, &done));
    Pause(20);
    Store(trigger, 2);
    ASSERT_HCCL_OK(hcclCommDestroy(std::exchange(self.comm, nullptr)));
    EXPECT_HCCL_ERROR(hcclGraphDestroy(graph), hcclAborted, "communicator was destroyed");
    EXPECT_TRUE(AllAre(values, 4));
  });
}

IN_MODES(Triggers, "auto", "offload");

class StreamWords : public BypassTest {};

TEST_P(StreamWords, AndCallbacksReportAFailureWhateverIsWaitedFor) {
  std::barrier submitted(2);
  Run(2, [&](Rank& self) {
    std::vector<int> values(8, 1);
    const uint64_t never = 0;
    std::array<uint64_t, 2> words{};
    std::array<std::atomic<hcclResult_t>, 2> results = {hcclInProgress, hcclInProgress};
    const auto note = [](hcclResult_t result, void* into) {
      static_cast<std::atomic<hcclResult_t>*>(into)->store(result);
    };
    const ScopedStream stream;
    for (size_t i = 0; i < 2; ++i) {
      if (i == 1) {
        ASSERT_HCCL_OK(hcclStreamWaitValue(stream, &never, 1));
      }
      ASSERT_HCCL_OK(Sum(values, self.comm, stream));
      ASSERT_HCCL_OK(hcclStreamWriteValue(stream, &words[i], 7));
      ASSERT_HCCL_OK(hcclStreamAddCallback(stream, note, &results[i]));
      if (i == 0) {
        ASSERT_HCCL_OK(hcclStreamSynchronize(stream));
      }
    }
    submitted.arrive_and_wait();
    Abandon(self);
    EXPECT_NE(hcclStreamSynchronize(stream), hcclSuccess);
    EXPECT_EQ(words, (std::array<uint64_t, 2>{7, HCCL_VALUE_FAILED}));
    EXPECT_EQ(results[0], hcclSuccess);
    EXPECT_TRUE(results[1] == hcclAborted || results[1] == hcclRemoteError) << results[1];
  });
}

IN_MODES(StreamWords, "auto", "host", "offload");

TEST(StreamWord, ThatNeverChangesTimesOut) {
  const ScopedEnvironment settings(Variables{{"HCCL_TIMEOUT", "50ms"}});
  uint64_t word = 0;
  EXPECT_HCCL_OK(hcclStreamWriteValue(nullptr, &word, 3));
  EXPECT_HCCL_OK(hcclStreamWaitValue(nullptr, &word, 2));
  EXPECT_HCCL_ERROR(hcclStreamWaitValue(nullptr, &word, 4), hcclTimeout, "still holds 3");
  word = HCCL_VALUE_FAILED;
  EXPECT_HCCL_ERROR(hcclStreamWaitValue(nullptr, &word, 4), hcclAborted, "has failed");
  EXPECT_HCCL_ERROR(hcclStreamWaitValue(nullptr, nullptr, 4), hcclInvalidArgument, "word is NULL");
  EXPECT_HCCL_OK(hcclGroupStart());
  EXPECT_HCCL_ERROR(hcclStreamWriteValue(nullptr, &word, 4), hcclInvalidUsage, "group");
  EXPECT_HCCL_ERROR(hcclGroupEnd(), hcclInvalidUsage, "hcclStreamWriteValue");
}

TEST(Trigger, IsRefusedWithoutAnEngineAndFailsIfItGoesBack) {
  uint64_t trigger = 5;
  uint64_t done = 0;
  RunRanks(1, {{"HCCL_MODE", "host"}}, [&](Rank& self) {
    hcclGraph_t graph = CapturedSum({}, self.comm);
    EXPECT_HCCL_ERROR(hcclGraphArm(graph, &trigger, &done), hcclInvalidUsage, "HCCL_MODE=host");
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
  RunRanks(1, {{"HCCL_MODE", "auto"}}, [&](Rank& self) {
    hcclGraph_t graph = CapturedSum({}, self.comm);
    EXPECT_HCCL_ERROR(hcclGraphArm(graph, &done, &done), hcclInvalidArgument, "same word");
    ASSERT_HCCL_OK(hcclGraphArm(graph, &trigger, &done));
    Store(trigger, 4);
    EXPECT_EQ(AwaitWord(done, 1), HCCL_VALUE_FAILED);
    EXPECT_HCCL_ERROR(hcclGraphDestroy(graph), hcclInvalidUsage, "went back from 5 to 4");
  });
}

}  // namespace
}  // namespace hccl::test
