// New communicators from old ones: shrinking, growing, and spares.
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

TEST(Shrink, GoesOnWithoutTheDead) {
  Jobs jobs;
  int victim = 0;
  for (const Way& way : AllWays()) {
    jobs.Start({4, way}, [victim = victim++ % 4](Rank& me) {
      me.JoinAndSum();
      if (me.rank == victim) me.Die();
      EXPECT_EQ(me.Sum(kLarge / 16), hcclRemoteError);
      ASSERT_TRUE(Ok(me.Shrink(me.FailedRanks())));
      EXPECT_EQ(me.size, 3);
      EXPECT_EQ(me.number, me.rank - (me.rank > victim ? 1 : 0));
      EXPECT_TRUE(Ok(me.Sum(kLarge / 16)));
      me.Leave();
    });
  }
}

TEST(Shrink, DownToOneRank) {
  Jobs().Start({4}, [](Rank& me) {
    me.JoinAndSum();
    while (me.size > 1) {
      if (me.number == 0) me.Die();
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      ASSERT_TRUE(Ok(me.Shrink({0})));
      EXPECT_TRUE(Ok(me.Sum()));
      me.Barrier();
    }
    me.Leave();
  });
}

TEST(Shrink, LeavesAHoleInATorusOrARack) {
  Jobs jobs;
  for (const auto& [topology, algorithm] :
       {std::pair("torus:3x3", "torus"), std::pair("racks:3x3", "hierarchical")}) {
    jobs.Start({9, {}, topology}, [topology = topology, algorithm = algorithm](Rank& me) {
      setenv("HCCL_TOPOLOGY", topology, 1);
      setenv("HCCL_ALGO", algorithm, 1);
      me.JoinAndSum();
      if (me.rank == 4) me.Die();
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      ASSERT_TRUE(Ok(me.Shrink({4})));
      EXPECT_TRUE(Ok(me.Sum(kLarge / 16)));
      me.Leave();
    });
  }
}

// The second to die is the leader of the shrink.
TEST(Shrink, FailsAlikeIfAnotherRankDiesAndThenWorks) {
  Jobs().Start({6}, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 4) me.Die();
    EXPECT_EQ(me.Sum(), hcclRemoteError);
    me.Barrier();
    if (me.rank == 0) {
      me.AwaitBlocked({1, 2, 3, 5});
      me.Die();
    }
    me.WillBlock();
    EXPECT_TRUE(Failed(me.Shrink({4}), hcclRemoteError, {"rank 0 has failed"}));
    EXPECT_THAT(me.FailedRanks(), testing::ElementsAre(0, 4));
    ASSERT_TRUE(Ok(me.Shrink(me.FailedRanks())));
    EXPECT_EQ(me.size, 4);
    EXPECT_TRUE(Ok(me.Sum()));
    me.Leave();
  });
}

TEST(Shrink, RefusesListsThatDifferOrMakeNoSense) {
  Jobs().Start({4}, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 3) me.Die();
    EXPECT_EQ(me.Sum(), hcclRemoteError);
    EXPECT_TRUE(Failed(me.Shrink({4}), hcclInvalidArgument, {"0 to 3"}));
    EXPECT_TRUE(Failed(me.Shrink({me.rank}), hcclInvalidArgument, {"is excluded"}));
    EXPECT_TRUE(Failed(me.Shrink({3}, 2), hcclInvalidArgument, {"flags"}));
    EXPECT_TRUE(Failed(me.Shrink({3}, HCCL_SHRINK_DEFAULT), hcclRemoteError, {"SHRINK_ABORT"}));
    int count = 0;
    EXPECT_TRUE(Ok(hcclCommGetFailedRanks(me.comm, nullptr, &count)));
    EXPECT_EQ(count, 1);
    if (me.rank != 2) {
      EXPECT_TRUE(Failed(me.Shrink(me.rank == 0 ? std::vector{3} : std::vector{2, 3}), hcclMismatch,
                         {"without {3}", "without {2, 3}"}));
    }
    me.Barrier();
  });
}

TEST(Shrink, OfAHealthyCommunicatorLeavesItUsable) {
  Jobs().Start({4}, [](Rank& me) {
    me.JoinAndSum();
    for (int excluded : {0, 2, 0}) {
      hcclComm_t part = nullptr;
      if (me.rank != excluded) {
        ASSERT_TRUE(Ok(hcclCommShrink(me.comm, &excluded, 1, &part, nullptr, HCCL_SHRINK_DEFAULT)));
        int sum = me.rank;
        EXPECT_TRUE(Ok(hcclAllReduce(&sum, &sum, 1, hcclInt32, hcclSum, part, nullptr)));
        EXPECT_EQ(sum, 6 - excluded);
      }
      EXPECT_TRUE(Ok(me.Sum()));
      EXPECT_TRUE(Ok(hcclCommDestroy(part)));
    }
    me.Leave();
  });
}

