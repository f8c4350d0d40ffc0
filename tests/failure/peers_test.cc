// Peers that die, leave, stall or are merely slow.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

void ExpectDeathOf(int victim, hcclResult_t result, Rank& me) {
  EXPECT_TRUE(Failed(result, hcclRemoteError, {Named(victim) + " died"}, me.comm));
  EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {Named(victim) + " died"}));
  me.Leave();
}

TEST(Death, ReachesEveryIdleRank) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    for (int victim = 0; victim < 6; ++victim) {
      jobs.Start({6, way}, [&](Rank& me) {
        me.JoinAndSum();
        if (me.rank == victim) me.Die();
        ExpectDeathOf(victim, me.AwaitAsyncError(), me);
      });
    }
  }
}

TEST(Death, BeforeFirstUse) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    for (const int victim : {0, 2}) {
      jobs.Start({3, way}, [&](Rank& me) {
        me.Join();
        if (me.rank == victim) me.Die();
        ExpectDeathOf(victim, me.Sum(), me);
      });
    }
  }
}

TEST(Death, WakesRanksThatSleepInACall) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({3, way}, [](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 1) {
        me.AwaitBlocked({0, 2});
        me.Die();
      }
      me.WillBlock();
      ExpectDeathOf(1, me.Sum(), me);
    });
  }
}

// In a ring of six, most ranks have no link to the victim.
TEST(Death, InMidCollective) {
  Jobs jobs;
  int victim = 0;
  for (const Way& way : AllWays()) {
    victim = (victim + 1) % 6;
    jobs.Start({6, way}, [&](Rank& me) {
      setenv("HCCL_ALGO", "ring", 1);
      me.JoinAndSum();
      const std::jthread killer([&] {
        if (me.rank != victim) return;
        Sleep(40ms);
        me.Die();
      });
      ExpectDeathOf(victim, me.SumUntilError(kLarge / 16), me);
    });
  }
}

TEST(Death, FailsASendAndAReceive) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({3, way}, [](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 2) me.Die();
      std::vector<int32_t> values(16 * kLarge);
      const hcclResult_t submitted =
          me.rank == 0 ? hcclSend(values.data(), values.size(), hcclInt32, 2, me.comm, me.stream)
                       : hcclRecv(values.data(), values.size(), hcclInt32, 2, me.comm, me.stream);
      ExpectDeathOf(2, me.Finish(submitted), me);
    });
  }
}

TEST(Death, IsNoticedAfterOtherRanksHaveLeft) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({6, way}, [](Rank& me) {
      me.JoinAndSum();
      if (me.rank < 4) me.Leave();
      me.Barrier();
      if (me.rank == 4) me.Die();
      if (me.rank != 5) return;
      int32_t value = 0;
      EXPECT_TRUE(Failed(me.Finish(hcclRecv(&value, 1, hcclInt32, 4, me.comm, me.stream)),
                         hcclRemoteError, {"rank 4"}));
    });
  }
}

TEST(Leaving, WhileNeededIsAnError) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    for (const bool destroys : {false, true}) {
      for (const bool linked : {false, true}) {
        const int leaver = destroys == linked ? 0 : 3;
        jobs.Start({5, way, Named(leaver) + (linked ? " linked" : "")}, [&](Rank& me) {
          linked ? me.JoinAndSum() : me.Join();
          if (me.rank != leaver) {
            EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {Named(leaver) + " has left"}));
          } else if (destroys) {
            me.Leave();
          } else {
            return;
          }
          me.Barrier();
        });
      }
    }
  }
}

// The root of a broadcast may be gone before the others have begun.
TEST(Leaving, AfterTheLastCollectiveIsNoError) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    for (int round = 0; round < 12; ++round) {
      jobs.Start({2 + round % 3, way, "round " + std::to_string(round)}, [&](Rank& me) {
        me.Join();
        const size_t count = round % 4 < 2 ? kSmall : kLarge / 16;
        if (round < 4) {
          EXPECT_TRUE(Ok(me.Sum(count)));
        } else {
          const int root = round % me.ranks;
          std::vector<int32_t> values(count, me.rank);
          if (me.rank != root && round >= 8) me.AwaitBlocked({root});
          me.WillBlock();
          EXPECT_TRUE(Ok(me.Finish(hcclBroadcast(values.data(), values.data(), count, hcclInt32,
                                                 root, me.comm, me.stream))));
          EXPECT_TRUE(values == std::vector<int32_t>(count, root));
        }
        if (round % 2 == 0) me.Leave();
      });
    }
  }
}

