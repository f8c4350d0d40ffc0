// Failures and delays that reach beyond the call in which they arise.
#include <sched.h>

#include <fstream>

#include "control/rendezvous_id.h"
#include "failure/jobs.h"
#include "failure/probes.h"

namespace hccl::failure {
namespace {

hcclComm_t SplitOf(const Rank& me, int color) {
  hcclComm_t part = nullptr;
  EXPECT_TRUE(Ok(hcclCommSplit(me.comm, color, me.rank, &part, nullptr)));
  return part;
}

TEST(AfterAFailure, AStreamGivesNoPeerUnwrittenData) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    if (!way.on_stream) continue;
    jobs.Start({3, way}, [](Rank& me) {
      me.Join();
      hcclComm_t first = SplitOf(me, me.rank == 2 ? HCCL_SPLIT_NOCOLOR : 0);
      hcclComm_t second = SplitOf(me, me.rank == 1 ? HCCL_SPLIT_NOCOLOR : 0);
      int32_t values[3] = {1, -1, -1};
      if (me.rank == 0) {
        EXPECT_TRUE(Ok(hcclAllReduce(values, values + 1, 1, hcclInt32, hcclSum, first, me.stream)));
        EXPECT_TRUE(
            Ok(hcclAllReduce(values + 1, values + 2, 1, hcclInt32, hcclSum, second, me.stream)));
      }
      me.Barrier();
      if (me.rank == 0) {
        EXPECT_TRUE(Failed(hcclStreamSynchronize(me.stream), hcclRemoteError, {"aborted"}));
      } else if (me.rank == 1) {
        EXPECT_TRUE(Ok(hcclCommAbort(first)));
      } else {
        EXPECT_TRUE(
            Failed(hcclAllReduce(values, values + 2, 1, hcclInt32, hcclSum, second, nullptr),
                   hcclRemoteError, {"an earlier operation on the same stream"}));
      }
      me.Barrier();
    });
  }
}

TEST(AfterAFailure, ASplitDoesNotWaitForTheDead) {
  Jobs().Start({3}, [](Rank& me) {
    me.Join();
    if (me.rank == 2) {
      // It takes part in the split's two exchanges, and dies before it joins the new communicator.
      const int32_t choice[2] = {0, 2};
      int32_t choices[6];
      EXPECT_TRUE(Ok(hcclAllGather(choice, choices, sizeof(choice), hcclUint8, me.comm, nullptr)));
      RendezvousId meetings[3];
      EXPECT_TRUE(Ok(hcclAllGather(&meetings[2], meetings, sizeof(RendezvousId), hcclUint8, me.comm,
                                   nullptr)));
      me.AwaitBlocked({0, 1});
      me.Die();
    }
    me.WillBlock();
    hcclComm_t part = nullptr;
    hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
    config.timeoutMs = 3'600'000;
    EXPECT_TRUE(Failed(hcclCommSplit(me.comm, 0, me.rank, &part, &config), hcclRemoteError,
                       {"rank 2 died"}));
  });
}

TEST(AMismatch, IsFoundBehindADeepQueue) {
  Jobs().Start({2, {"shm", "auto", true}}, [](Rank& me) {
    me.JoinAndSum();
    int32_t value = 0;
    hcclResult_t result = hcclSuccess;
    for (int i = 0; i < 3000 && result == hcclSuccess; ++i) {
      result = hcclBroadcast(&value, &value, 1, hcclInt32, 1 - me.rank, me.comm, me.stream);
    }
    EXPECT_TRUE(Failed(hcclStreamSynchronize(me.stream), hcclMismatch, {"root 0", "root 1"}));
  });
}

TEST(AMismatch, InTheLastCallIsFoundByDestroy) {
  Jobs().Start({2}, [](Rank& me) {
    me.JoinAndSum();
    int32_t value = 0;
    EXPECT_TRUE(Ok(hcclBroadcast(&value, &value, 1, hcclInt32, me.rank, me.comm, nullptr)));
    me.Barrier();
    if (me.rank == 0) {
      EXPECT_TRUE(Failed(hcclCommDestroy(me.comm), hcclMismatch, {"root 0", "root 1"}));
    } else {
      EXPECT_EQ(me.AwaitAsyncError(), hcclMismatch);
    }
  });
}

TEST(AtExit, PendingWorkDoesNotRunOnFreedMemory) {
  Jobs().Start({2, {"shm", "host", true}}, [](Rank& me) {
    me.JoinAndSum();
    void* buffer = nullptr;
    ASSERT_TRUE(Ok(hcclMemAlloc(&buffer, kLarge * 4)));
    const hcclResult_t submitted =
        hcclAllReduce(buffer, buffer, kLarge, hcclInt32, hcclSum, me.comm, me.stream);
    if (me.rank == 0) {
      EXPECT_TRUE(Ok(hcclMemFree(buffer)));
    } else {
      EXPECT_TRUE(Failed(me.Finish(submitted), hcclRemoteError, {"rank 0 freed the buffer"}));
    }
  });
}

