// Every survivor names the same culprit, and only that one.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "failure/jobs.h"
#include "failure/probes.h"

namespace hccl::failure {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

std::string Whereabouts(const Rank& me, int rank) {
  std::array<char, 65> host{};
  gethostname(host.data(), host.size() - 1);
  return " (process " + std::to_string(me.PidOf(rank)) + " on " + host.data() + ")";
}

// With 19 ranks, some are asked through others. Ranks 0 and 1 are the first two leaders.
TEST(Culprit, AllTheDeadAreListedAndNobodyElse) {
  Jobs jobs;
  const std::vector<std::vector<int>> cases = {{0}, {0, 1}, {4, 18}};
  for (size_t i = 0; i < cases.size(); ++i) {
    jobs.Start({19, MainWays()[i]}, [&dead = cases[i]](Rank& me) {
      me.JoinAndSum();
      me.DieTogether(dead);
      EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError,
                         {Named(dead[0]) + " died" + Whereabouts(me, dead[0]),
                          Named(dead.back()) + " died", "allreduce(4 int32, sum) #"}));
      EXPECT_THAT(me.FailedRanks(), ElementsAreArray(dead));
      me.Leave();
    });
  }
}

// In a ring, every rank but one waits for an innocent neighbour.
TEST(Culprit, OfAStallIsTheRankThatNeverCalls) {
  Jobs jobs;
  for (const int absent : {0, 3}) {
    jobs.Start({6, MainWays()[absent]}, [&](Rank& me) {
      setenv("HCCL_ALGO", "ring", 1);
      me.JoinAndSum();
      EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 1500)));
      const hcclResult_t result = me.rank == absent ? me.AwaitAsyncError() : me.Sum(kLarge / 64);
      const std::string blame = "for " + Named(absent) + Whereabouts(me, absent) +
                                ", which is alive but has not made the call";
      EXPECT_TRUE(Failed(result, hcclTimeout, {blame, "int32, sum) #2 has waited"}, me.comm));
      EXPECT_THAT(me.FailedRanks(), IsEmpty());
      me.Barrier();
    });
  }
}

TEST(Culprit, OfAStallIsNamedInAWarningFirst) {
  Jobs().Start({3}, [](Rank& me) {
    setenv("HCCL_DEBUG", "warn", 1);
    me.JoinAndSum();
    const int log = memfd_create("log", 0);
    dup2(log, STDERR_FILENO);
    if (me.rank == 1) {
      EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 3000)));
    }
    std::string text(1024, '\0');
    const std::jthread reader([&] {
      if (me.rank == 1) Await([&] { return pread(log, text.data(), text.size(), 0) > 0; });
      if (me.rank != 2) me.Barrier();
    });
    if (me.rank == 2) me.Barrier();
    EXPECT_TRUE(Ok(me.Sum()));
    pread(log, text.data(), text.size(), 0);
    if (me.rank == 1) {
      EXPECT_THAT(text, HasSubstr("for rank 2" + Whereabouts(me, 2) + ", which is alive"));
    }
  });
}

// Rank 1 asks rank 2 on the leader's behalf, and rank 0 would be the leader.
TEST(Culprit, FrozenRanksAreNamedAndLaterToldSo) {
  Jobs jobs;
  for (const std::vector<int>& frozen : {std::vector{0}, std::vector{1, 7}}) {
    jobs.Start({11, MainWays()[frozen.size()]}, [&](Rank& me) {
      me.JoinAndSum();
      if (me.FreezeTogether(frozen)) {
        EXPECT_TRUE(Failed(me.AwaitAsyncError(), hcclTimeout, {"dropped this rank"}, me.comm));
        return;
      }
      EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 500)));
      EXPECT_TRUE(Failed(me.Sum(), hcclTimeout,
                         {"for " + Named(frozen[0]) + Whereabouts(me, frozen[0]), "frozen"}));
      EXPECT_THAT(me.FailedRanks(), ElementsAreArray(frozen));
      me.Leave();
      me.Thaw(frozen);
    });
  }
}

TEST(Culprit, OfADeathIsNotARankThatIsMerelySlow) {
  Jobs().Start({5}, [](Rank& me) {
    me.JoinAndSum();
    const bool was_frozen = me.FreezeTogether({1});
    if (me.rank == 3) me.Die();
    // The frozen rank may be its only neighbour, so it shows once it is needed.
    int32_t value = 0;
    EXPECT_TRUE(Failed(hcclRecv(&value, 1, hcclInt32, 3, me.comm, nullptr), hcclRemoteError,
                       {"rank 3 died"}));
    EXPECT_THAT(me.FailedRanks(), ElementsAre(3));
    if (!was_frozen) me.Thaw({1});
  });
}

