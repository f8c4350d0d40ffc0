// Abort and destroy, with work pending and from other threads.
#include <sys/mman.h>

#include <thread>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

void AsThreads(int ranks, const std::function<void(Rank&)>& body, int repeats = 1) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    for (int i = 0; i < repeats; ++i) jobs.Start({ranks, way, "", /*as_threads=*/true}, body);
  }
}

// Aborts twice, after `delay`.
std::jthread AbortLater(hcclComm_t comm, std::chrono::microseconds delay) {
  return std::jthread([=] {
    Sleep(delay);
    EXPECT_TRUE(Ok(hcclCommAbort(comm)));
    EXPECT_TRUE(Ok(hcclCommAbort(comm)));
  });
}

TEST(Abort, ReleasesABlockedCallAndTellsThePeers) {
  AsThreads(3, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 0) {
      const std::jthread first = AbortLater(me.comm, 50ms);
      const std::jthread second = AbortLater(me.comm, 50ms);
      EXPECT_TRUE(Failed(me.Sum(), hcclAborted));
    } else {
      // Rank 1 is blocked too, and rank 2 is idle.
      const hcclResult_t result = me.rank == 1 ? me.Sum() : me.AwaitAsyncError();
      EXPECT_TRUE(Failed(result, hcclRemoteError, {"rank 0 aborted"}, me.comm));
    }
    EXPECT_EQ(me.Sum(), me.rank == 0 ? hcclAborted : hcclRemoteError);
    me.Leave();
  });
}

TEST(Abort, RacesWithCallsAndWithThePeersAborts) {
  AsThreads(3, [](Rank& me) {
    me.Join();
    const hcclComm_t parent = me.comm;
    for (int round = 0; round < 12; ++round) {
      ASSERT_TRUE(Ok(hcclCommSplit(parent, 0, me.rank, &me.comm, nullptr)));
      const std::jthread aborter = AbortLater(me.comm, 40us * round * round * (1 + me.rank));
      const hcclResult_t result = me.SumUntilError(round % 2 == 0 ? kSmall : kLarge / 16);
      EXPECT_TRUE(result == hcclAborted || Failed(result, hcclRemoteError, {"aborted"}))
          << hcclGetLastError(nullptr);
    }
    me.comm = parent;
    EXPECT_TRUE(Ok(me.Sum()));
    me.Leave();
  });
}

TEST(Abort, CutsShortADestroyThatWaits) {
  AsThreads(2, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 0) {
      hcclStream_t stream = nullptr;
      ASSERT_TRUE(Ok(hcclStreamCreate(&stream)));
      ASSERT_TRUE(Ok(hcclBarrier(me.comm, stream)));
      const std::jthread aborter = AbortLater(me.comm, 50ms);
      // Success says that the abort came first, and left nothing to do.
      const hcclResult_t result = hcclCommDestroy(me.comm);
      EXPECT_TRUE(result == hcclSuccess || Failed(result, hcclAborted));
      EXPECT_TRUE(Failed(hcclStreamDestroy(stream), hcclAborted, {"barrier"}));
    }
    me.Barrier();
    me.Leave();
  });
}

TEST(Abort, RacesWithDestroy) {
  AsThreads(2, [](Rank& me) {
    me.Join();
    for (int round = 0; round < 12; ++round) {
      hcclComm_t comm = nullptr;
      ASSERT_TRUE(Ok(hcclCommSplit(me.comm, 0, me.rank, &comm, nullptr)));
      const std::jthread aborter = AbortLater(comm, 0us);
      Sleep(20us * round);
      EXPECT_TRUE(Ok(hcclCommDestroy(comm)));
    }
    me.Leave();
  });
}