TEST(AnUnreadMessage, DoesNotHoldUpOtherTrafficOnASmallSocket) {
  if (!Shell("unshare -Urn ip link set lo up")) {
    GTEST_SKIP() << "this user may not make network namespaces";
  }
  Jobs().Start({1}, [](Rank& /*maker*/) {
    ASSERT_TRUE(Unshare(CLONE_NEWNET));
    ASSERT_TRUE(Shell("ip link set lo up mtu 1500"));
    for (const char* file : {"/proc/sys/net/ipv4/tcp_wmem", "/proc/sys/net/ipv4/tcp_rmem"}) {
      std::ofstream(file) << "4096 131072 131072";
    }
    Jobs().Start({2, {"tcp", "auto", true}}, [](Rank& me) {
      me.JoinAndSum();
      hcclComm_t other = SplitOf(me, 0);
      std::vector<int32_t> large(kLarge, me.rank);
      int32_t small = 7 * me.rank;
      if (me.rank == 0) {
        EXPECT_TRUE(Ok(hcclSend(large.data(), kLarge, hcclInt32, 1, me.comm, me.stream)));
        me.AwaitBlocked({1});
        EXPECT_TRUE(Ok(hcclRecv(&small, 1, hcclInt32, 1, me.comm, nullptr)));
        EXPECT_TRUE(Ok(hcclBroadcast(&small, &small, 1, hcclInt32, 0, me.comm, nullptr)));
        EXPECT_TRUE(Ok(hcclBarrier(other, nullptr)));
        EXPECT_TRUE(Ok(hcclStreamSynchronize(me.stream)));
      } else {
        me.WillBlock();
        EXPECT_TRUE(Ok(hcclSend(&small, 1, hcclInt32, 0, me.comm, nullptr)));
        EXPECT_TRUE(Ok(hcclBarrier(other, nullptr)));
        small = 0;
        EXPECT_TRUE(Ok(hcclBroadcast(&small, &small, 1, hcclInt32, 0, me.comm, nullptr)));
        EXPECT_TRUE(Ok(hcclRecv(large.data(), kLarge, hcclInt32, 0, me.comm, nullptr)));
      }
      EXPECT_EQ(small, 7);
      EXPECT_EQ(large.back(), 0);
    });
  });
}

TEST(InAGroup, SplitsOfOneParentKeepTheirOrder) {
  Jobs().Start({4}, [](Rank& me) {
    me.Join();
    for (int round = 0; round < 10; ++round) {
      hcclComm_t parts[2] = {};
      hcclGroupStart();
      hcclCommSplit(me.comm, me.rank % 2, me.rank, &parts[0], nullptr);
      hcclCommSplit(me.comm, me.rank / 2, me.rank, &parts[1], nullptr);
      ASSERT_TRUE(Ok(hcclGroupEnd()));
      const int32_t expected[2] = {2 + 2 * (me.rank % 2), 1 + 4 * (me.rank / 2)};
      for (const int i : {0, 1}) {
        int32_t sum = me.rank;
        EXPECT_TRUE(Ok(hcclAllReduce(&sum, &sum, 1, hcclInt32, hcclSum, parts[i], nullptr)));
        EXPECT_EQ(sum, expected[i]);
        EXPECT_TRUE(Ok(hcclCommDestroy(parts[i])));
      }
    }
  });
}

TEST(InAGroup, ARefusedStartUpOrDestroyHarmsNothing) {
  Jobs().Start({1}, [](Rank& me) {
    me.Join();
    hcclUniqueId id;
    hcclComm_t never = nullptr;
    ASSERT_TRUE(Ok(hcclGetUniqueId(&id)));
    hcclGroupStart();
    EXPECT_TRUE(Ok(hcclCommInitRank(&never, 2, id, 0)));
    EXPECT_TRUE(Failed(hcclCommInitRank(nullptr, 2, id, 1), hcclInvalidArgument));
    EXPECT_TRUE(Failed(hcclGroupEnd(), hcclInvalidArgument, {"hcclCommInitRank"}));

    hcclGroupStart();
    EXPECT_TRUE(Ok(hcclBarrier(me.comm, nullptr)));
    EXPECT_TRUE(Failed(hcclCommDestroy(me.comm), hcclInvalidUsage, {"open group"}));
    EXPECT_TRUE(Ok(hcclGroupEnd()));
    me.Leave();
  });
}

}  // namespace
}  // namespace hccl::failure
