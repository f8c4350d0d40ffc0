// Who goes on when the network splits, or a rank comes back late, and that recovery always ends.
#include <fcntl.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "failure/jobs.h"
#include "failure/probes.h"

namespace hccl::failure {
namespace {

using testing::ElementsAre;

// As PyTorch's drop_failed_ranks does it, or else with hcclCommRecover.
hcclResult_t GoOn(Rank& me, bool shrinks) {
  if (!shrinks) return me.TryRecover();
  for (std::vector<int> failed = me.FailedRanks();;) {
    if (std::count(failed.begin(), failed.end(), me.number) > 0) return hcclRemoteError;
    const hcclResult_t result = me.Shrink(failed);
    if (result == hcclSuccess || me.FailedRanks() == failed) return result;
    failed = me.FailedRanks();
  }
}

class Partition : public testing::Test {
 protected:
  void SetUp() override {
    if (!Hosts::ArePossible()) GTEST_SKIP() << "this user may not make network namespaces";
  }

  // `placement` has each rank's host. The operations' own timeout is beyond the test's.
  void Start(const std::vector<int>& placement, const std::string& note,
             const std::function<void(Rank&, const Hosts&)>& body) {
    const int ranks = static_cast<int>(placement.size());
    jobs_.Start({.ranks = 1, .note = note, .nested_ranks = ranks}, [&](Rank& /*maker*/) {
      const Hosts hosts(1 + *std::max_element(placement.begin(), placement.end()));
      Jobs().Start({ranks, {"shm,tcp"}, note}, [&](Rank& me) {
        hosts.MoveInto(placement[me.rank]);
        setenv("HCCL_LINK_TIMEOUT", "1s", 1);
        body(me, hosts);
      });
    });
  }

  // The ranks end up in one communicator, without rank `a` or else without rank `b`.
  static void ExpectOneOfTwoToGo(Rank& me, int a, int b, bool shrinks) {
    const std::vector<int> failed = me.FailedRanks();
    ASSERT_THAT(failed, ElementsAre(testing::AnyOf(a, b))) << hcclGetLastError(me.comm);
    EXPECT_EQ(GoOn(me, shrinks), me.rank == failed[0] ? hcclRemoteError : hcclSuccess);
    if (me.rank != failed[0]) {
      EXPECT_EQ(me.size, me.ranks - 1);
      EXPECT_TRUE(Ok(me.Sum()));
    }
    me.Barrier();
  }

  Jobs jobs_{40};
};

TEST_F(Partition, OnlyTheLargerSideGoesOnOrElseTheOneWithTheLowestRank) {
  struct Case {
    std::vector<int> placement;
    int winner;
    bool shrinks;
  };
  for (const Case& each : std::vector<Case>{{{0, 0, 1, 1}, 0, false},
                                            {{1, 0, 0, 1}, 1, true},
                                            {{0, 1}, 0, false},
                                            {{0, 1, 1}, 1, true}}) {
    Start(each.placement, testing::PrintToString(each.placement),
          [&](Rank& me, const Hosts& hosts) {
            me.JoinAndSum();
            if (me.rank == 0) hosts.Cut(0, 1);
            me.SumUntilError(kSmall);
            if (each.placement[me.rank] == each.winner) {
              ASSERT_TRUE(Ok(GoOn(me, each.shrinks)));
              EXPECT_EQ(me.size,
                        std::count(each.placement.begin(), each.placement.end(), each.winner));
              EXPECT_TRUE(Ok(me.Sum()));
            } else {
              EXPECT_TRUE(Failed(GoOn(me, each.shrinks), hcclRemoteError, {"no quorum"}));
            }
            me.Barrier();
          });
  }
  // Each side has a spare with which it could fill up.
  Start({0, 1, 0, 1}, "spares", [](Rank& me, const Hosts& hosts) {
    ASSERT_EQ(me.JoinWithSpares(2, Hosts::AddressOf(0)), me.rank < 3);
    if (me.rank < 2) {
      if (me.Sum() == hcclSuccess && me.rank == 0) hosts.Cut(0, 1);
      me.SumUntilError(kSmall);
      EXPECT_EQ(me.TryRecover(), me.rank == 0 ? hcclSuccess : hcclRemoteError);
    }
    if (me.rank % 2 == 0) {
      EXPECT_EQ(me.size, 2);
      EXPECT_TRUE(Ok(me.Sum()));
    }
  });
}

// The smaller side is the first to give the other up, and its packets still arrive.
TEST_F(Partition, ThatIsOneWayDoesNotLetTheSmallerSideStopTheLarger) {
  Start({0, 1, 0}, "", [](Rank& me, const Hosts& hosts) {
    setenv("HCCL_LINK_TIMEOUT", "1h", 1);
    me.JoinAndSum();
    if (me.rank == 1) {
      hosts.CutOneWay(0, 1);
      EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 300)));
      EXPECT_EQ(me.Sum(), hcclTimeout);
      EXPECT_TRUE(Failed(me.TryRecover(), hcclRemoteError, {"no quorum"}));
      return;
    }
    EXPECT_EQ(me.AwaitAsyncError(), hcclTimeout);
    EXPECT_THAT(me.FailedRanks(), ElementsAre(1));
    ASSERT_TRUE(Ok(me.TryRecover()));
    EXPECT_TRUE(Ok(me.Sum()));
  });
}

