// What happens to pending work when a process ends without destroying its communicator.
#include <gmock/gmock.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "failure/jobs.h"
#include "support/ranks.h"

namespace hccl::failure {
namespace {

// It is never freed, so that it outlives the exit handlers.
int32_t* Lasting(size_t count, int32_t value) {
  void* memory = mmap(nullptr, count * sizeof(int32_t), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::fill_n(static_cast<int32_t*>(memory), count, value);
  return static_cast<int32_t*>(memory);
}

// Handlers run in reverse order, so the peers that Meet go on only once the exit has begun.
void MeetAtExit(Rank& me) {
  static Rank* const rank = &me;
  ASSERT_EQ(std::atexit([] { rank->Barrier(); }), 0);
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

void AwaitExitOf(pid_t process) {
  pollfd end = {static_cast<int>(syscall(SYS_pidfd_open, process, 0)), POLLIN};
  ASSERT_EQ(poll(&end, 1, -1), 1);
  close(end.fd);
}

void OnEachStreamWay(const std::function<void(Rank&)>& body) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    if (way.on_stream) jobs.Start({2, way}, body);
  }
}

TEST(NormalExit, DeliversSendsAndCollectivesAndDropsReceives) {
  OnEachStreamWay([](Rank& me) {
    me.Join();
    int32_t* sum = Lasting(kLarge, me.rank + 1);
    int32_t* message = Lasting(kLarge, me.rank == 0 ? 7 : 0);
    if (me.rank == 0) {
      hcclStream_t other = nullptr;
      ASSERT_TRUE(Ok(hcclStreamCreate(&other)));
      ASSERT_TRUE(Ok(hcclRecv(Lasting(1, 0), 1, hcclInt32, 1, me.comm, other)));
      ASSERT_TRUE(Ok(hcclSend(message, kLarge, hcclInt32, 1, me.comm, me.stream)));
      ASSERT_TRUE(Ok(hcclAllReduce(sum, sum, kLarge, hcclInt32, hcclSum, me.comm, me.stream)));
      ASSERT_TRUE(Ok(hcclSend(message, 1, hcclInt32, 1, me.comm, me.stream)));
      return MeetAtExit(me);
    }
    me.Barrier();
    EXPECT_TRUE(Ok(hcclRecv(message, kLarge, hcclInt32, 0, me.comm, nullptr)));
    EXPECT_TRUE(Ok(hcclAllReduce(sum, sum, kLarge, hcclInt32, hcclSum, me.comm, nullptr)));
    EXPECT_EQ(std::count(message, message + kLarge, 7), kLarge);
    EXPECT_EQ(std::count(sum, sum + kLarge, 3), kLarge);
    AwaitExitOf(me.PidOf(0));
    EXPECT_TRUE(Ok(hcclRecv(sum, 1, hcclInt32, 0, me.comm, nullptr)));
    EXPECT_EQ(sum[0], 7);
  });
}

TEST(NormalExit, FinishesGraphs) {
  OnEachStreamWay([](Rank& me) {
    me.Join();
    int32_t* sum = Lasting(kLarge, 1);
    hcclGraph_t graph = nullptr;
    ASSERT_TRUE(Ok(hcclStreamBeginCapture(me.stream)));
    ASSERT_TRUE(Ok(hcclAllReduce(sum, sum, kLarge, hcclInt32, hcclSum, me.comm, me.stream)));
    ASSERT_TRUE(Ok(hcclStreamEndCapture(me.stream, &graph)));
    if (me.rank == 1) me.Barrier();
    for (int run = 0; run < 3; ++run) ASSERT_TRUE(Ok(hcclGraphLaunch(graph, me.stream)));
    if (me.rank == 0) return MeetAtExit(me);
    EXPECT_TRUE(Ok(hcclStreamSynchronize(me.stream)));
    EXPECT_EQ(std::count(sum, sum + kLarge, 8), kLarge);
  });
}

TEST(NormalExit, WaitsNeitherForADeadPeerNorForAWordNorForAnotherThread) {
  Jobs jobs;
  const Way way = {"shm", "auto", true};
  jobs.Start({2, way}, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 1) {
      me.Barrier();
      me.Die();
    }
    ASSERT_TRUE(Ok(hcclBarrier(me.comm, me.stream)));
    MeetAtExit(me);
  });
  jobs.Start({2, way}, [](Rank& me) {
    static const uint64_t never = 0;
    me.JoinAndSum();
    if (me.rank == 0) {
      ASSERT_TRUE(Ok(hcclStreamWaitValue(me.stream, &never, 1)));
    }
    EXPECT_EQ(hcclBarrier(me.comm, me.rank == 0 ? me.stream : nullptr),
              me.rank == 0 ? hcclSuccess : hcclRemoteError);
  });
  // The receive is under way and the send is needed, but the one does not lead to the other.
  jobs.Start({2, way}, [](Rank& me) {
    static const uint64_t never = 0;
    me.JoinAndSum();
    if (me.rank == 1) return AwaitExitOf(me.PidOf(0));
    hcclStream_t other = nullptr;
    ASSERT_TRUE(Ok(hcclStreamCreate(&other)));
    ASSERT_TRUE(Ok(hcclRecv(Lasting(1, 0), 1, hcclInt32, 1, me.comm, other)));
    ASSERT_TRUE(Ok(hcclStreamWaitValue(me.stream, &never, 1)));
    ASSERT_TRUE(Ok(hcclSend(Lasting(1, 7), 1, hcclInt32, 1, me.comm, me.stream)));
  });
  jobs.Start({2, way}, [](Rank& me) {
    me.JoinAndSum();
    std::thread([comm = me.comm] {
      while (hcclBarrier(comm, nullptr) == hcclSuccess) {
      }
    }).detach();
  });
}

