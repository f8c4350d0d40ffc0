// Start-up: the ways to meet, and what happens when one rank cannot.
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "control/environment.h"
#include "failure/jobs.h"
#include "failure/probes.h"
#include "support/scratch_folder.h"

namespace hccl::failure {
namespace {

using Variables = std::vector<std::string>;

void JoinFromEnvironmentAndSum(Rank& me) {
  ASSERT_TRUE(Ok(hcclCommInitFromEnv(&me.comm)));
  int rank = -1;
  ASSERT_TRUE(Ok(hcclCommUserRank(me.comm, &rank)));
  EXPECT_EQ(rank, me.rank);
  EXPECT_TRUE(Ok(me.Sum()));
}

// The variables of `hccl run`. Jobs that run side by side have different `name`s.
void ActAsLaunched(const Rank& me, const std::string& name) {
  const std::string ranks = std::to_string(me.ranks);
  SetVariables({"HCCL_RANK=" + std::to_string(me.rank), "HCCL_NRANKS=" + ranks,
                "HCCL_LOCAL_NRANKS=" + ranks, "HCCL_TOKEN=" + name + std::to_string(getppid())});
}

// One of four ranks has `variables`. It comes first or last, by a unique id or by the environment.
void ExpectAllFail(const Variables& variables, hcclResult_t own, hcclResult_t others,
                   const std::vector<std::string>& phrases) {
  Jobs jobs;
  for (int variant = 0; variant < 8; ++variant) {
    const int odd = (variant & 1) != 0 ? 0 : 2;
    const bool comes_first = (variant & 2) != 0;
    const bool launched = (variant & 4) != 0;
    const std::string name = "variant " + std::to_string(variant);
    jobs.Start({4, {}, name}, [&](Rank& me) {
      launched ? ActAsLaunched(me, name) : void(me.Id());
      if (me.rank == odd) SetVariables(variables);
      me.Barrier();
      if (me.rank != odd && comes_first) me.AwaitBlocked({odd});
      if (me.rank == odd && !comes_first) me.AwaitBlocked({1, 2 - odd, 3});
      me.WillBlock();
      const hcclResult_t result = launched ? hcclCommInitFromEnv(&me.comm) : me.TryJoin();
      EXPECT_TRUE(Failed(result, me.rank == odd ? own : others, phrases));
      EXPECT_TRUE(Failed(result, result, {Named(odd)}));
      EXPECT_EQ(me.comm, nullptr);
    });
  }
}

TEST(StartUp, ABadSettingOnOneRankFailsAll) {
  ExpectAllFail({"HCCL_MODE=fast"}, hcclInvalidArgument, hcclRemoteError, {"HCCL_MODE", "offload"});
}

TEST(StartUp, AnUnknownAlgorithmOnOneRankFailsAll) {
  ExpectAllFail({"HCCL_ALGO=magic"}, hcclInvalidArgument, hcclRemoteError, {"HCCL_ALGO", "ring"});
}

TEST(StartUp, AnUnknownInterfaceOnOneRankFailsAll) {
  ExpectAllFail({"HCCL_SOCKET_IFNAME==nowhere"}, hcclInvalidArgument, hcclRemoteError,
                {"HCCL_SOCKET_IFNAME", "nowhere"});
}

TEST(StartUp, VerbsWithoutADeviceIsNoSilentFallback) {
  ExpectAllFail({"HCCL_TRANSPORT=shm,verbs", "HCCL_IB_HCA==nowhere"}, hcclSystemError,
                hcclRemoteError, {"asks for verbs"});
}

TEST(StartUp, SettingsThatShapePlansMustAgree) {
  ExpectAllFail({"HCCL_ALGO=ring"}, hcclInvalidUsage, hcclInvalidUsage, {"HCCL_ALGO", "ring"});
  ExpectAllFail({"HCCL_REPRODUCIBLE=1"}, hcclInvalidUsage, hcclInvalidUsage, {"HCCL_REPRODUCIBLE"});
  ExpectAllFail({"HCCL_TOPOLOGY=torus:2x2"}, hcclInvalidUsage, hcclInvalidUsage,
                {"HCCL_TOPOLOGY", "torus:2x2"});
}

TEST(StartUp, RanksNeedATransportInCommon) {
  ExpectAllFail({"HCCL_TRANSPORT=tcp"}, hcclInvalidUsage, hcclInvalidUsage,
                {"no transport in common"});
}

TEST(StartUp, OtherSettingsMayDiffer) {
  Jobs().Start({3}, [](Rank& me) {
    const Variables variables[] = {{"HCCL_MODE=host", "HCCL_ALGO=ring"},
                                   {"HCCL_MODE=offload", "HCCL_ALGO= Ring ", "HCCL_ENGINES=2"},
                                   {"HCCL_TIMEOUT=1h", "HCCL_ALGO=RING", "HCCL_PLAN_CACHE=1"}};
    SetVariables(variables[me.rank]);
    me.JoinAndSum();
  });
}

TEST(StartUp, RankCountsMustAgree) {
  Jobs jobs;
  for (const int claimed : {2, 5}) {
    for (const bool comes_first : {false, true}) {
      jobs.Start({4, {}, std::to_string(claimed) + (comes_first ? " first" : "")}, [&](Rank& me) {
        const hcclUniqueId id = me.Id();
        me.Barrier();
        me.ArriveInOrder({comes_first ? 1 : 0, comes_first ? 0 : 1, 2, 3});
        EXPECT_TRUE(Failed(hcclCommInitRank(&me.comm, me.rank == 1 ? claimed : 4, id, me.rank),
                           hcclInvalidUsage, {"rank 1 expects " + std::to_string(claimed)}));
      });
    }
  }
}

TEST(StartUp, ARankCannotBeClaimedTwice) {
  Jobs().Start({3}, [](Rank& me) {
    EXPECT_TRUE(Failed(hcclCommInitRank(&me.comm, 3, me.Id(), std::min(me.rank, 1)),
                       hcclInvalidUsage, {"two callers claim to be rank 1"}));
  });
}

TEST(StartUp, ARankOutOfRangeFailsAll) {
  Jobs().Start({3}, [](Rank& me) {
    EXPECT_TRUE(Failed(hcclCommInitRank(&me.comm, 3, me.Id(), me.rank == 2 ? 3 : me.rank),
                       me.rank == 2 ? hcclInvalidArgument : hcclRemoteError, {"rank 3", "0 to 2"}));
  });
}

TEST(StartUp, AMissingRankIsNamedAtTheTimeout) {
  Jobs jobs;
  jobs.Start({4}, [](Rank& me) {
    setenv("HCCL_TIMEOUT", "1500ms", 1);
    me.Barrier();
    if (me.rank == 2) return;
    EXPECT_TRUE(Failed(me.TryJoin(), hcclTimeout, {"3 of 4", "missing: rank 2", "HCCL_TIMEOUT"}));
  });
  jobs.Start({2}, [](Rank& me) {
    setenv("HCCL_TIMEOUT", "500ms", 1);
    ActAsLaunched(me, "no rank 0");
    if (me.rank == 0) return;
    EXPECT_TRUE(Failed(hcclCommInitFromEnv(&me.comm), hcclTimeout, {"could not reach", "rank 0"}));
  });
}

// The victim dies while all wait for rank 4, which comes afterwards.
TEST(StartUp, ADeathFailsAll) {
  Jobs jobs;
  for (int victim = 0; victim < 4; ++victim) {
    jobs.Start({5, {}, Named(victim) + " dies"}, [&](Rank& me) {
      me.Id();
      me.Barrier();
      me.ArriveInOrder({0, 1, 2, 3, 4});
      if (me.rank == 4) {
        me.Kill({victim});
        me.AwaitBlocked({0, 1, 2, 3});
      }
      // Rank 0 takes the rendezvous with it.
      EXPECT_TRUE(
          Failed(me.TryJoin(), hcclRemoteError, {victim != 0 ? Named(victim) + " died" : ""}));
    });
  }
}

TEST(StartUp, AnIdServesOnce) {
  Jobs().Start({2}, [](Rank& me) {
    me.JoinAndSum();
    hcclComm_t second = nullptr;
    EXPECT_TRUE(
        Failed(hcclCommInitRank(&second, 2, me.Id(), me.rank), hcclRemoteError, {"used up"}));
    EXPECT_TRUE(Ok(me.Sum()));
  });
}

TEST(StartUp, UnusedIdsShareOneSocketAndStayGood) {
  Jobs().Start({1}, [](Rank& me) {
    std::vector<hcclUniqueId> ids(200);
    ASSERT_TRUE(Ok(hcclGetUniqueId(ids.data())));
    const std::set<int> with_one = Descriptors();
    for (size_t i = 1; i < ids.size(); ++i) ASSERT_TRUE(Ok(hcclGetUniqueId(&ids[i])));
    EXPECT_EQ(Descriptors(), with_one);
    for (const int i : {100, 0}) {
      ASSERT_TRUE(Ok(hcclCommInitRank(&me.comm, 1, ids[i], 0)));
      me.Leave();
      EXPECT_TRUE(Failed(hcclCommInitRank(&me.comm, 1, ids[i], 0), hcclRemoteError, {"used up"}));
    }
  });
}

TEST(StartUp, AnAbortEndsItAtOnceAndALateRankLearnsWhy) {
  Jobs().Start({3}, [](Rank& me) {
    me.Id();
    if (me.rank != 1) {
      me.Barrier();
      EXPECT_TRUE(Failed(me.TryJoin(), hcclRemoteError, {"rank 1"}));
      return me.Barrier();
    }
    int aborted = 0;
    hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
    config.abortFlag = &aborted;
    std::thread aborter([&] { __atomic_store_n(&aborted, 1, __ATOMIC_RELAXED); });
    EXPECT_TRUE(Failed(me.TryJoin(&config), hcclAborted, {"rank 1 aborted its start-up"}));
    aborter.join();
    me.Barrier();
    me.Barrier();
  });
}

TEST(StartUp, AMadeUpIdIsRefused) {
  Jobs().Start({1}, [](Rank& me) {
    for (const int fill : {0, 0x5a, 0xff}) {
      hcclUniqueId id;
      std::memset(&id, fill, sizeof(id));
      EXPECT_TRUE(Failed(hcclCommInitRank(&me.comm, 2, id, 0), hcclInvalidArgument, {"unique id"}));
    }
  });
}

TEST(StartUp, AnIdOutlivesAFork) {
  Jobs().Start({1}, [](Rank& maker) {
    const hcclUniqueId id = maker.Id();
    const auto join = [&](int rank) {
      hcclComm_t comm = nullptr;
      ASSERT_TRUE(Ok(hcclCommInitRank(&comm, 2, id, rank)));
      EXPECT_TRUE(Ok(hcclBarrier(comm, nullptr)));
    };
    const pid_t children[] = {Fork([&] { join(0); }), Fork([&] { join(1); })};
    for (const pid_t child : children) EXPECT_TRUE(ExitsCleanly(child));
  });
}

TEST(StartUp, OverIpv6) {
  const ReservedPort port(AF_INET6);
  if (port.number() == 0) GTEST_SKIP() << "loopback has no IPv6 address";
  Jobs jobs;
  for (const bool launched : {false, true}) {
    jobs.Start({3, {"tcp"}}, [&](Rank& me) {
      const std::set<int> known = Descriptors();
      setenv("HCCL_SOCKET_FAMILY", "AF_INET6", 1);
      ActAsLaunched(me, "ipv6");
      SetVariables({"HCCL_COMM_ID=[::1]:" + std::to_string(port.number())});
      launched ? JoinFromEnvironmentAndSum(me) : me.JoinAndSum();
      std::set<int> families;
      for (const Endpoint& listener : Listeners(known)) families.insert(listener.address.ss_family);
      EXPECT_EQ(families, (std::set{AF_UNIX, AF_INET6}));
    });
  }
}

TEST(StartUp, ManyRanks) {
  Jobs jobs;
  for (const Job& job : {Job{33, {"shm"}}, Job{32, {"tcp", "auto", true}}, Job{70, {"shm"}}}) {
    jobs.Start(job, [](Rank& me) {
      me.JoinAndSum();
      EXPECT_TRUE(Ok(me.Sum(kLarge / 64)));
      me.Barrier();
      if (me.rank == 17) me.Die();
      EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {"rank 17 died"}));
    });
  }
}

