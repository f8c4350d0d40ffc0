#include "control/launcher.h"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "absl/strings/str_cat.h"
#include "control/environment.h"
#include "control/interfaces.h"
#include "control/job_hosts.h"
#include "control/launcher_variables.h"
#include "control/pmi.h"

namespace hccl {
namespace {

using Variables = std::vector<std::string>;

Variables operator+(Variables a, const Variables& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

StatusOr<LaunchedJob> Read(const Variables& variables, uint32_t round = 0) {
  ClearJobVariables();
  SetVariables(variables);
  HCCL_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  return JobFromEnvironment(settings, round);
}

// "rank/ranks at address", with any Unix name as "@", or else the error.
std::string Summary(const Variables& variables) {
  const StatusOr<LaunchedJob> job = Read(variables);
  if (!job.ok()) return std::string(job.status().message());
  const Address& address = job->rendezvous_id.address;
  return absl::StrFormat("%d/%d at %s", job->rank, job->ranks,
                         address.family() == AF_UNIX ? "@" : address.ToString());
}

void ExpectIn(const std::string& text, const char* part) {
  EXPECT_NE(text.find(part), std::string::npos) << text;
}

const Variables kHccl = {"HCCL_RANK=1", "HCCL_NRANKS=2", "HCCL_LOCAL_NRANKS=2"};
const Variables kTorch = {"RANK=2", "WORLD_SIZE=3", "LOCAL_WORLD_SIZE=3"};
const Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=4",
                            "OMPI_COMM_WORLD_LOCAL_SIZE=4"};
const Variables kMpich = {"PMI_RANK=4", "PMI_SIZE=5", "MPI_LOCALNRANKS=5"};
const Variables kSlurm = {"SLURM_PROCID=5", "SLURM_STEP_NUM_TASKS=6", "SLURM_STEP_NUM_NODES=1",
                          "SLURM_STEP_ID=0", "SLURM_JOB_ID=77"};

TEST(Launcher, OnOneHostRanksMeetOffTheNetwork) {
  EXPECT_EQ(Summary({}), "0/1 at @");
  EXPECT_EQ(Summary(kHccl), "1/2 at @");
  EXPECT_EQ(Summary(kTorch), "2/3 at @");
  EXPECT_EQ(Summary(kOpenMpi), "3/4 at @");
  EXPECT_EQ(Summary(kMpich), "4/5 at @");
  EXPECT_EQ(Summary(kSlurm), "5/6 at @");
}

TEST(Launcher, CountsTheRanksOnThisHost) {
  const auto count = [](const Variables& variables) {
    ClearJobVariables();
    SetVariables(variables);
    return JobRanksOnThisHost();
  };
  EXPECT_EQ(count(kTorch + Variables{"WORLD_SIZE=9"}), 3);
  EXPECT_EQ(count(kOpenMpi), 4);
  EXPECT_EQ(count(kMpich), 5);
  EXPECT_EQ(count(kSlurm + Variables{"SLURM_GTIDS=1,3,5"}), 3);
  EXPECT_EQ(count(kSlurm), 0);
  EXPECT_EQ(count(kTorch + Variables{"LOCAL_WORLD_SIZE=many"}), 0);
  EXPECT_EQ(count({"PMIX_RANK=1"}), 0);
  EXPECT_EQ(count({}), 0);
}

TEST(Launcher, GivesThePlaceOnThisHost) {
  const auto place = [](const Variables& variables) {
    ClearJobVariables();
    SetVariables(variables);
    const StatusOr<int> found = LocalRankInJob();
    return found.ok() ? std::to_string(*found) : std::string(found.status().message());
  };
  EXPECT_EQ(place(kTorch + Variables{"LOCAL_RANK=1"}), "1");
  EXPECT_EQ(place(kOpenMpi + Variables{"OMPI_COMM_WORLD_LOCAL_RANK=2", "LOCAL_RANK=0"}), "2");
  EXPECT_EQ(place(kMpich + Variables{"MPI_LOCALRANKID=3"}), "3");
  EXPECT_EQ(place(kSlurm + Variables{"SLURM_LOCALID=4", "LOCAL_RANK=0"}), "4");
  EXPECT_EQ(place({"PALS_RANKID=7", "PMI_SIZE=8", "PALS_LOCAL_RANKID=5"}), "5");
  EXPECT_EQ(place(kSlurm + Variables{"SLURM_LOCALID=4", "HCCL_LOCAL_RANK=6"}), "6");
  EXPECT_EQ(place(kHccl + Variables{"LOCAL_RANK=first", "SLURM_LOCALID=4"}), "4");
  EXPECT_EQ(place(kTorch), "-1");
  ExpectIn(place({"HCCL_LOCAL_RANK=-1"}), "HCCL_LOCAL_RANK");
}

// These seem to be set at one level. tests/control/launchers_test.sh has real nestings.
TEST(Launcher, TheInnermostCounts) {
  EXPECT_EQ(Summary(kSlurm + kOpenMpi), "3/4 at @");
  EXPECT_EQ(Summary(kSlurm + kOpenMpi + kTorch + Variables{"WORLD_SIZE=8", "LOCAL_WORLD_SIZE=8"}),
            "2/8 at @");
  EXPECT_EQ(Summary(kSlurm + kTorch + kHccl), "1/2 at @");
}

TEST(Launcher, StaleVariablesOfTorchrunDoNotSplitAJob) {
  for (const char* size : {"WORLD_SIZE=1", "WORLD_SIZE=2"}) {
    EXPECT_EQ(Summary(kOpenMpi + Variables{"RANK=0", size}), "3/4 at @");
    EXPECT_EQ(Summary(kMpich + Variables{"RANK=0", size}), "4/5 at @");
    EXPECT_EQ(Summary(kSlurm + Variables{"RANK=0", size}), "5/6 at @");
  }
}

// As after "export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS" in a batch script, or in a wrapper.
TEST(Launcher, AWorldSizeThatIsTheLaunchersOwnGivesItsRanks) {
  EXPECT_EQ(Summary(kSlurm + Variables{"RANK=0", "WORLD_SIZE=6"}), "5/6 at @");
  EXPECT_EQ(Summary(kSlurm + Variables{"RANK=5", "WORLD_SIZE=6"}), "5/6 at @");
  EXPECT_EQ(Summary(kSlurm + Variables{"RANK=2", "WORLD_SIZE=6", "LOCAL_WORLD_SIZE=6",
                                       "TORCHELASTIC_RUN_ID=a"}),
            "2/6 at @");
}

TEST(Launcher, JobsThatAWrapperMayHaveMadeAreNotMergedOrRenumbered) {
  ExpectIn(Summary(kSlurm + Variables{"RANK=1", "WORLD_SIZE=2"}),
           "rank 1 of 2, but srun makes it rank 5 of 6");
  ExpectIn(Summary(kSlurm + Variables{"RANK=1", "WORLD_SIZE=6"}), "set HCCL_RANK");
}

TEST(Launcher, AReusedDescriptorIsNotTakenForTheLaunchers) {
  std::array<int, 2> pair{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
  const Address server = Address::Unix(absl::StrCat("hccl-test-not-pmi-", getpid()));
  const Fd listener = server.Listen().value();
  const int client = socket(AF_UNIX, SOCK_STREAM, 0);
  ASSERT_EQ(connect(client, server.get(), server.length()), 0);
  // To a child, both sockets lead to another process.
  const auto is_taken = [](int fd) {
    SetVariables({absl::StrCat("PMI_FD=", fd)});
    const pid_t child = fork();
    if (child == 0) _exit(ProcessBehindPmiFd() == getppid() ? 0 : 1);
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  };
  EXPECT_TRUE(is_taken(pair[0]));
  EXPECT_FALSE(is_taken(client));
  for (const int fd : {pair[0], pair[1], client}) close(fd);
}

TEST(Launcher, AShellOrScriptInAnAllocationIsNoJob) {
  const Variables batch = {"SLURM_PROCID=0", "SLURM_NTASKS=8", "SLURM_JOB_ID=77"};
  EXPECT_EQ(Summary(batch), "0/1 at @");
  EXPECT_EQ(Summary(batch + Variables{"SLURM_STEP_ID=4294967290"}), "0/1 at @");
  EXPECT_EQ(Summary({"RANK=captain", "WORLD_SIZE=", "HCCL_NRANKS=1"}), "0/1 at @");
  EXPECT_EQ(Summary({"PMIX_RANK=0", "PMIX_NAMESPACE=singleton.host.7"}), "0/1 at @");
}

TEST(Launcher, PartOfAJobsVariablesIsAnErrorThatSaysWhatToSet) {
  for (const Variables& signs : std::vector<Variables>{{"PMIX_RANK=0"},
                                                       {"PMI_RANK=0", "PALS_RANKID=0"},
                                                       {"PMI_ID=0"},
                                                       {"RANK=0"},
                                                       {"WORLD_SIZE=2"},
                                                       {"HCCL_NRANKS=4"},
                                                       {"SLURM_PROCID=1"},
                                                       {"JOB_COMPLETION_INDEX=0"}}) {
    const std::string message = Summary(signs);
    ExpectIn(message, signs[0].substr(0, signs[0].find('=')).c_str());
    ExpectIn(message, "set HCCL_RANK, HCCL_NRANKS");
    EXPECT_EQ(Summary(signs + Variables{"HCCL_RANK=0", "HCCL_NRANKS=1"}), "0/1 at @");
  }
  ExpectIn(Summary({"PMI_RANK=1", "PMI_SIZE=3"}), "set HCCL_COMM_ID");
  EXPECT_EQ(Summary({"PALS_RANKID=1", "PMI_SIZE=3", "PALS_LOCAL_SIZE=3", "PALS_APID=a"}),
            "1/3 at @");
}

TEST(Launcher, CommIdComesFirst) {
  EXPECT_EQ(Summary(kHccl + Variables{"HCCL_COMM_ID= 127.0.0.2:4000 "}), "1/2 at 127.0.0.2:4000");
  EXPECT_EQ(Summary(kTorch + Variables{"HCCL_COMM_ID=[::1]:4000", "MASTER_ADDR=127.0.0.1"}),
            "2/3 at [::1]:4000");
}

TEST(Launcher, TorchMeetsOnThePortAfterItsStore) {
  const Variables hosts = kTorch + Variables{"LOCAL_WORLD_SIZE=1", "MASTER_PORT=29500"};
  EXPECT_EQ(Summary(hosts + Variables{"MASTER_ADDR=127.0.0.1"}), "2/3 at 127.0.0.1:29501");
  EXPECT_EQ(Summary(hosts + Variables{"MASTER_ADDR=::1"}), "2/3 at [::1]:29501");
  EXPECT_EQ(Summary(hosts + Variables{"MASTER_ADDR=localhost", "HCCL_SOCKET_FAMILY=ipv4"}),
            "2/3 at 127.0.0.1:29501");
}

TEST(Launcher, SlurmMeetsOnTheFirstNode) {
  for (const char* nodes : {"127.0.0.7", "127.0.0.7,127.0.0.9", "127.0.0.[7-9,12],127.0.0.1",
                            "127.0.0.[7]", "127.[0,1].0.[7-8]"}) {
    ExpectIn(Summary(kSlurm + Variables{"SLURM_STEP_NUM_NODES=2",
                                        std::string("SLURM_STEP_NODELIST=") + nodes}),
             "5/6 at 127.0.0.7:2");
  }
}

TEST(Launcher, TheFirstTaskOnSlurmsFirstNodeOpensTheRendezvous) {
  const Variables step = kSlurm + Variables{"SLURM_STEP_NUM_NODES=2", "SLURM_LOCALID=0",
                                            "SLURM_STEP_NODELIST=127.0.0.[7-8]"};
  const LaunchedJob first =
      Read(step + Variables{"SLURMD_NODENAME=127.0.0.7", "SLURM_SRUN_COMM_PORT=1"}).value();
  const LaunchedJob zero = Read(step + Variables{"SLURMD_NODENAME=127.0.0.8", "SLURM_PROCID=0",
                                                 "SLURM_SRUN_COMM_PORT=2"})
                               .value();
  EXPECT_TRUE(first.opens);
  EXPECT_FALSE(zero.opens);
  EXPECT_EQ(first.rendezvous_id.token, zero.rendezvous_id.token);
  EXPECT_EQ(first.rendezvous_id.address.ToString(), zero.rendezvous_id.address.ToString());
}

TEST(Launcher, UnderSrunMasterAddrNeedsNoPortAndMayBeStale) {
  const Variables step =
      kSlurm + Variables{"SLURM_STEP_NUM_NODES=2", "SLURM_JOB_NODELIST=192.0.2.[1-8]",
                         "SLURM_STEP_NODELIST=192.0.2.[7-8]"};
  ExpectIn(Summary(step + Variables{"MASTER_ADDR=192.0.2.99"}), "at 192.0.2.99:2");
  ExpectIn(Summary(step + Variables{"MASTER_ADDR=192.0.2.1"}), "at 192.0.2.7:2");
  ExpectIn(Summary(step + Variables{"MASTER_ADDR=localhost", "MASTER_PORT=80"}), "at 192.0.2.7:81");
}

TEST(Launcher, TorchrunsHostsNeedNotAgreeOnRankZerosNameOrOnRestarts) {
  const Variables hosts = kTorch + Variables{"LOCAL_WORLD_SIZE=1", "MASTER_PORT=29500"};
  EXPECT_EQ(Read(hosts + Variables{"MASTER_ADDR=127.0.0.1", "TORCHELASTIC_RESTART_COUNT=1"})
                ->rendezvous_id.token,
            Read(hosts + Variables{"MASTER_ADDR=127.0.0.2", "TORCHELASTIC_RESTART_COUNT=0"})
                ->rendezvous_id.token);
}

TEST(Launcher, ReadsBothEndsOfSlurmsList) {
  EXPECT_EQ(FirstSlurmHost("gpu[07-09,12],login1"), "gpu07");
  EXPECT_EQ(LastSlurmHost("gpu[07-09,12],login1"), "login1");
  EXPECT_EQ(LastSlurmHost("a,r[1-2]n[01,05-08]-ib"), "r2n08-ib");
  EXPECT_EQ(LastSlurmHost("n[1-"), "n");
}

TEST(Launcher, MeetsInThePortRangeUnlessToldWhere) {
  const Variables torch = kTorch + Variables{"LOCAL_WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1",
                                             "MASTER_PORT=29500", "HCCL_PORT_RANGE=40000-40009"};
  ExpectIn(Summary(torch), "127.0.0.1:4000");
  ExpectIn(Summary(torch + Variables{"HCCL_PORT_RANGE=29000-29501"}), "127.0.0.1:29501");
  ExpectIn(Summary(torch + Variables{"HCCL_COMM_ID=127.0.0.1:555"}), "127.0.0.1:555");
  ExpectIn(Summary(kSlurm + Variables{"SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NODELIST=127.0.0.[1-2]",
                                      "HCCL_PORT_RANGE=40000-40009"}),
           "127.0.0.1:4000");
}

TEST(Launcher, WithoutPmixOpenMpiMeetsBesideMpirun) {
  const Variables far =
      kOpenMpi + Variables{"OMPI_COMM_WORLD_LOCAL_SIZE=2",
                           "OMPI_MCA_orte_hnp_uri=7.0;tcp://127.0.0.5,127.0.0.6:9",
                           "OMPI_MCA_orte_local_daemon_uri=7.1;tcp://127.0.0.7:9"};
  ExpectIn(Summary(far), "3/4 at 127.0.0.5:2");
  ExpectIn(Summary(far + Variables{"OMPI_COMM_WORLD_RANK=0"}), "set HCCL_COMM_ID");
}

TEST(Launcher, AnotherHostIsCalledWhereTheCallerCanReachIt) {
  const auto choose = [](const Variables& host, const Variables& caller) {
    const auto attach = [](const Variables& names) {
      std::vector<AddressInSubnet> all;
      for (const std::string& name : names) {
        all.push_back({Address::OfHost(name, AF_UNSPEC)->front(), 20});
      }
      return all;
    };
    const std::vector<AddressInSubnet> theirs = attach(host);
    const Address* chosen = AddressToCall(theirs, attach(caller));
    return chosen != nullptr ? chosen->Host() : "none";
  };
  EXPECT_EQ(choose({"172.17.0.1", "10.0.16.1", "10.0.15.1"}, {"172.17.0.1", "10.0.0.2"}),
            "10.0.15.1");
  EXPECT_EQ(choose({"172.17.0.1", "10.1.0.1"}, {"172.17.0.1", "10.2.0.1"}), "10.1.0.1");
  EXPECT_EQ(choose({"10.1.0.1", "fd00::1"}, {"fe00::2", "127.0.0.1"}), "fd00::1");
  EXPECT_EQ(choose({"127.0.1.1", "::1"}, {"10.0.0.2", "fd00::2"}), "none");
}

TEST(Launcher, ErrorsNameTheVariable) {
  ExpectIn(Summary(kHccl + Variables{"HCCL_RANK=2"}), "HCCL_RANK");
  ExpectIn(Summary(kHccl + Variables{"HCCL_RANK=first"}), "HCCL_RANK");
  ExpectIn(Summary({"HCCL_RANK=0"}), "HCCL_NRANKS is not set");
  ExpectIn(Summary(kTorch + Variables{"WORLD_SIZE=0"}), "WORLD_SIZE");
  ExpectIn(Summary({"RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1"}), "MASTER_PORT");
  ExpectIn(Summary(kOpenMpi + Variables{"OMPI_COMM_WORLD_LOCAL_SIZE=2"}), "set HCCL_COMM_ID");
  for (const char* place : {"127.0.0.1", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:65536"}) {
    ExpectIn(Summary(kHccl + Variables{std::string("HCCL_COMM_ID=") + place}), "HCCL_COMM_ID");
  }
}

TEST(Launcher, RanksOfOneJobAndRoundShareATokenWithNobodyElse) {
  const RendezvousId rendezvous_id = Read(kSlurm)->rendezvous_id;
  const RendezvousId peer = Read(kSlurm + Variables{"SLURM_PROCID=0"})->rendezvous_id;
  EXPECT_EQ(peer.token, rendezvous_id.token);
  EXPECT_EQ(peer.address.ToString(), rendezvous_id.address.ToString());
  for (const StatusOr<LaunchedJob>& other :
       {Read(kSlurm, 1), Read(kSlurm + Variables{"SLURM_STEP_ID=1"}),
        Read(kSlurm + Variables{"SLURM_JOB_ID=78"}), Read(kSlurm + Variables{"HCCL_TOKEN=x"})}) {
    EXPECT_NE(other->rendezvous_id.token, rendezvous_id.token);
    EXPECT_NE(other->rendezvous_id.address.ToString(), rendezvous_id.address.ToString());
  }
}

}  // namespace
}  // namespace hccl