// Any later touch of the buffer is a crash.
TEST(Abort, LeavesBuffersAloneOnceAnErrorIsKnown) {
  AsThreads(3, [](Rank& me) {
    me.JoinAndSum();
    const size_t bytes = kLarge * sizeof(int32_t);
    void* buffer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(buffer, MAP_FAILED);
    const auto submit = [&] {
      return hcclAllReduce(buffer, buffer, kLarge, hcclInt32, hcclSum, me.comm, me.stream);
    };
    if (me.rank == 0) {
      EXPECT_TRUE(Ok(submit()));
      EXPECT_TRUE(Ok(hcclCommAbort(me.comm)));
    } else {
      hcclResult_t result = hcclSuccess;
      while (result == hcclSuccess) result = me.Finish(submit());
      EXPECT_TRUE(Failed(result, hcclRemoteError, {"rank 0 aborted"}));
    }
    ASSERT_EQ(mprotect(buffer, bytes, PROT_NONE), 0);
    me.Barrier();
    Sleep(50ms);
    if (me.stream != nullptr) hcclStreamSynchronize(me.stream);
    me.Leave();
  });
}

TEST(Destroy, FinishesPendingWork) {
  AsThreads(3, [](Rank& me) {
    me.Join();
    Sleep(30ms * me.rank);
    std::vector<int32_t> values(kLarge / 16, 1);
    for (int i = 0; i < 4; ++i) {
      ASSERT_TRUE(Ok(hcclAllReduce(values.data(), values.data(), values.size(), hcclInt32, hcclSum,
                                   me.comm, me.stream)));
    }
    EXPECT_TRUE(Ok(hcclCommDestroy(std::exchange(me.comm, nullptr))));
    EXPECT_TRUE(values == std::vector<int32_t>(values.size(), 3 * 3 * 3 * 3));
    me.Leave();
  });
}

TEST(Destroy, GivesUpAtTheTimeout) {
  AsThreads(2, [](Rank& me) {
    hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
    config.timeoutMs = 1500;
    me.Join(&config);
    if (me.rank == 0) {
      hcclStream_t stream = nullptr;
      ASSERT_TRUE(Ok(hcclStreamCreate(&stream)));
      ASSERT_TRUE(Ok(hcclBarrier(me.comm, stream)));
      EXPECT_TRUE(Failed(hcclCommDestroy(std::exchange(me.comm, nullptr)), hcclTimeout));
      EXPECT_TRUE(Failed(hcclStreamDestroy(stream), hcclTimeout, {"barrier", "rank 1"}));
    }
    me.Barrier();
    me.Leave();
  });
}

TEST(Exit, InMidTransferDoesNotCrash) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    if (!way.on_stream) continue;
    jobs.Start({2, way}, [](Rank& me) {
      static std::vector<int32_t> values(kLarge);
      me.JoinAndSum();
      for (int i = 0; i < 8; ++i) {
        ASSERT_TRUE(Ok(hcclAllReduce(values.data(), values.data(), kLarge, hcclInt32, hcclSum,
                                     me.comm, me.stream)));
      }
      me.Barrier();  // The first exit fails the other rank's later calls.
    });
  }
}

TEST(Streams, TwoCommunicatorsInOppositeOrdersBothComplete) {
  AsThreads(2, [](Rank& me) {
    me.Join();
    hcclComm_t comms[2] = {me.comm, nullptr};
    ASSERT_TRUE(Ok(hcclCommSplit(me.comm, 0, me.rank, &comms[1], nullptr)));
    hcclStream_t streams[2] = {};
    std::vector<int32_t> values[2];
    for (const int i : {me.rank, 1 - me.rank}) {
      values[i].assign(kLarge / 4, 1 + i);
      ASSERT_TRUE(Ok(hcclStreamCreate(&streams[i])));
      ASSERT_TRUE(Ok(hcclAllReduce(values[i].data(), values[i].data(), values[i].size(), hcclInt32,
                                   hcclSum, comms[i], streams[i])));
    }
    for (const int i : {me.rank, 1 - me.rank}) {
      EXPECT_TRUE(Ok(hcclStreamDestroy(streams[i])));
      EXPECT_TRUE(values[i] == std::vector<int32_t>(kLarge / 4, 2 * (1 + i)));
    }
    EXPECT_TRUE(Ok(hcclCommDestroy(comms[1])));
    me.Leave();
  });
}

}  // namespace
}  // namespace hccl::failure