// It makes no call until the network is back, and then finds all the others' ports closed.
TEST_F(Partition, ARankThatWasCutOffDoesNotTakeTheOthersForDead) {
  for (const bool shrinks : {false, true}) {
    const int late = shrinks ? 0 : 2;
    Start({late == 0, 0, late == 2}, shrinks ? "shrink" : "recover",
          [&](Rank& me, const Hosts& hosts) {
            setenv("HCCL_LINK_TIMEOUT", "1h", 1);
            me.JoinAndSum();
            if (me.rank == late) hosts.Cut(0, 1);
            me.Barrier();
            if (me.rank != late) {
              EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 300)));
              EXPECT_EQ(me.Sum(), hcclTimeout);
              EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 60'000)));
              for (int i = 0; i < 3; ++i) ASSERT_TRUE(Ok(me.TryRecover()));
              return me.Leave();
            }
            for (const int other : {1, 2 - late}) me.AwaitEndOf(other);
            hosts.Mend();
            me.SumUntilError(kSmall);
            EXPECT_EQ(GoOn(me, shrinks), hcclRemoteError);
          });
  }
}

TEST_F(Partition, OfAPairDropsOneOfTheTwo) {
  struct Case {
    int from;
    int to;
    bool both_ways;
    bool linked;
  };
  // The pair may hold the leader, be neighbours in the control tree or not, and have no link yet.
  for (const Case& each : {Case{2, 3, true, true}, Case{0, 1, true, true}, Case{3, 0, false, true},
                           Case{1, 3, false, false}, Case{3, 2, true, false}}) {
    Start({0, 1, 2, 3}, Named(each.from) + " to " + Named(each.to),
          [&](Rank& me, const Hosts& hosts) {
            const auto exchange = [&] {
              std::array<int32_t, 8> values{};
              return hcclAlltoAll(values.data(), values.data() + 4, 1, hcclInt32, me.comm, nullptr);
            };
            setenv("HCCL_ALGO", "pairwise", 1);
            me.Join();
            EXPECT_TRUE(!each.linked || Ok(exchange()));
            me.Barrier();
            if (me.rank == 0) hosts.CutOneWay(each.from, each.to);
            if (me.rank == 0 && each.both_ways) hosts.CutOneWay(each.to, each.from);
            me.Barrier();
            while (exchange() == hcclSuccess) {
            }
            ExpectOneOfTwoToGo(me, each.from, each.to, /*shrinks=*/!each.linked);
          });
  }
}

TEST(Quorum, AStoppedRankDoesNotGoOnAloneAfterTheOthersHaveEnded) {
  Jobs jobs;
  for (const int ranks : {2, 3}) {
    for (const int stopped : {0, 1}) {
      jobs.Start({ranks, {}, "stops " + Named(stopped)}, [&](Rank& me) {
        const bool shrinks = (ranks + stopped) % 2 == 1;
        me.JoinAndSum();
        if (me.FreezeTogether({stopped})) {
          // It has not read its sockets yet.
          EXPECT_EQ(me.TryRecover(), hcclRemoteError);
          EXPECT_EQ(GoOn(me, /*shrinks=*/true), hcclRemoteError);
          return;
        }
        EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 300)));
        EXPECT_EQ(me.Sum(), hcclTimeout);
        EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 60'000)));
        EXPECT_TRUE(Ok(GoOn(me, shrinks)));
        for (int i = 0; i < 2; ++i) EXPECT_TRUE(Ok(me.TryRecover()));
        me.Leave();
        me.Thaw({stopped});
      });
    }
  }
}

// The others die together, or after standing still for longer than a lease, or one by one.
TEST(Quorum, ALoneSurvivorOfDeathsGoesOn) {
  Jobs jobs;
  for (const std::string how : {"together", "slowly", "in turn"}) {
    jobs.Start({4, {}, how}, [&](Rank& me) {
      const std::vector<int> victims = {0, 1, 3};
      me.JoinAndSum();
      if (how == "in turn") {
        if (me.rank != 2) Sleep(me.rank * 500ms);
        if (me.rank != 2) me.Die();
        Sleep(2s);
      } else if (!me.FreezeTogether(victims)) {
        if (how == "slowly") Sleep(2s);
        me.Kill(victims);
      }
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      ASSERT_TRUE(Ok(GoOn(me, how == "together")));
      EXPECT_EQ(me.size, 1);
      me.Leave();
    });
  }
}

