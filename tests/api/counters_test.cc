// hcclCommGetCounters.
#include <unistd.h>

#include <array>
#include <atomic>
#include <fstream>
#include <thread>

#include "support/ranks.h"
#include "support/scratch_folder.h"

namespace hccl::test {
namespace {

hcclCounters_t CountersOf(const Rank& self, int peer = HCCL_ALL_PEERS) {
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  EXPECT_HCCL_OK(hcclCommGetCounters(self.comm, peer, &counters));
  return counters;
}

// Operations, bytes sent and bytes received.
using Traffic = std::array<uint64_t, 3>;
Traffic TrafficOf(const Rank& self, int peer = HCCL_ALL_PEERS) {
  const hcclCounters_t counters = CountersOf(self, peer);
  return {counters.operations, counters.bytesSent, counters.bytesReceived};
}

TEST(Counters, CountWhatARingMovesOnEachLinkWhetherTracedOrNot) {
  const ScratchFolder folder;
  for (const Variables& settings :
       {Variables{{"HCCL_ALGO", "ring"}},
        Variables{
            {"HCCL_ALGO", "ring"}, {"HCCL_TRANSPORT", "tcp"}, {"HCCL_TRACE", folder.path()}}}) {
    std::array<std::array<Traffic, 3>, 3> seen{};
    RunRanks(3, settings, [&](Rank& self) {
      EXPECT_EQ(TrafficOf(self), Traffic{});
      constexpr size_t kCount = 100003;
      std::vector<int> all(3 * kCount);
      for (int i = 0; i < 2; ++i) {
        ASSERT_HCCL_OK(hcclAllGather(&all[self.rank * kCount], all.data(), kCount, hcclInt32,
                                     self.comm, nullptr));
      }
      EXPECT_EQ(TrafficOf(self), (Traffic{2, 16 * kCount, 16 * kCount}));
      EXPECT_GT(CountersOf(self).worstLatencyNs, 0U);
      EXPECT_EQ(CountersOf(self).retries, 0U);
      for (int peer = 0; peer < 3; ++peer) seen[self.rank][peer] = TrafficOf(self, peer);
    });
    for (int a = 0; a < 3; ++a) {
      for (int b = 0; b < 3; ++b) {
        EXPECT_EQ(seen[a][b][0], a == b ? 0U : 2U);
        EXPECT_EQ(seen[a][b][1], seen[b][a][2]);
      }
    }
  }
  EXPECT_EQ(folder.Files(".hccltrace").size(), 3U);
}

TEST(Counters, CountUnevenBlocks) {
  RunRanks(2, [](Rank& self) {
    const size_t out = self.rank == 0 ? 70001 : 3;
    const size_t in = 70004 - out;
    std::vector<int> send(out);
    std::vector<int> receive(in);
    std::array<size_t, 2> send_counts{};
    std::array<size_t, 2> receive_counts{};
    const std::array<size_t, 2> offsets{};
    send_counts[1 - self.rank] = out;
    receive_counts[1 - self.rank] = in;
    ASSERT_HCCL_OK(hcclAlltoAllv(send.data(), send_counts.data(), offsets.data(), receive.data(),
                                 receive_counts.data(), offsets.data(), hcclInt32, self.comm,
                                 nullptr));
    EXPECT_EQ(TrafficOf(self, 1 - self.rank), (Traffic{1, 4 * out, 4 * in}));
    ASSERT_HCCL_OK(hcclAlltoAllvDynamic(send.data(), out, send_counts.data(), nullptr,
                                        receive.data(), in, receive_counts.data(), hcclInt32,
                                        self.comm, nullptr));
    EXPECT_EQ(TrafficOf(self, 1 - self.rank), (Traffic{2, 8 * out + 8, 8 * in + 8}));
  });
}

// The third field of a thread's stat is its state, and S means that it sleeps.
bool Sleeps(pid_t thread) {
  std::string stat;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), stat);
  return stat.find(") S ") != std::string::npos;
}

TEST(Counters, TimeASmallOperationThatWaits) {
  std::atomic<pid_t> receiver = 0;
  RunRanks(3, [&](Rank& self) {
    int value = 0;
    if (self.rank == 0) {
      receiver = gettid();
      ASSERT_HCCL_OK(
          hcclRecvTagged(&value, 1, hcclInt32, HCCL_ANY_PEER, 7, nullptr, self.comm, nullptr));
      EXPECT_EQ(TrafficOf(self, 1), (Traffic{1, 0, 4}));
      EXPECT_GT(CountersOf(self, 1).worstLatencyNs, 1'000'000U);
      EXPECT_EQ(CountersOf(self).worstLatencyNs, CountersOf(self, 1).worstLatencyNs);
      EXPECT_EQ(CountersOf(self, 2).worstLatencyNs, 0U);
    } else if (self.rank == 1) {
      // The message is sent once the receiver has been seen asleep in its call for over 1 ms.
      for (int in_a_row = 0; in_a_row < 10; in_a_row = Sleeps(receiver) ? in_a_row + 1 : 0) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      ASSERT_HCCL_OK(hcclSendTagged(&value, 1, hcclInt32, 0, 7, self.comm, nullptr));
      EXPECT_EQ(TrafficOf(self, 0), (Traffic{1, 4, 0}));
    }
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
  });
}

TEST(Counters, IncludeOneSidedOperations) {
  RunRanks(2, [](Rank& self) {
    std::vector<char> memory(2000);
    hcclWindow_t window = nullptr;
    ASSERT_HCCL_OK(hcclCommWindowRegister(self.comm, memory.data(), 1000, &window, 0));
    if (self.rank == 0) {
      const Traffic before = TrafficOf(self, 1);
      const uint64_t operations = CountersOf(self).operations;
      ASSERT_HCCL_OK(hcclPut(&memory[1000], 1000, hcclInt8, 1, window, 0, self.comm, nullptr));
      ASSERT_HCCL_OK(hcclGet(&memory[1000], 300, hcclInt8, 1, window, 0, self.comm, nullptr));
      // Each request takes 32 bytes.
      EXPECT_EQ(TrafficOf(self, 1), (Traffic{before[0] + 2, before[1] + 1064, before[2] + 300}));
      EXPECT_EQ(CountersOf(self).operations, operations + 2);
    }
    ASSERT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    ASSERT_HCCL_OK(hcclCommWindowDeregister(self.comm, window));
  });
}

TEST(Counters, RefuseBadArguments) {
  RunRanks(1, [](Rank& self) {
    hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
    EXPECT_HCCL_ERROR(hcclCommGetCounters(self.comm, 1, &counters), hcclInvalidArgument,
                      "the peer is 1");
    EXPECT_HCCL_ERROR(hcclCommGetCounters(self.comm, 0, nullptr), hcclInvalidArgument, "NULL");
    counters = {};
    EXPECT_HCCL_ERROR(hcclCommGetCounters(self.comm, 0, &counters), hcclInvalidArgument,
                      "HCCL_COUNTERS_INITIALIZER");
  });
}

}  // namespace
}  // namespace hccl::test