// Rank 0 comes last, and each job makes several communicators.
TEST(Launchers, EachOnesVariablesBringRanksTogether) {
  const ReservedPort comm_id;
  const ReservedPort next_to_master;
  const std::string job = std::to_string(getpid());
  const std::vector<Variables> launchers = {
      {"HCCL_RANK=", "HCCL_NRANKS=3", "HCCL_LOCAL_NRANKS=3", "HCCL_TOKEN=" + job},
      {"HCCL_RANK=", "HCCL_NRANKS=3", "HCCL_COMM_ID=127.0.0.1:" + std::to_string(comm_id.number())},
      {"RANK=", "WORLD_SIZE=3", "LOCAL_WORLD_SIZE=3", "TORCHELASTIC_RUN_ID=" + job},
      {"RANK=", "WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1",
       "MASTER_PORT=" + std::to_string(next_to_master.number() - 1)},
      {"OMPI_COMM_WORLD_RANK=", "OMPI_COMM_WORLD_SIZE=3", "OMPI_COMM_WORLD_LOCAL_SIZE=3",
       "PMIX_NAMESPACE=mpirun" + job},
      {"PMI_RANK=", "PMI_SIZE=3", "MPI_LOCALNRANKS=3"},
      {"SLURM_PROCID=", "SLURM_STEP_NUM_TASKS=3", "SLURM_STEP_NUM_NODES=1", "SLURM_STEP_ID=0",
       "SLURM_JOB_ID=" + job},
  };
  Jobs jobs;
  for (Variables variables : launchers) {
    jobs.Start({3, {}, variables.back()}, [&](Rank& me) {
      variables[0] += std::to_string(me.rank);
      SetVariables(variables);
      me.ArriveInOrder({1, 2, 0});
      for (int round = 0; round < 6; ++round) {
        JoinFromEnvironmentAndSum(me);
        if (round % 2 == 0) me.Leave();
      }
    });
  }
}