TEST(Shrink, OfAHealthyCommunicatorEndsIfThatBreaks) {
  Jobs().Start({3}, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 0) {
      me.WillBlock();
      EXPECT_EQ(me.Shrink({2}, HCCL_SHRINK_DEFAULT), hcclRemoteError);
    } else if (me.rank == 2) {
      me.AwaitBlocked({0});
      hcclCommAbort(me.comm);
    }
    me.Barrier();
  });
}

TEST(Recover, DropsAFrozenRankWhichThenCannotDisturbTheOthers) {
  Jobs jobs;
  for (const int frozen : {0, 2}) {
    jobs.Start({4, MainWays()[frozen]}, [&](Rank& me) {
      me.JoinAndSum();
      if (me.FreezeTogether({frozen})) {
        me.SumUntilError(kSmall);
        hcclComm_t next = nullptr;
        EXPECT_TRUE(Failed(hcclCommRecover(me.comm, &next, nullptr), hcclRemoteError, {"dropped"}));
        hcclCommAbort(me.comm);
        return;
      }
      EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 300)));
      EXPECT_EQ(me.Sum(), hcclTimeout);
      me.Recover();
      EXPECT_EQ(me.size, 3);
      me.Thaw({frozen});
      me.AwaitEndOf(frozen);
      EXPECT_TRUE(Ok(me.Sum()));
      me.Leave();
    });
  }
}

// Whenever the second death comes, the survivors end up in one communicator.
TEST(Recover, FromADeathInTheMiddleOfRecovery) {
  Jobs jobs;
  for (int round = 0; round < 8; ++round) {
    jobs.Start({6, MainWays()[round % 4], std::to_string(round)}, [&](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 3) me.Die();
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      const bool doomed = me.rank == (round % 2 == 0 ? 0 : 5);
      const std::jthread killer([&] {
        if (!doomed) return;
        Sleep(round * round * 1ms);
        me.Die();
      });
      do {
        me.Recover();
      } while ((me.size > 4 ? me.SumUntilError(kSmall) : me.Sum()) != hcclSuccess);
      EXPECT_EQ(me.size, 4);
      me.Leave();
    });
  }
}

TEST(Spares, TakeTheNumbersOfTheLostUntilNoneIsLeft) {
  Jobs jobs;
  for (const char* topology : {"", "torus:2x2"}) {
    jobs.Start({6, {}, topology}, [&](Rank& me) {
      setenv("HCCL_TOPOLOGY", topology, 1);
      ASSERT_TRUE(me.JoinWithSpares(2));
      const std::array victims = {0, 2, 1};
      // Whichever spare answers first takes the first number.
      const int first_round = me.rank < 4 ? 0 : me.number == victims[0] ? 1 : 2;
      EXPECT_EQ(me.number, first_round == 0 ? me.rank : victims.at(first_round - 1));
      for (int round = first_round; round < 3; ++round) {
        EXPECT_EQ(me.size, 4);
        // It may end with an error where the victim is quick.
        me.Sum();
        if (me.number == victims.at(round)) me.Die();
        EXPECT_EQ(me.SumUntilError(kSmall), hcclRemoteError);
        me.Recover();
      }
      EXPECT_EQ(me.size, 3);
      EXPECT_TRUE(Ok(me.Sum(kLarge / 16)));
      me.Leave();
    });
  }
}

TEST(Spares, EndWithTheJobAndMayDieUnnoticed) {
  Jobs().Start({4}, [](Rank& me) {
    const std::jthread killer([&] {
      if (me.rank < 2) return;
      me.Barrier();
      if (me.rank == 2) me.Die();
    });
    ASSERT_EQ(me.JoinWithSpares(2), me.rank < 2);
    if (me.rank >= 2) return;
    me.Barrier();
    Sleep(300ms);  // Long enough for the death to fail the job, if it wrongly would.
    EXPECT_TRUE(Ok(me.Sum()));
    me.Leave();
  });
}

TEST(Grow, AddsRanksAfterAShrink) {
  Jobs().Start({5}, [](Rank& me) {
    hcclComm_t comm = nullptr;
    if (me.rank < 3) {
      ASSERT_TRUE(Ok(hcclCommInitRank(&comm, 3, me.Id(), me.rank)));
      me.MoveTo(comm);
    }
    me.Barrier();
    if (me.rank == 0) me.Die();
    if (me.rank < 3) {
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      me.Recover();
      EXPECT_TRUE(Failed(hcclCommGrow(me.comm, 4, nullptr, -1, &comm, nullptr), hcclInvalidArgument,
                         {"no rank passed the id"}));
    }
    if (me.rank == 2) {
      EXPECT_TRUE(Ok(hcclCommGetUniqueId(me.comm, &me.SharedId())));
    }
    me.Barrier();
    ASSERT_TRUE(Ok(hcclCommGrow(me.comm, 4, me.rank == 1 ? nullptr : &me.SharedId(),
                                me.rank < 3 ? -1 : me.rank - 1, &comm, nullptr)));
    me.MoveTo(comm);
    EXPECT_EQ(me.number, me.rank - 1);
    EXPECT_TRUE(Ok(me.Sum(kLarge / 16)));
    me.Leave();
  });
}

}  // namespace
}  // namespace hccl::failure