TEST(Culprit, OfAMismatchIsTheMinority) {
  Jobs jobs;
  for (const int odd : {0, 4}) {
    jobs.Start({7, MainWays()[odd % 3]}, [&](Rank& me) {
      me.JoinAndSum();
      const bool is_odd = me.rank == odd || me.rank == 5;
      EXPECT_TRUE(Failed(me.Sum(is_odd ? 9 : 8), hcclMismatch,
                         {"collective #2", "called allreduce(9 int32, sum)",
                          "ranks called allreduce(8 int32, sum)", "the minority is rank "}));
      const std::string sentence = hcclGetLastError(me.comm);
      for (int rank = 0; rank < me.ranks; ++rank) {
        if (rank == odd || rank == 5) continue;
        EXPECT_THAT(sentence, Not(HasSubstr(Named(rank) + " (process")));
      }
    });
  }
}

TEST(Culprit, OfAnAbortIsNotSaidToHaveDied) {
  Jobs().Start({9}, [](Rank& me) {
    me.JoinAndSum();
    if (me.rank == 0) {
      EXPECT_TRUE(Ok(hcclCommAbort(me.comm)));
      return;
    }
    EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {"rank 0 aborted", Whereabouts(me, 0)}));
    EXPECT_THAT(me.FailedRanks(), ElementsAre(0));
  });
}

// Some find no neighbour left to tell, and some tell the rank that then dies.
TEST(Culprit, IsNotARankThatLeftInGoodOrder) {
  Jobs().Start({7}, [](Rank& me) {
    me.JoinAndSum();
    for (int leaver = 1; leaver <= 5; ++leaver) {
      if (me.rank == leaver) return me.Leave();
      me.Barrier();
    }
    if (me.rank == 6) me.Die();
    int32_t value = 0;
    EXPECT_TRUE(
        Failed(hcclRecv(&value, 1, hcclInt32, 6, me.comm, nullptr), hcclRemoteError, {"rank 6"}));
    EXPECT_THAT(me.FailedRanks(), ElementsAre(6));
  });
}

TEST(Culprit, FrozenDuringStartUp) {
  Jobs jobs;
  for (const int frozen : {1, 4}) {
    jobs.Start({5}, [&](Rank& me) {
      setenv("HCCL_TIMEOUT", "3s", 1);
      me.Id();
      me.Barrier();
      // The last to come finds the frozen rank registered, and attached.
      const int last = 3;
      if (me.rank == last) {
        me.AwaitBlocked({0, 1, 2, 4});
        kill(me.PidOf(frozen), SIGSTOP);
      }
      me.WillBlock();
      const hcclResult_t result = me.TryJoin();
      if (me.rank == frozen) return;
      EXPECT_TRUE(Failed(result, hcclTimeout, {"for " + Named(frozen) + Whereabouts(me, frozen)}));
      me.Thaw({frozen});
    });
  }
}

// No packet says that the host has gone, and the operation's own deadline is far away.
TEST(Culprit, AHostThatVanishesIsNamedAndCannotGoOnAlone) {
  if (!TwoHosts::ArePossible()) GTEST_SKIP() << "this user may not make network namespaces";
  Jobs().Start({1}, [](Rank& /*maker*/) {
    const TwoHosts hosts;
    Jobs().Start({3, {"tcp"}}, [&](Rank& me) {
      hosts.MoveInto(me.rank == 2 ? 1 : 0);
      setenv("HCCL_LINK_TIMEOUT", "1s", 1);
      me.JoinAndSum();
      EXPECT_TRUE(me.rank != 2 || Shell("ip route flush dev wire"));
      me.Barrier();
      me.SumUntilError(kSmall);
      const std::string sentence = hcclGetLastError(me.comm);
      if (me.rank == 2) {
        hcclComm_t next = nullptr;
        EXPECT_TRUE(Failed(hcclCommRecover(me.comm, &next, nullptr), hcclRemoteError,
                           {"no quorum", "2 are silent"}));
        me.Barrier();
        EXPECT_TRUE(Shell("ip route add 10.77.0.0/24 dev wire"));
        // Attempts that the others never made must not find them gone.
        for (int attempt = 0; attempt < 2; ++attempt) {
          EXPECT_EQ(hcclCommRecover(me.comm, &next, nullptr), hcclRemoteError);
        }
      } else {
        EXPECT_THAT(sentence, HasSubstr("rank 2" + Whereabouts(me, 2)));
        EXPECT_THAT(me.FailedRanks(), ElementsAre(2));
        me.Recover();
        EXPECT_EQ(me.size, 2);
        me.Barrier();
        EXPECT_TRUE(Ok(me.Sum()));
      }
      me.Barrier();
      hcclCommAbort(me.comm);
    });
  });
}

}  // namespace
}  // namespace hccl::failure
