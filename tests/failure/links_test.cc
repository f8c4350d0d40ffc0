// Which links are made, and who is let in.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "failure/jobs.h"
#include "failure/probes.h"

namespace hccl::failure {
namespace {

constexpr size_t kBlock = 16384;

// An alltoall, after which a TCP link stands out from the control connections by what it carried.
void ExchangeWithAll(Rank& me) {
  std::vector<int32_t> sent;
  std::vector<int32_t> expected;
  for (int peer = 0; peer < me.ranks; ++peer) {
    sent.insert(sent.end(), kBlock, 100 * me.rank + peer);
    expected.insert(expected.end(), kBlock, 100 * peer + me.rank);
  }
  std::vector<int32_t> received(sent.size());
  EXPECT_TRUE(Ok(me.Finish(
      hcclAlltoAll(sent.data(), received.data(), kBlock, hcclInt32, me.comm, me.stream))));
  EXPECT_TRUE(received == expected);
}

// The links are counted before the large allreduce, which maps multicast buffers too, and may bring
// up the links of further engines.
void ExpectLinks(Rank& me, int shm, int tcp) {
  ExchangeWithAll(me);
  EXPECT_EQ(SharedSegments(), shm);
  EXPECT_EQ(BusyTcpSockets(kBlock), tcp);
  me.Barrier();
  EXPECT_TRUE(Ok(me.Sum(kLarge / 4)));
  me.Barrier();
}

TEST(Links, ConnectOnFirstUse) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({8, way}, [&](Rank& me) {
      const bool shm = std::string(way.transport) == "shm";
      me.Join();
      const size_t unlinked = Descriptors().size();
      EXPECT_EQ(SharedSegments(), 0);
      me.Barrier();

      std::vector<int32_t> values(kBlock);
      if (me.rank == 2 || me.rank == 5) {
        EXPECT_TRUE(Ok(me.Finish(
            me.rank == 2 ? hcclSend(values.data(), kBlock, hcclInt32, 5, me.comm, me.stream)
                         : hcclRecv(values.data(), kBlock, hcclInt32, 2, me.comm, me.stream))));
      }
      me.Barrier();
      EXPECT_EQ(SharedSegments(), shm && (me.rank == 2 || me.rank == 5));
      me.Barrier();

      ExpectLinks(me, shm ? 7 : 0, shm ? 0 : 7);
      // The engine may have opened a descriptor to sleep on since, and the rendezvous closed one.
      EXPECT_GE(Descriptors().size() + 2, unlinked + 7);
      me.Barrier();
    });
  }
}

TEST(Links, MixByEachRanksSetting) {
  Jobs jobs;
  for (const Way& way : AllWays()) {
    if (std::string(way.transport) != "tcp") continue;
    jobs.Start({4, way}, [](Rank& me) {
      if (me.rank != 1) setenv("HCCL_TRANSPORT", "shm,tcp", 1);
      me.Join();
      me.rank == 1 ? ExpectLinks(me, 0, 3) : ExpectLinks(me, 2, 1);
    });
  }
}

// Has the kernel refuse a system call to all threads, as a container's profile may, where the
// argument has all of these bits.
void Forbid(uint32_t call, uint32_t argument = 0, uint32_t bits = 0) {
  std::array<sock_filter, 7> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4),
       BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
                static_cast<uint32_t>(offsetof(seccomp_data, args)) + 8 * argument),
       BPF_STMT(BPF_ALU | BPF_AND | BPF_K, bits), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, bits, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program = {static_cast<uint16_t>(filter.size()), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program), 0);
}

int Occurrences(const std::string& text, const std::string& phrase) {
  int count = 0;
  for (size_t at = 0; (at = text.find(phrase, at)) != std::string::npos; ++at) ++count;
  return count;
}

// In an alltoall, all ranks dial each other at once.
TEST(Links, FallBackWhereSharedMemoryIsRefused) {
  Jobs jobs;
  for (const char* mode : {"auto", "host", "offload"}) {
    jobs.Start({3, {"shm,tcp", mode}}, [](Rank& me) {
      setenv("HCCL_DEBUG", "warn", 1);
      Forbid(SYS_memfd_create);
      testing::internal::CaptureStderr();
      me.Join();
      ExpectLinks(me, 0, 2);
      const std::string log = testing::internal::GetCapturedStderr();
      EXPECT_EQ(Occurrences(log, "warning"), 2 - me.rank) << log;
      EXPECT_EQ(Occurrences(log, "fall back to tcp, because shm failed on rank"), 2 - me.rank);
      EXPECT_GE(Occurrences(log, "cannot create shared memory"), 2 - me.rank);
    });
  }
  jobs.Start({2, {"shm"}}, [](Rank& me) {
    Forbid(SYS_memfd_create);
    me.Join();
    EXPECT_NE(me.Sum(), hcclSuccess);
    EXPECT_GT(Occurrences(hcclGetLastError(me.comm), "cannot create shared memory"), 0);
  });
}

