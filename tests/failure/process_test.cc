// The library as a guest in a process: forks, signals, CPUs and descriptors.
#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <ctime>
#include <thread>

#include "failure/jobs.h"
#include "failure/probes.h"

namespace hccl::failure {
namespace {

void MakeAndUseACommunicator() {
  hcclUniqueId id;
  ASSERT_TRUE(Ok(hcclGetUniqueId(&id)));
  const auto run = [&](int rank) {
    hcclComm_t comm = nullptr;
    ASSERT_TRUE(Ok(hcclCommInitRank(&comm, 2, id, rank)));
    int32_t value = 1 + rank;
    EXPECT_TRUE(Ok(hcclAllReduce(&value, &value, 1, hcclInt32, hcclSum, comm, nullptr)));
    EXPECT_EQ(value, 3);
    EXPECT_TRUE(Ok(hcclCommDestroy(comm)));
  };
  const std::jthread other(run, 1);
  run(0);
}

TEST(Fork, LeavesTheParentUnharmed) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      const std::set<int> own = Descriptors();
      me.JoinAndSum();
      const std::function<void()> children[] = {
          [&] { EXPECT_EQ(Descriptors(), own); },
          [&] { EXPECT_TRUE(Failed(me.Sum(), hcclInvalidArgument, {"forked"})); },
          [&] { EXPECT_TRUE(Ok(hcclCommAbort(me.comm))); },
          [&] {
            MakeAndUseACommunicator();
            me.Leave();
          }};
      for (const std::function<void()>& child : children) {
        EXPECT_TRUE(ExitsCleanly(Fork(child)));
        EXPECT_TRUE(Ok(me.Sum(kLarge / 16)));
      }
      me.Leave();
    });
  }
}

TEST(Fork, WhileAnotherThreadIsInTheLibrary) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      me.JoinAndSum();
      const std::jthread busy([&] {
        for (int i = 0; i < 10; ++i) {
          hcclComm_t comm = nullptr;
          ASSERT_EQ(hcclCommSplit(me.comm, 0, 0, &comm, nullptr), hcclSuccess);
          ASSERT_EQ(hcclBarrier(comm, nullptr), hcclSuccess);
          ASSERT_EQ(hcclCommDestroy(comm), hcclSuccess);
        }
      });
      for (int i = 0; i < 6; ++i) EXPECT_TRUE(ExitsCleanly(Fork(MakeAndUseACommunicator)));
    });
  }
}

TEST(Fork, DoesNotHideTheParentsDeath) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      me.JoinAndSum();
      if (me.rank == 0) {
        EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {"rank 1 died"}));
        return;
      }
      int ready[2];
      ASSERT_EQ(pipe(ready), 0);
      Fork([&] {
        prctl(PR_SET_PDEATHSIG, 0);
        close(ready[1]);
        Sleep(90s);  // Longer than the job may take. It is killed with the job.
      });
      close(ready[1]);
      char byte = 0;
      ASSERT_EQ(read(ready[0], &byte, 1), 0);
      me.Die();
    });
  }
}

TEST(Exec, InheritsNoDescriptor) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      const std::set<int> own = Descriptors();
      me.JoinAndSum();
      for (const int fd : Descriptors()) {
        EXPECT_TRUE(own.contains(fd) || fcntl(fd, F_GETFD) != 0) << fd;
      }
    });
  }
}

// Each signal's handler, and whether this thread blocks it.
std::vector<std::pair<sighandler_t, int>> SignalState() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  std::vector<std::pair<sighandler_t, int>> state;
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    state.emplace_back(action.sa_handler, sigismember(&blocked, signal));
  }
  return state;
}

// Rank 0 goes on writing to a peer that has closed its sockets.
TEST(Signals, NoneIsHandledOrRaised) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      signal(SIGPIPE, SIG_DFL);
      const auto before = SignalState();
      me.JoinAndSum();
      if (me.rank == 1) me.Leave();
      me.Barrier();
      if (me.rank == 0) {
        const int32_t value = 0;
        hcclResult_t result = hcclSuccess;
        while (result == hcclSuccess) {
          result = me.Finish(hcclSend(&value, 1, hcclInt32, 1, me.comm, me.stream));
        }
        EXPECT_TRUE(Failed(result, hcclRemoteError, {"rank 1"}));
      }
      EXPECT_TRUE(SignalState() == before);
    });
  }
}