TEST(ExitByAnError, DoesNotWaitAndTellsThePeer) {
  OnEachStreamWay([](Rank& me) {
    // This handler runs after the library's, and gives the job the status that it expects.
    if (me.rank == 0) {
      ASSERT_EQ(std::atexit([] { _exit(testing::Test::HasFailure() ? 1 : 0); }), 0);
    }
    me.JoinAndSum();
    if (me.rank == 0) {
      EXPECT_TRUE(Ok(hcclBarrier(me.comm, me.stream)));
      std::exit(3);
    }
    EXPECT_TRUE(Failed(me.AwaitAsyncError(), hcclRemoteError, {"rank 0 exited"}, me.comm));
  });
}

// Host mode has no engine, so nothing is sent before the exit.
TEST(NormalExit, SendsNothingFromMemoryThatIsGone) {
  enum class Buffer : uint8_t { kLiveFrame, kDeadFrame, kUnmapped };
  Jobs jobs;
  for (const Buffer buffer : {Buffer::kLiveFrame, Buffer::kDeadFrame, Buffer::kUnmapped}) {
    jobs.Start({2, {"shm", "host", true}}, [buffer](Rank& me) {
      me.JoinAndSum();
      std::array<int32_t, 4096> local{};
      if (me.rank == 0) {
        local.fill(7);
        int32_t* from = buffer == Buffer::kUnmapped ? Lasting(local.size(), 7) : local.data();
        ASSERT_TRUE(Ok(hcclSend(from, local.size(), hcclInt32, 1, me.comm, me.stream)));
        if (buffer == Buffer::kUnmapped) munmap(from, sizeof(local));
        if (buffer == Buffer::kLiveFrame) std::exit(0);
        return;
      }
      const hcclResult_t result = hcclRecv(&local, local.size(), hcclInt32, 0, me.comm, nullptr);
      if (buffer == Buffer::kLiveFrame) {
        EXPECT_TRUE(Ok(result));
        EXPECT_EQ(std::ranges::count(local, 7), local.size());
      } else {
        EXPECT_TRUE(Failed(result, hcclRemoteError, {"rank 0", "buffer no longer exists"}));
      }
    });
  }
}