// Only the sender dials. The other rank may not map the memory that it is passed.
TEST(Links, FallBackWhereOnlyTheAnswererFails) {
  Jobs jobs;
  for (const int sender : {0, 1}) {
    jobs.Start({2, {"shm,tcp", "host"}}, [&](Rank& me) {
      if (me.rank != sender) Forbid(SYS_mmap, /*argument=*/3, MAP_SHARED);
      me.Join();
      std::vector<int32_t> values(kLarge, me.rank == sender ? 7 : 0);
      EXPECT_TRUE(Ok(me.rank == sender
                         ? hcclSend(values.data(), kLarge, hcclInt32, 1 - sender, me.comm, nullptr)
                         : hcclRecv(values.data(), kLarge, hcclInt32, sender, me.comm, nullptr)));
      EXPECT_TRUE(values == std::vector<int32_t>(kLarge, 7));
      ExpectLinks(me, 0, 1);
    });
  }
}

TEST(Links, FallBackWhereUnixSocketsAreRefused) {
  Jobs().Start({3, {"shm,tcp"}}, [](Rank& me) {
    me.Join();
    Forbid(SYS_socket, /*argument=*/0, AF_UNIX);
    me.Barrier();
    ExpectLinks(me, 0, 2);
  });
}

TEST(Links, ToARankThatHasLeftFailWithoutAFallback) {
  Jobs().Start({2, {"shm,tcp"}}, [](Rank& me) {
    setenv("HCCL_TIMEOUT", "1h", 1);
    setenv("HCCL_DEBUG", "warn", 1);
    me.Join();
    if (me.rank == 1) return me.Leave();
    me.AwaitEndOf(1);
    testing::internal::CaptureStderr();
    EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {"rank 1 has left"}));
    EXPECT_EQ(Occurrences(testing::internal::GetCapturedStderr(), "fall back"), 0);
  });
}

TEST(Links, MixAcrossHosts) {
  if (!TwoHosts::ArePossible()) {
    GTEST_SKIP() << "this user may not make network namespaces joined by a veth pair";
  }
  Jobs().Start({1}, [](Rank& /*maker*/) {
    const TwoHosts hosts;
    Jobs jobs;
    for (const bool on_stream : {false, true}) {
      jobs.Start({5, {"shm,tcp", "auto", on_stream}}, [&](Rank& me) {
        hosts.MoveInto(me.rank % 2);
        me.Join();
        me.rank % 2 == 0 ? ExpectLinks(me, 2, 2) : ExpectLinks(me, 1, 3);
        if (me.rank == 3) me.Die();
        EXPECT_TRUE(Failed(me.Sum(), hcclRemoteError, {"rank 3 died"}));
      });
    }
    jobs.Start({2, {"shm"}}, [&](Rank& me) {
      hosts.MoveInto(me.rank % 2);
      EXPECT_TRUE(Failed(me.TryJoin(), hcclInvalidUsage, {"different hosts", "HCCL_TRANSPORT"}));
    });
  });
}

// Runs two ranks on two hosts, and expects the lower one to warn once with all of `phrases`.
void ExpectTcpBetweenHosts(const std::vector<std::pair<const char*, const char*>>& variables,
                           const std::vector<std::string>& phrases) {
  Jobs().Start({1}, [&](Rank& /*maker*/) {
    const TwoHosts hosts;
    Jobs().Start({2, {""}}, [&](Rank& me) {
      hosts.MoveInto(me.rank);
      setenv("HCCL_DEBUG", "warn", 1);
      for (const auto& [name, value] : variables) setenv(name, value, 1);
      testing::internal::CaptureStderr();
      me.Join();
      ExpectLinks(me, 0, 1);
      const std::string log = testing::internal::GetCapturedStderr();
      if (me.rank != 0) return;
      EXPECT_EQ(Occurrences(log, "warning"), 1) << log;
      for (const std::string& phrase : phrases) EXPECT_GT(Occurrences(log, phrase), 0) << log;
    });
  });
}