TEST(Signals, GoToTheApplicationsThreads) {
  Jobs().Start({2, {"shm", "offload"}}, [](Rank& me) {
    me.JoinAndSum();
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
    kill(getpid(), SIGTERM);
    EXPECT_EQ(sigwaitinfo(&awaited, nullptr), SIGTERM);
  });
}

volatile sig_atomic_t interrupted = 0;

TEST(Signals, ThatInterruptAreHarmless) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [](Rank& me) {
      struct sigaction action {};  // Without SA_RESTART.
      action.sa_handler = [](int /*signal*/) { interrupted = 1; };
      sigaction(SIGALRM, &action, nullptr);
      const itimerval often = {{0, 1000}, {0, 1000}};
      setitimer(ITIMER_REAL, &often, nullptr);
      me.Join();
      for (int i = 0; i < 6; ++i) {
        if (i % 2 == me.rank) Sleep(10ms);
        EXPECT_TRUE(Ok(me.Sum(i < 3 ? kSmall : kLarge / 8)));
      }
      me.Leave();
      EXPECT_EQ(interrupted, 1);
    });
  }
}

cpu_set_t AffinityOf(pid_t thread) {
  cpu_set_t cpus;
  EXPECT_EQ(sched_getaffinity(thread, sizeof(cpus), &cpus), 0);
  return cpus;
}

TEST(Affinity, IsKeptAndLibraryThreadsStayInside) {
  Jobs jobs;
  for (const char* mask : {"all CPUs", "one CPU for all", "a CPU each"}) {
    jobs.Start({2, {"shm", "offload", true}, mask}, [&](Rank& me) {
      cpu_set_t allowed = AffinityOf(0);
      const int kept = (std::string(mask) == "a CPU each" ? me.rank : 1) % CPU_COUNT(&allowed);
      for (int cpu = 0, index = 0; cpu < CPU_SETSIZE && std::string(mask) != "all CPUs"; ++cpu) {
        if (CPU_ISSET(cpu, &allowed) && index++ != kept) CPU_CLR(cpu, &allowed);
      }
      ASSERT_EQ(sched_setaffinity(0, sizeof(allowed), &allowed), 0);
      me.JoinAndSum();
      const cpu_set_t mine = AffinityOf(0);
      EXPECT_TRUE(CPU_EQUAL(&mine, &allowed));
      EXPECT_EQ(Threads().size(), 3);
      for (const pid_t thread : Threads()) {
        cpu_set_t either = AffinityOf(thread);
        CPU_OR(&either, &either, &allowed);
        EXPECT_TRUE(CPU_EQUAL(&either, &allowed));
      }
    });
  }
}

double CpuSecondsOf(pid_t process) {
  clockid_t clock{};
  timespec used{};
  EXPECT_TRUE(clock_getcpuclockid(process, &clock) == 0 && clock_gettime(clock, &used) == 0);
  return static_cast<double>(used.tv_sec) + 1e-9 * static_cast<double>(used.tv_nsec);
}

// Rank 0 waits in a call for as long as rank 1 is idle. Its spinning ends before the measurement.
TEST(Cpu, IdleAndWaitingRanksUseUnderTwoPercent) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    jobs.Start({2, way}, [&](Rank& me) {
      me.JoinAndSum();
      me.ArriveInOrder({0, 1});
      if (me.rank == 1) {
        const std::array before = {CpuSecondsOf(me.PidOf(0)), CpuSecondsOf(me.PidOf(1))};
        Sleep(2s);
        for (const int rank : {0, 1}) {
          const double percent = 100 * (CpuSecondsOf(me.PidOf(rank)) - before[rank]) / 2;
          std::printf("%s %s %s, %s: %.2f%% of a core\n", way.transport, way.mode,
                      way.on_stream ? "stream" : "blocking", rank == 0 ? "waiting" : "idle",
                      percent);
          EXPECT_LT(percent, 2);
        }
      }
      EXPECT_TRUE(Ok(me.Sum()));
    });
  }
}

