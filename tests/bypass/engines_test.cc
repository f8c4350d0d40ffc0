// Large calls that several engines share.
#include <bit>
#include <cstring>

#include "bypass/support.h"
#include "ir/share.h"
#include "topology/machine.h"

namespace hccl::test {
namespace {

// So many floats give each of the engines a share.
size_t CountFor(int engines) {
  const size_t share = LeastShareBytes(LocalAffinity()->core_cache_bytes);
  return (engines - 1) * std::bit_ceil(share) / sizeof(float) + 40'003;
}

hcclCounters_t CountersOf(const Rank& self) {
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  EXPECT_HCCL_OK(hcclCommGetCounters(self.comm, HCCL_ALL_PEERS, &counters));
  return counters;
}

class SharedCalls : public BypassTest {
 protected:
  static void RunWith(int engines, int ranks, const std::function<void(Rank&)>& body,
                      Variables more = {}) {
    more.emplace_back("HCCL_ENGINES", std::to_string(engines));
    Run(ranks, body, more);
  }
};

TEST_P(SharedCalls, AreRightOfEveryKindBlockingOnAStreamAndInAGraph) {
  constexpr int kRanks = 3;
  std::mt19937_64 random = SeededRandom();
  std::vector<Trial> trials;
  for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
    Call call = RandomCall(static_cast<Kind>(kind), kRanks, 8, random);
    call.count = CountFor(2) * sizeof(float) / SizeOf(call.type);
    call.allocated = random();
    trials.emplace_back(call, kRanks);
  }
  trials.emplace_back(Call{.count = CountFor(2), .op = ReduceOp::kPreMulSum}, kRanks);
  RunWith(2, kRanks, [&](Rank& self) {
    const ScopedStream stream;
    for (size_t i = 0; i < trials.size(); ++i) {
      Part part(trials[i], self.rank);
      // Ranks may differ in whether they block.
      EXPECT_HCCL_OK(
          part.Submit(self.comm, (self.rank + i) % 2 == 0 ? nullptr : hcclStream_t{stream}));
      EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
      EXPECT_TRUE(part.Correct());
      if (i + 1 == trials.size() || (kSanitized && i % 3 != 0)) continue;
      part.Reset();
      hcclGraph_t graph =
          Captured([&](hcclStream_t on) { EXPECT_HCCL_OK(part.Submit(self.comm, on)); });
      EXPECT_HCCL_OK(hcclGraphLaunch(graph, stream));
      EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
      EXPECT_TRUE(part.Correct());
      EXPECT_HCCL_OK(hcclGraphDestroy(graph));
    }
  });
}

// Only ranks 0 and 1 exchange much, so the second engines never need a link to rank 2.
TEST_P(SharedCalls, MayBeginWithAnUnevenAlltoallvInAGraph) {
  constexpr int kRanks = 3;
  RunWith(2, kRanks, [&](Rank& self) {
    std::array<size_t, kRanks> counts{};
    std::array<size_t, kRanks> offsets{};
    for (int peer = 0; peer < kRanks; ++peer) {
      counts[peer] = self.rank + peer == 1 ? CountFor(2) : 3;
      if (peer > 0) offsets[peer] = offsets[peer - 1] + counts[peer - 1];
    }
    const std::vector<int> input(offsets.back() + counts.back(), self.rank);
    std::vector<int> output(input.size(), -1);
    const ScopedStream stream;
    hcclGraph_t graph = Captured([&](hcclStream_t on) {
      EXPECT_HCCL_OK(hcclAlltoAllv(input.data(), counts.data(), offsets.data(), output.data(),
                                   counts.data(), offsets.data(), hcclInt, self.comm, on));
    });
    EXPECT_HCCL_OK(hcclGraphLaunch(graph, stream));
    EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
    for (int peer = 0; peer < kRanks; ++peer) {
      EXPECT_TRUE(AllAre(std::span(output).subspan(offsets[peer], counts[peer]), peer));
    }
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

// The ring's order of addition differs between parts, so any change of the slices would show.
TEST_P(SharedCalls, GiveTheSameBitsAndCountersWithAnyNumberOfEngines) {
  constexpr int kRanks = 3;
  std::vector<float> expected;
  uint64_t expected_bytes = 0;
  for (const int engines : {1, 2, 5, 16}) {
    const auto body = [&](Rank& self) {
      std::vector<float> values(CountFor(16));
      for (size_t i = 0; i < values.size(); i += 61)
        values[i] = 1.0F / static_cast<float>(1 + self.rank + i);
      EXPECT_HCCL_OK(hcclAllReduce(values.data(), values.data(), values.size(), hcclFloat, hcclSum,
                                   self.comm, nullptr));
      if (self.rank != 1) return;
      EXPECT_EQ(CountersOf(self).operations, 1);
      if (engines == 1) {
        expected = values;
        expected_bytes = CountersOf(self).bytesSent;
      }
      EXPECT_EQ(std::memcmp(values.data(), expected.data(), values.size() * sizeof(float)), 0)
          << engines;
      EXPECT_EQ(CountersOf(self).bytesSent, expected_bytes);
    };
    RunWith(engines, kRanks, body, {{"HCCL_ALGO", "ring"}});
  }
}

TEST_P(SharedCalls, MatchManyTagsInAnyOrderAndFromAnyPeer) {
  constexpr int kTags = 3;
  RunWith(5, 2, [&](Rank& self) {
    std::vector<std::vector<int>> values(kTags, std::vector<int>(CountFor(3), -1));
    EXPECT_HCCL_OK(hcclGroupStart());
    for (int i = 0; i < kTags; ++i) {
      const int tag = self.rank == 0 ? i : kTags - 1 - i;
      std::vector<int>& each = values[tag];
      if (self.rank == 0) std::ranges::fill(each, tag);
      EXPECT_HCCL_OK(
          self.rank == 0
              ? hcclSendTagged(each.data(), each.size(), hcclInt, 1, tag, self.comm, nullptr)
              : hcclRecvTagged(each.data(), each.size(), hcclInt, tag == 1 ? HCCL_ANY_PEER : 0, tag,
                               nullptr, self.comm, nullptr));
    }
    EXPECT_HCCL_OK(hcclGroupEnd());
    for (int tag = 0; tag < kTags; ++tag) EXPECT_TRUE(AllAre(values[tag], tag));
  });
}

TEST_P(SharedCalls, ThatOnlyOneRankSharesOutAreAMismatch) {
  RunWith(2, 2, [&](Rank& self) {
    std::vector<int> values(self.rank == 0 ? CountFor(2) : 5);
    EXPECT_HCCL_ERROR(Sum(values, self.comm, nullptr), hcclMismatch, "collective #1");
    Abandon(self);
  });
}

TEST_P(SharedCalls, TimeOutAndNameTheRankThatIsMissing) {
  uint64_t has_failed = 0;
  RunWith(5, 2, [&](Rank& self) {
    if (self.rank == 0) {
      std::vector<int> values(CountFor(5));
      EXPECT_HCCL_OK(hcclCommSetTimeout(self.comm, 200));
      EXPECT_HCCL_ERROR(Sum(values, self.comm, nullptr), hcclTimeout, "rank 1");
      Store(has_failed, 1);
    }
    AwaitWord(has_failed, 1);
    Abandon(self);
  });
}
IN_MODES(SharedCalls, "auto", "offload");

}  // namespace
}  // namespace hccl::test