TEST(Links, WarnOfTcpWhereRdmaWasExpected) {
  if (!TwoHosts::ArePossible()) {
    GTEST_SKIP() << "this user may not make network namespaces joined by a veth pair";
  }
  ExpectTcpBetweenHosts({{"HCCL_IB_HCA", "=absent"}}, {"falls back to tcp", "verbs is unusable"});
  ExpectTcpBetweenHosts({{"HCCL_IB_HCA", "=absent"}, {"HCCL_TRANSPORT", "verbs,tcp"}},
                        {"verbs is unusable"});
}

#if __has_include(<rdma/fabric.h>)
TEST(Links, FallBackFromAProviderThatCannotBeUsed) {
  if (!TwoHosts::ArePossible()) {
    GTEST_SKIP() << "this user may not make network namespaces joined by a veth pair";
  }
  ExpectTcpBetweenHosts({{"FI_PROVIDER", "absent"}, {"NCCL_IB_DISABLE", "1"}},
                        {"ofi is unusable", "FI_PROVIDER=absent"});
  // It opens on each host's loopback, from which it cannot reach the other.
  ExpectTcpBetweenHosts({{"FI_PROVIDER", "tcp"},
                         {"FI_TCP_IFACE", "lo"},
                         {"NCCL_IB_DISABLE", "1"},
                         {"HCCL_LINK_TIMEOUT", "1s"}},
                        {"fall back to tcp, because ofi failed"});
}
#endif

TEST(Links, DoNotNeedRoomInDevShm) {
  if (!Shell("unshare -Urm mount -t tmpfs none /dev/shm")) {
    GTEST_SKIP() << "this user may not make mount namespaces";
  }
  Jobs().Start({3}, [](Rank& me) {
    ASSERT_TRUE(Unshare(CLONE_NEWNS));
    ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    ASSERT_EQ(mount("none", "/dev/shm", "tmpfs", 0, "size=4k"), 0);
    me.Join();
    ExpectLinks(me, 2, 0);
    EXPECT_TRUE(Shell("test -z \"$(ls -A /dev/shm)\""));
  });
}

// Connections to this rank's own listeners that do not have the token.
class Strangers {
 public:
  void Visit(const std::vector<Endpoint>& listeners, int silent_ones) {
    for (const Endpoint& listener : listeners) {
      for (int i = 0; i < silent_ones; ++i) Connect(listener, "");
      Connect(listener, "GET / HTTP/1.0\r\n\r\n");  // Shorter than a token.
      close(Connect(listener, ""));
      for (const std::string& text :
           {std::string("GET /healthz HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n"),
            std::string(64, '\0'), std::string(64, '\xff')}) {
        wrong_.push_back(Connect(listener, text));
      }
    }
  }

  void ExpectWrongOnesDroppedUnanswered() const {
    char byte = 0;
    for (const int fd : wrong_) EXPECT_LE(recv(fd, &byte, 1, 0), 0);
  }

 private:
  static int Connect(const Endpoint& to, const std::string& text) {
    const int fd = socket(to.address.ss_family, SOCK_STREAM, 0);
    EXPECT_EQ(connect(fd, reinterpret_cast<const sockaddr*>(&to.address), to.length), 0);
    send(fd, text.data(), text.size(), MSG_NOSIGNAL);
    return fd;
  }

  std::vector<int> wrong_;
};

// The timeout is shorter than the time for which a silent connection is kept.
TEST(Strangers, AreDroppedAndDelayNobody) {
  Jobs jobs;
  for (const char* transport : {"shm", "tcp"}) {
    for (const int silent_ones : {1, 150}) {
      jobs.Start({3, {transport}}, [&](Rank& me) {
        setenv("HCCL_TIMEOUT", "8s", 1);
        const std::set<int> known = Descriptors();
        Strangers strangers;
        me.Id();
        EXPECT_EQ(Listeners(known).size(), me.rank == 0 ? 1 : 0);
        strangers.Visit(Listeners(known), silent_ones);
        me.Barrier();
        me.Join();
        EXPECT_EQ(Listeners(known).size(), 3);
        strangers.Visit(Listeners(known), silent_ones);
        me.Barrier();
        ExchangeWithAll(me);
        strangers.ExpectWrongOnesDroppedUnanswered();
        EXPECT_TRUE(Ok(me.Sum()));
      });
    }
  }
}

}  // namespace
}  // namespace hccl::failure