// As a vector that is a local of main is, when main returns.
TEST(NormalExit, SendsNothingFromABlockThatWasFreed) {
  if (test::kSanitized) GTEST_SKIP() << "the sanitizers do not hand freed blocks out again";
  Jobs jobs;
  for (const size_t count : {1, 100, 1000, 30'000, 1'000'000}) {
    for (const bool freed : {false, true}) {
      jobs.Start({2, {"shm", "host", true}}, [count, freed](Rank& me) {
        SCOPED_TRACE(count);
        me.JoinAndSum();
        std::vector<int32_t> data(count, 7 * (1 - me.rank));
        if (me.rank == 0) {
          ASSERT_TRUE(Ok(hcclSend(data.data(), count, hcclInt32, 1, me.comm, me.stream)));
          if (freed) data = std::vector<int32_t>();
          std::exit(256);  // Its parent sees 0.
        }
        const hcclResult_t result = hcclRecv(data.data(), count, hcclInt32, 0, me.comm, nullptr);
        if (freed) {
          EXPECT_TRUE(Failed(result, hcclRemoteError, {"rank 0", "buffer no longer exists"}));
        } else {
          EXPECT_TRUE(Ok(result));
          EXPECT_EQ(std::ranges::count(data, 7), count);
        }
      });
    }
  }
}

TEST(NormalExit, FromACallbackDoesNotHang) {
  OnEachStreamWay([](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 1) {
      EXPECT_TRUE(Failed(hcclBarrier(me.comm, nullptr), hcclRemoteError, {"rank 0"}));
      return;
    }
    const auto leave = [](hcclResult_t /*result*/, void* /*argument*/) { std::exit(0); };
    ASSERT_TRUE(Ok(hcclStreamAddCallback(me.stream, leave, nullptr)));
    ASSERT_TRUE(Ok(hcclBarrier(me.comm, me.stream)));
    hcclStreamSynchronize(me.stream);
    for (;;) pause();
  });
}

TEST(NormalExit, FromASignalHandlerDoesNotWaitForTheInterruptedCall) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 1) return AwaitExitOf(me.PidOf(0));
      std::signal(SIGALRM, [](int /*signal*/) { std::exit(0); });
      ualarm(100'000, 0);
      me.Finish(hcclBarrier(me.comm, me.stream));
      ADD_FAILURE() << "the barrier has ended";
    });
  }
}

TEST(NormalExit, LogsAMismatchThatNoCallReported) {
  testing::internal::CaptureStderr();
  Jobs().Start({2}, [](Rank& me) {
    setenv("HCCL_DEBUG", "warn", 1);
    me.JoinAndSum();
    int32_t value = me.rank;
    EXPECT_TRUE(Ok(hcclBroadcast(&value, &value, 1, hcclInt32, me.rank, me.comm, nullptr)));
    me.Barrier();
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::ContainsRegex("returned success was wrong.*root [01].*root [01]"));
}

TEST(AReceiveFromAnyPeer, FailsOnceAllPeersHaveLeftAndNoSooner) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({6, way}, [](Rank& me) {
      me.Join();
      int32_t value = me.rank;
      const auto receive = [&] {
        return me.Finish(
            hcclRecvTagged(&value, 1, hcclInt32, HCCL_ANY_PEER, 0, nullptr, me.comm, me.stream));
      };
      if (me.rank == 0) {
        EXPECT_TRUE(Ok(receive()));
        EXPECT_EQ(value, 4);
        EXPECT_TRUE(Failed(receive(), hcclRemoteError, {"any peer"}));
      } else if (me.rank == 4) {
        for (const int other : {1, 2, 3, 5}) AwaitExitOf(me.PidOf(other));
        Sleep(600ms);  // Long enough for rank 0 to give up, if it wrongly would.
        EXPECT_TRUE(Ok(hcclSend(&value, 1, hcclInt32, 0, me.comm, nullptr)));
      }
    });
  }
}

TEST(AWaitForAWord, DoesNotCountTheTimeForWhichTheProcessWasStopped) {
  const pid_t child = Fork([] {
    uint64_t word = 0;
    setenv("HCCL_TIMEOUT", "1.5", 1);
    hcclStream_t stream = nullptr;
    ASSERT_TRUE(Ok(hcclStreamCreate(&stream)));
    ASSERT_TRUE(Ok(hcclStreamWaitValue(stream, &word, 1)));
    Sleep(50ms);
    raise(SIGSTOP);
    Sleep(50ms);
    __atomic_store_n(&word, 1, __ATOMIC_RELEASE);
    EXPECT_TRUE(Ok(hcclStreamSynchronize(stream)));
  });
  ASSERT_EQ(waitpid(child, nullptr, WUNTRACED), child);
  Sleep(1600ms);
  kill(child, SIGCONT);
  EXPECT_TRUE(ExitsCleanly(child));
}

}  // namespace
}  // namespace hccl::failure
