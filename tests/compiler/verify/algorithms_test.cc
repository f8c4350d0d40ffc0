// Every algorithm passes, on scenarios that cover what they claim to.
#include <gmock/gmock.h>

#include <set>

#include "compiler/verify/scenario.h"
#include "compiler/verify/verify.h"

namespace hccl {
namespace {

using testing::ElementsAre;
using testing::IsSupersetOf;

std::string NameOf(const Algorithm& algorithm) {
  return absl::StrFormat("%s by %s", Name(algorithm.kind), algorithm.name);
}

TEST(Algorithms, AreProvedAt1To33Ranks) {
  for (const Algorithm& algorithm : Algorithms()) {
    for (int ranks = 1; ranks <= 33; ++ranks) {
      // Those that follow a network take much longer, and larger ones add few new shapes.
      if (algorithm.suits != Suits::kAny && ranks > 18 && ranks != 27) continue;
      const StatusOr<Proof> proved = VerifyAlgorithm(algorithm, ranks);
      ASSERT_TRUE(proved.ok()) << proved.status().message();
      EXPECT_GT(proved->calls, 0);
    }
  }
}

TEST(Algorithms, AllFailWithAWrongChunk) {
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind == Kind::kBarrier) continue;  // It has no data.
    EXPECT_FALSE(VerifyAlgorithm(algorithm, 5, {Fault::kWrongChunk}).ok()) << NameOf(algorithm);
  }
}

TEST(Scenarios, CompileToTheIterationsThatTheyName) {
  constexpr int kRanks = 7;
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind == Kind::kBarrier || algorithm.kind == Kind::kAllToAllV) continue;
    SCOPED_TRACE(NameOf(algorithm));
    std::set<Length> lengths;
    for (const Scenario& scenario : ScenariosFor(algorithm.kind, kRanks)) {
      const Plan plan = CompileJob(algorithm, kRanks, scenario).value().plans[0];
      const Slicing& slicing = plan.slicing;
      lengths.insert(scenario.length);
      if (scenario.length == Length::kShortTail) {
        EXPECT_EQ(slicing.iterations, 2 * slicing.window + 1);
        EXPECT_LT(plan.call.count, slicing.iterations * slicing.parts * slicing.slice);
      } else {
        EXPECT_EQ(slicing.iterations, scenario.length == Length::kOneBatch ? slicing.window : 1);
      }
      EXPECT_EQ(plan.call.count == 0, scenario.length == Length::kEmpty);
      EXPECT_EQ(plan.call.count < kRanks, scenario.length <= Length::kTiny);
    }
    EXPECT_EQ(lengths.size(), 5);
  }
}

TEST(Scenarios, CoverEachCombinationThatShapesEntries) {
  std::set<std::pair<ReduceOp, Placement>> shapes;
  std::set<std::pair<int, bool>> roots_and_orders;
  for (const Scenario& scenario : ScenariosFor(Kind::kReduce, 9)) {
    roots_and_orders.emplace(scenario.root, scenario.shuffled);
    if (scenario.length != Length::kShortTail) continue;
    shapes.emplace(scenario.op, scenario.placement);
  }
  EXPECT_EQ(shapes.size(), 3 * 3);
  EXPECT_EQ(roots_and_orders.size(), 5 * 2);
}

TEST(Scenarios, SkewAllToAllV) {
  const auto algorithm =
      std::find_if(Algorithms().begin(), Algorithms().end(),
                   [](const Algorithm& a) { return a.kind == Kind::kAllToAllV; });
  const Job job = CompileJob(*algorithm, 6, {.length = Length::kShortTail}).value();
  const Slicing& slicing = job.plans[0].slicing;
  std::set<uint64_t> counts;
  std::set<uint64_t> iterations;
  std::set<bool> symmetric;
  for (int from = 0; from < job.ranks(); ++from) {
    for (int to = 0; to < job.ranks(); ++to) {
      counts.insert(job.counts[from][to]);
      iterations.insert(slicing.IterationsFor(job.counts[from][to]));
      symmetric.insert(job.counts[from][to] == job.counts[to][from]);
    }
  }
  EXPECT_THAT(counts, IsSupersetOf({0, 1}));
  EXPECT_THAT(iterations, IsSupersetOf({1U, 2 * slicing.window + 1}));
  EXPECT_THAT(symmetric, ElementsAre(false, true));
}

}  // namespace
}  // namespace hccl