// A host that is short of memory may stall its processes for longer than a lease, and then kill
// some.
TEST(Quorum, SurvivorsThatWereStoppedWhileHalfTheRanksDiedGoOn) {
  Jobs jobs;
  for (const int ranks : {2, 4}) {
    jobs.Start({ranks}, [&](Rank& me) {
      const int half = ranks / 2;
      const pid_t waker = me.rank < half ? 0 : Fork([&] {
        Await([&] { return IsStopped(me.PidOf(me.rank)); });
        Sleep(1200ms);
        me.Kill({me.rank - half});
        Sleep(200ms);
        kill(me.PidOf(me.rank), SIGCONT);
      });
      me.JoinAndSum();
      Sleep(1500ms);  // The first heartbeats are answered meanwhile.
      me.Barrier();
      if (me.rank < half) Sleep(1h);
      me.Freeze();
      EXPECT_TRUE(ExitsCleanly(waker));
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      ASSERT_TRUE(Ok(me.TryRecover()));
      EXPECT_EQ(me.size, half);
      EXPECT_TRUE(Ok(me.Sum()));
      me.Leave();
    });
  }
}

// The leader hears that they have ended before any rank has reported witnessing it.
TEST(Quorum, ExcusesRanksThatDieLongAfterRecoveryHasBegun) {
  Jobs jobs;
  for (const int ranks : {3, 5}) {
    jobs.Start({ranks}, [&](Rank& me) {
      const int survivors = ranks / 2;
      me.JoinAndSum();
      me.Barrier();
      if (me.rank >= survivors) {
        me.AwaitAsyncError();
        Sleep(1500ms);
        me.Die();
      }
      ASSERT_TRUE(Ok(me.TryRecover()));
      EXPECT_EQ(me.size, survivors);
      EXPECT_TRUE(Ok(me.Sum()));
      me.Leave();
    });
  }
}

// Rank 0 is killed as it makes its trace file, when all have met but no heartbeat has been sent.
TEST(Quorum, ExcusesARankThatDiesAsAJobWithSparesStarts) {
  const test::ScratchFolder folder;
  Jobs().Start({3}, [&](Rank& me) {
    if (me.rank == 0) {
      setenv("HCCL_TRACE", folder.path().c_str(), 1);
      const int watched = open(folder.path().c_str(), O_RDONLY | O_CLOEXEC);
      ASSERT_EQ(fcntl(watched, F_SETSIG, SIGKILL), 0);
      ASSERT_EQ(fcntl(watched, F_NOTIFY, DN_CREATE), 0);
    }
    ASSERT_TRUE(me.JoinWithSpares(1));
    me.Kill({0});  // It has died already, and this says that it was meant to.
    EXPECT_EQ(me.size, 2);
    EXPECT_TRUE(Ok(me.Sum()));
    me.Leave();
  });
}

TEST(Quorum, IsNotNeededOfRanksThatAreAliveAndLeftOut) {
  Jobs jobs;
  jobs.Start({3, {}, "excluded"}, [](Rank& me) {
    me.JoinAndSum();
    EXPECT_TRUE(me.rank != 2 || Ok(me.Shrink({0, 1})));
    me.Barrier();
    if (me.rank != 2) {
      EXPECT_TRUE(Failed(me.TryRecover(), hcclRemoteError, {"dropped"}));
    }
  });
  jobs.Start({2, {}, "too late"}, [](Rank& me) {
    me.JoinAndSum();
    EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 500)));
    EXPECT_TRUE(me.rank != 1 || Ok(me.TryRecover()));
    me.Barrier();
    if (me.rank != 1) {
      EXPECT_TRUE(Failed(me.TryRecover(), hcclRemoteError, {"dropped"}));
    }
  });
}

TEST(Recovery, EndsWhenTheSameRanksKeepFailing) {
  Jobs().Start({2}, [](Rank& me) {
    me.Join();
    int failures = 0;
    hcclResult_t recovered = hcclSuccess;
    for (; recovered == hcclSuccess && failures < 20; ++failures) {
      EXPECT_EQ(me.Sum(1 + me.rank), hcclMismatch);
      me.Barrier();
      recovered = me.TryRecover();
    }
    EXPECT_TRUE(Failed(recovered, hcclRemoteError, {"5 times in a row", "disagree"}));
    EXPECT_EQ(failures, 5);
    me.Barrier();
  });
}

// Rank 1 offers to take part, is frozen by the time that rank 3 does, and then dies.
TEST(Recovery, NeverReturnsACommunicatorThatBrokeAsItStarted) {
  Jobs jobs;
  for (const bool shrinks : {false, true}) {
    jobs.Start({5, {}, shrinks ? "shrink" : "recover"}, [&](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 2) me.Die();
      EXPECT_EQ(me.Sum(), hcclRemoteError);
      me.Barrier();
      const auto freeze_and_kill = [&] {
        Sleep(300ms);
        kill(me.PidOf(1), SIGSTOP);
        Sleep(600ms);
        me.Kill({1});
      };
      const std::jthread killer([&] { me.rank == 0 ? freeze_and_kill() : void(); });
      if (me.rank == 3) Sleep(500ms);
      ASSERT_TRUE(Ok(GoOn(me, shrinks)));
      EXPECT_EQ(me.size, 3);
      EXPECT_EQ(me.number, me.rank == 0 ? 0 : me.rank - 2);
      EXPECT_TRUE(Ok(me.Sum()));
      me.Leave();
    });
  }
}

}  // namespace
}  // namespace hccl::failure
