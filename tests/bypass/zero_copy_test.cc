#include <sys/wait.h>
#include <unistd.h>

#include <barrier>

#include "bypass/support.h"

namespace hccl::test {
namespace {

// Peers read in place only the blocks that exceed the first-level cache.
constexpr size_t kBlockBytes = 80 << 10;

class AllocatedMemory : public BypassTest {};

TEST_P(AllocatedMemory, GivesTheSameResultsWhicheverRanksUseIt) {
  std::mt19937_64 random = SeededRandom();
  for (const int ranks : {2, 3, 5}) {
    std::vector<Call> calls;
    for (size_t i = 0; i < (kSanitized ? 1 : 3) * kKindNames.size(); ++i) {
      Call call = RandomCall(static_cast<Kind>(i % kKindNames.size()), ranks, 1 << 20, random);
      if (call.kind != Kind::kBarrier) call.count += ranks * kBlockBytes / SizeOf(call.type);
      call.allocated = i % 2 == 0 ? kEveryRank : random();
      calls.push_back(call);
    }
    RunCalls(ranks, GetParam(), calls);
  }
}

TEST_P(AllocatedMemory, NeverDeliversWhatAnEarlierAllocationHeld) {
  Run(2, [](Rank& self) {
    for (int round = 1; round <= 12; ++round) {
      const Allocation values(2 * kBlockBytes / sizeof(int) + 30000 * (round % 3));
      ASSERT_TRUE(AllAre(values, 0));
      if (round % 4 != 0) std::ranges::fill(values, round);
      ASSERT_HCCL_OK(Sum(values, self.comm, nullptr));
      ASSERT_TRUE(AllAre(values, round % 4 != 0 ? 2 * round : 0));
    }
  });
}

// The peer makes no call until the sender has reused its buffer.
TEST_P(AllocatedMemory, IsFreeOnceASendHasEnded) {
  std::barrier sent(2);
  Run(2, [&](Rank& self) {
    const Allocation values(kBlockBytes / sizeof(int));
    for (const int tag : {0, 3}) {
      if (self.rank == 0) {
        std::ranges::fill(values, 5 + tag);
        ASSERT_HCCL_OK(
            hcclSendTagged(values.data(), values.size(), hcclInt, 1, tag, self.comm, nullptr));
        std::ranges::fill(values, -1);
      }
      sent.arrive_and_wait();
      if (self.rank == 0) continue;
      ASSERT_HCCL_OK(hcclRecvTagged(values.data(), values.size(), hcclInt, 0, tag, nullptr,
                                    self.comm, nullptr));
      EXPECT_TRUE(AllAre(values, 5 + tag));
    }
  });
}

IN_MODES(AllocatedMemory, "auto");

// The kernel allows 65,530 mappings by default.
TEST(Allocations, CanOutnumberAProcesssMappings) {
  RunRanks(1, [](Rank& self) {
    std::vector<std::pair<void*, void*>> blocks(kSanitized ? 2000 : 70000);
    for (auto& [memory, handle] : blocks) {
      ASSERT_HCCL_OK(hcclMemAlloc(&memory, 1));
      ASSERT_HCCL_OK(hcclCommRegister(self.comm, memory, 1, &handle));
    }
    std::ranges::sort(blocks);
    EXPECT_EQ(std::ranges::adjacent_find(blocks, {}, &std::pair<void*, void*>::first),
              blocks.end());
    // Every other one first, which leaves the most gaps.
    for (const size_t first : {0, 1}) {
      for (size_t i = first; i < blocks.size(); i += 2) {
        ASSERT_HCCL_OK(hcclMemFree(blocks[i].first));
        ASSERT_HCCL_OK(hcclCommDeregister(self.comm, blocks[i].second));
      }
    }
  });
}

TEST(Allocations, CanBeReadByAForkedChildThatDoesThemNoHarm) {
  const Allocation kept(5000);
  std::optional<Allocation> freed(5000);
  const std::span<int> once_freed = *freed;
  std::ranges::fill(kept, 1);
  std::ranges::fill(once_freed, 2);
  std::array<int, 2> go{};
  ASSERT_EQ(pipe(go.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    char byte = 0;
    const bool right = read(go[0], &byte, 1) == 1 && AllAre(kept, 1) && AllAre(once_freed, 2);
    std::ranges::fill(kept, 3);
    _exit(right && AllAre(kept, 3) ? 0 : 1);
  }
  freed.reset();
  {
    const Allocation later(5000);
    std::ranges::fill(later, 4);
  }
  EXPECT_EQ(write(go[1], "", 1), 1);
  int status = -1;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(AllAre(kept, 1));
  const Allocation reused(5000);
  EXPECT_EQ(reused.data(), once_freed.data());
  EXPECT_TRUE(AllAre(reused, 0));
  for (const int fd : go) close(fd);
}

}  // namespace
}  // namespace hccl::test