TEST(Launchers, WithoutOneAProcessIsAJob) {
  Jobs().Start({1}, [](Rank& me) {
    JoinFromEnvironmentAndSum(me);
    JoinFromEnvironmentAndSum(me);
  });
}

TEST(Launchers, AJobCanTryAgainAfterAFailure) {
  const ReservedPort port;
  Jobs().Start({3}, [&](Rank& me) {
    ActAsLaunched(me, "again");
    SetVariables({"HCCL_COMM_ID=127.0.0.1:" + std::to_string(port.number())});
    if (me.rank == 1) setenv("HCCL_ENGINES", "none", 1);
    me.Barrier();
    // Rank 1 is back before the first rendezvous is over.
    me.ArriveInOrder({0, 1, 2});
    EXPECT_NE(hcclCommInitFromEnv(&me.comm), hcclSuccess);
    unsetenv("HCCL_ENGINES");
    JoinFromEnvironmentAndSum(me);
  });
}

// The stranger has all of the job's variables, and lacks only its user's folders.
TEST(Launchers, KnowingASlurmStepsIdentityAdmitsNobody) {
  const ReservedPort port;
  const test::ScratchFolder users;
  const test::ScratchFolder strangers;
  Jobs().Start({3}, [&](Rank& me) {
    const bool stranger = me.rank == 2;
    const std::string& home = (stranger ? strangers : users).path();
    ASSERT_EQ(chdir(home.c_str()), 0);
    // A MUNGE on this host would vouch for the stranger, who is the same user here.
    std::ofstream(home + "/slurm.conf") << "AuthInfo=socket=" << home << "/no-munge\n";
    SetVariables({"HOME=" + home, "SLURM_CONF=" + home + "/slurm.conf", "SLURM_JOB_ID=7",
                  "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NUM_NODES=2",
                  "SLURM_STEP_NODELIST=127.0.0.[1-2]", "MASTER_ADDR=127.0.0.1",
                  "MASTER_PORT=" + std::to_string(port.number() - 1),
                  "SLURM_PROCID=" + std::to_string(std::min(me.rank, 1))});
    me.Barrier();
    if (stranger) {
      EXPECT_TRUE(Failed(hcclCommInitFromEnv(&me.comm), hcclInvalidUsage, {"HCCL_TOKEN"}));
      return;
    }
    if (me.rank == 1) me.AwaitEndOf(2);
    ASSERT_TRUE(Ok(hcclCommInitFromEnv(&me.comm)));
    ASSERT_TRUE(Ok(hcclBarrier(me.comm, nullptr)));
    EXPECT_TRUE(users.Files("hccl-key").empty());
  });
}

TEST(Launchers, AnotherTokenIsNotAdmitted) {
  const ReservedPort port;
  Jobs().Start({2}, [&](Rank& me) {
    ActAsLaunched(me, "secret of " + Named(me.rank));
    SetVariables({"HCCL_COMM_ID=127.0.0.1:" + std::to_string(port.number())});
    setenv("HCCL_TIMEOUT", me.rank == 0 ? "4s" : "1min", 1);
    me.Barrier();
    const hcclResult_t result = hcclCommInitFromEnv(&me.comm);
    EXPECT_TRUE(me.rank == 0 ? Failed(result, hcclTimeout, {"missing: rank 1"})
                             : Failed(result, hcclRemoteError, {"HCCL_TOKEN"}));
  });
}

}  // namespace
}  // namespace hccl::failure
