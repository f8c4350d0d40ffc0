// Ranks choose an algorithm by its closed-form cost, so that must be what its schedules really do.
#include <gtest/gtest.h>

#include <numeric>

#include "algos/algorithm.h"

namespace hccl {
namespace {

// What the busiest rank sends or receives, in blocks of `bytes`.
Cost Measure(const Algorithm& algorithm, int ranks, int64_t bytes) {
  std::vector<int> order(ranks);
  std::iota(order.rbegin(), order.rend(), 0);
  Cost most;
  for (int me = 0; me < ranks; ++me) {
    const Group group = {order, me};
    Collective call = {.root = ranks / 3, .kind = algorithm.kind};
    if (call.kind == Kind::kSendRecv && ranks > 1) {
      call.to = group.At(me + 1);
      call.from = group.At(me - 1);
    }
    Schedule schedule;
    algorithm.build(schedule, call, group);
    EXPECT_EQ(bytes % schedule.parts(), 0);
    for (const auto side : {&Step::sources, &Step::destinations}) {
      Cost mine;
      for (const Step& step : schedule.steps()) {
        for (const Chunks& chunks : step.*side) {
          if (chunks.space != Space::kLane) continue;
          ++mine.messages;
          mine.bytes += chunks.size() * bytes / schedule.parts();
          if (chunks.content == Content::kPartial)
            mine.partial_bytes += chunks.size() * bytes / schedule.parts();
          most.widest = std::max<int64_t>(most.widest, chunks.size());
        }
      }
      most.messages = std::max(most.messages, mine.messages);
      most.partial_bytes = std::max(most.partial_bytes, mine.partial_bytes);
      most.bytes = std::max(most.bytes, mine.bytes);
    }
  }
  return most;
}

TEST(Cost, IsExactlyThatOfTheBusiestRank) {
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.cost == nullptr) continue;  // The simulator's tests count their bytes.
    for (int ranks = 2; ranks <= 33; ++ranks) {
      SCOPED_TRACE(testing::Message()
                   << algorithm.name << " " << Name(algorithm.kind) << " on " << ranks);
      const int64_t bytes = int64_t{64} * ranks;
      const Cost stated = algorithm.cost(ranks, bytes);
      const Cost measured = Measure(algorithm, ranks, bytes);
      EXPECT_EQ(stated.messages, measured.messages);
      EXPECT_EQ(stated.bytes, measured.bytes);
      if (Reduces(algorithm.kind)) {
        EXPECT_EQ(stated.partial_bytes, measured.partial_bytes);
      }
      // The widest message only sizes slices, so a bound will do.
      EXPECT_GE(stated.widest, measured.widest);
      EXPECT_LE(stated.widest, measured.widest * 3 / 2);
      EXPECT_GE(stated.rounds, 1);
    }
  }
}

TEST(Cost, OneRankSendsNothing) {
  for (const Algorithm& algorithm : Algorithms()) {
    EXPECT_EQ(Measure(algorithm, 1, 64).messages, 0) << algorithm.name;
  }
}

TEST(Algorithms, EachCollectiveHasOneAndEachReductionOneInRankOrder) {
  for (size_t index = 0; index < kKindNames.size(); ++index) {
    const auto kind = static_cast<Kind>(index);
    const auto serves = [&](const Algorithm& algorithm) {
      return algorithm.kind == kind && (algorithm.folds_in_rank_order || !Reduces(kind));
    };
    EXPECT_TRUE(std::any_of(Algorithms().begin(), Algorithms().end(), serves)) << Name(kind);
  }
}

}  // namespace
}  // namespace hccl