TEST(Resources, CyclesLeakNothing) {
  Jobs jobs;
  for (const Way& way : {Way{"shm", "auto", true}, Way{"tcp", "host", false}}) {
    jobs.Start({2, way}, [](Rank& me) {
      me.JoinAndSum();
      const hcclComm_t parent = me.comm;
      const auto cycle = [&](int times) {
        for (int i = 0; i < times; ++i) {
          ASSERT_TRUE(Ok(hcclCommSplit(parent, 0, me.rank, &me.comm, nullptr)));
          ASSERT_TRUE(Ok(me.Sum()));
          if (i % 4 == 0) me.Barrier();
          ASSERT_TRUE(Ok(i % 4 == 0 ? hcclCommAbort(me.comm) : hcclCommDestroy(me.comm)));
        }
      };
      cycle(10);
      const int mappings = Mappings();
      const size_t descriptors = Descriptors().size();
      cycle(200);
      // The allocator keeps a few mappings, and a probe of a slow peer may be in flight.
      EXPECT_LE(Mappings(), mappings + 8);
      EXPECT_LE(Descriptors().size(), descriptors + 4);
      EXPECT_LE(Threads().size(), 3);
      me.Barrier();
    });
  }
}

TEST(Resources, GoWithTheLastCommunicator) {
  Jobs jobs;
  for (const Way& way : {Way{"shm", "offload"}, Way{"tcp", "auto"}}) {
    jobs.Start({1, way}, [](Rank& /*me*/) {
      const std::set<int> descriptors = Descriptors();
      // On a thread of its own, since a thread that has waited keeps one descriptor until it ends.
      std::jthread([] {
        for (int i = 0; i < 200; ++i) MakeAndUseACommunicator();
      }).join();
      Await([&] { return Threads().size() == 1 && Descriptors() == descriptors; });
      EXPECT_EQ(SharedSegments(), 0);
    });
  }
}

void LeaveSpareDescriptors(int spare) {
  const std::set<int> open = Descriptors();
  int end = 0;
  while (open.contains(end) || spare-- > 0) ++end;
  const rlimit limit = {static_cast<rlim_t>(end), static_cast<rlim_t>(end)};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

// One rank has `spare` descriptors, so that each one that the library opens fails in turn.
TEST(Resources, TooFewDescriptorsGiveTheRemedy) {
  constexpr int kPlenty = 26;
  Jobs jobs;
  for (const char* transport : {"shm", "tcp"}) {
    for (const int poor : {0, 2}) {
      for (int spare = 0; spare <= kPlenty; ++spare) {
        const std::string note = Named(poor) + " has " + std::to_string(spare);
        jobs.Start({3, {transport}, note}, [&](Rank& me) {
          // A rank needs three descriptors to say anything. Without them it is just missing.
          const bool is_mute = poor != 0 && spare < 3;
          if (is_mute) setenv("HCCL_TIMEOUT", "1s", 1);
          me.Id();
          me.Barrier();
          if (me.rank == poor) LeaveSpareDescriptors(spare);
          me.Barrier();
          hcclResult_t result = me.TryJoin();
          if (result == hcclSuccess) result = me.Sum();
          if (spare == kPlenty) {
            EXPECT_TRUE(Ok(result));
          } else if (me.rank != poor && is_mute) {
            EXPECT_TRUE(Failed(result, hcclTimeout, {"missing: rank 2"}));
          } else if (result != hcclSuccess || spare < 3) {
            // Nor can a rendezvous tell callers whom it cannot accept.
            EXPECT_TRUE(Failed(result, result, {"ulimit -n"}) ||
                        (poor == 0 && me.rank != 0 && Failed(result, result, {"the rendezvous"})))
                << hcclGetLastError(nullptr);
          }
          me.Barrier();
        });
      }
    }
  }
}

}  // namespace
}  // namespace hccl::failure