TEST(Leaving, LetsTheOthersGoOnAmongThemselves) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({3, way}, [](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 0) return;
      if (me.rank == 1) Sleep(800ms);
      int32_t value = me.rank;
      EXPECT_TRUE(
          Ok(me.Finish(me.rank == 1 ? hcclSend(&value, 1, hcclInt32, 2, me.comm, me.stream)
                                    : hcclRecv(&value, 1, hcclInt32, 1, me.comm, me.stream))));
      EXPECT_EQ(value, 1);
    });
  }
}

TEST(Stall, OfAnAbsentPeerEndsAtTheTimeout) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      me.Barrier();
      setenv("HCCL_TIMEOUT", "2s", 1);
      me.JoinAndSum();
      const auto start = std::chrono::steady_clock::now();
      const hcclResult_t result = me.rank == 0 ? me.Sum() : me.AwaitAsyncError();
      EXPECT_TRUE(Failed(result, hcclTimeout,
                         {"allreduce(4 int32, sum) #2", "for rank 1", "HCCL_TIMEOUT"}, me.comm));
      if (me.rank == 0) {
        EXPECT_GE(std::chrono::steady_clock::now() - start, 1900ms);
      }
      EXPECT_EQ(me.Sum(), hcclTimeout);
      me.Leave();
    });
  }
}

TEST(Stall, OfAFrozenPeerEndsAtTheConfigsTimeout) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    for (const bool linked : {false, true}) {
      jobs.Start({2, way, linked ? "linked" : ""}, [&](Rank& me) {
        me.Barrier();
        hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
        config.timeoutMs = 2000;
        config.commName = "gradients";
        me.Join(&config);
        EXPECT_TRUE(!linked || Ok(me.Sum()));
        me.Barrier();
        if (me.rank == 1) {
          EXPECT_TRUE(Failed(me.AwaitAsyncError(), hcclTimeout, {}, me.comm));
          return;
        }
        kill(me.PidOf(1), SIGSTOP);
        EXPECT_TRUE(Failed(me.Sum(kLarge), hcclTimeout, {"for rank 1", "gradients"}));
        me.Leave();
        kill(me.PidOf(1), SIGCONT);
      });
    }
  }
}

TEST(Stall, ThatEndsInTimeIsNoError) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      me.Join();
      if (me.rank == 1) Sleep(700ms);
      EXPECT_TRUE(Ok(me.Sum()));
      const std::jthread freezer([&] {
        if (me.rank != 0) return;
        kill(me.PidOf(1), SIGSTOP);
        Sleep(700ms);
        kill(me.PidOf(1), SIGCONT);
      });
      EXPECT_TRUE(Ok(me.Sum(kLarge / 4)));
      me.Barrier();
      me.Leave();
    });
  }
}

// Without an engine a launch stands still while its caller is away, which is nobody else's fault.
TEST(Stall, OfTheCallerItselfIsNoError) {
  Jobs jobs;
  for (const char* transport : {"shm", "tcp"}) {
    jobs.Start({2, {transport, "host", true}}, [](Rank& me) {
      me.Barrier();
      setenv("HCCL_TIMEOUT", "1500ms", 1);
      me.Join();
      // With the link made, a query sends rank 0's frame. Rank 1's comes while it is away.
      ASSERT_TRUE(Ok(hcclBarrier(me.comm, nullptr)));
      if (me.rank == 1) me.Barrier();
      ASSERT_TRUE(Ok(hcclBarrier(me.comm, me.stream)));
      if (me.rank == 0) {
        EXPECT_EQ(hcclStreamQuery(me.stream), hcclInProgress);
        me.Barrier();
        Sleep(2200ms);
      }
      EXPECT_TRUE(Ok(hcclStreamSynchronize(me.stream)));
      me.Leave();
    });
  }
}

}  // namespace
}  // namespace hccl::failure
