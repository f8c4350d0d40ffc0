// The executor alone. One thread advances all ranks, in an order that a seed gives.
#include "offload/executor.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "offload/local_job.h"

namespace hccl {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

class ExecutorTest : public testing::Test {
 protected:
  static constexpr int kRanks = 3;
  static constexpr int32_t kUnwritten = -1;
  using Plans = std::array<std::shared_ptr<const PreparedPlan>, kRanks>;

  struct Rank {
    explicit Rank(int rank)
        : links(MakeLinks(rank, kRanks, [this](int peer) { wanted.push_back(peer); })) {}

    std::vector<int> wanted;
    std::unique_ptr<LinkSet> links;
    Recorder recorder{kRanks};
    Executor executor{*links, recorder};
    std::vector<int32_t> input;
    std::vector<int32_t> output;
  };

  ExecutorTest() {
    for (int rank = 0; rank < kRanks; ++rank) ranks_.emplace_back(rank);
  }

  void ConnectAll() {
    for (int a = 0; a < kRanks; ++a) {
      for (int b = a + 1; b < kRanks; ++b) Connect(*ranks_[a].links, a, *ranks_[b].links, b);
    }
  }

  static Plans PlansFor(absl::string_view name, uint64_t count) {
    const auto algorithm = std::ranges::find_if(Algorithms(), [&](const Algorithm& each) {
      return each.kind == Kind::kAllReduce && each.name == name;
    });
    HCCL_CHECK(algorithm != Algorithms().end());
    Plans plans;
    for (int rank = 0; rank < kRanks; ++rank) {
      plans[rank] = PlanFor(SumOf(count), rank, kRanks, &*algorithm);
    }
    return plans;
  }

  // Rank r gives (r + 1) * (i + number) as element i. The output has one element to spare.
  void Start(int rank, const Plans& plans, uint64_t count, uint32_t number) {
    Rank& me = ranks_[rank];
    me.input = std::vector<int32_t>(count);
    me.output = std::vector<int32_t>(count + 1, kUnwritten);
    for (uint64_t i = 0; i < count; ++i) {
      me.input[i] = static_cast<int32_t>((rank + 1) * (i + number));
    }
    me.executor.Load(LaunchFor(plans[rank], count, BytesIn(me.input), BytesIn(me.output), number));
  }

  Progress Advance(int rank) {
    const Progress outcome = ranks_[rank].executor.Advance(false);
    ranks_[rank].links->Flush();
    return outcome;
  }

  void FinishAndCheck(uint64_t count, uint32_t number) {
    std::array<bool, kRanks> done{};
    for (int passes = 0; std::ranges::count(done, false) > 0; ++passes) {
      ASSERT_LT(passes, 100'000) << "the ranks wait for each other";
      const auto rank = static_cast<int>(random_() % kRanks);
      done[rank] = done[rank] || Advance(rank) == Progress::kDone;
    }
    std::vector<int32_t> expected(count + 1, kUnwritten);
    for (uint64_t i = 0; i < count; ++i) expected[i] = static_cast<int32_t>(6 * (i + number));
    for (const Rank& each : ranks_) ASSERT_EQ(each.output, expected);
  }

  std::deque<Rank> ranks_;
  std::mt19937 random_{1};
};

// It keeps two bound plans, so these both reuse and replace them.
TEST_F(ExecutorTest, RunsAnyCountOfASizeClassInAnyOrderOfPlans) {
  ConnectAll();
  std::vector<Plans> all;
  for (const char* name : {"ring", "tree", "direct", "oneshot"}) {
    for (const uint64_t count : {2, 72, 2048}) all.push_back(PlansFor(name, count));
  }
  size_t chosen = 0;
  for (uint32_t number = 1; number <= 400; ++number) {
    if (random_() % 3 == 0) chosen = random_() % all.size();
    const Plans& plans = all[chosen];
    const uint64_t largest = plans[0]->call.count;
    const uint64_t count = largest - (random_() % 2) * (random_() % ((largest + 15) / 16));
    SCOPED_TRACE(testing::Message() << plans[0]->algorithm << " of " << count);
    ASSERT_EQ(SizeClassOf(count), largest);
    for (int rank = 0; rank < kRanks; ++rank) Start(rank, plans, count, number);
    ASSERT_NO_FATAL_FAILURE(FinishAndCheck(count, number));
  }
}

TEST_F(ExecutorTest, AsksForAllItsLinksAtOnceAndGoesOnWhenTheyStart) {
  const Plans plans = PlansFor("oneshot", 4);
  for (int rank = 0; rank < kRanks; ++rank) Start(rank, plans, 4, 1);
  for (int pass = 0; pass < 2; ++pass) EXPECT_EQ(Advance(0), Progress::kBlocked);
  EXPECT_THAT(ranks_[0].wanted, UnorderedElementsAre(1, 2));
  EXPECT_FALSE(ranks_[0].executor.HasMovedData());
  ConnectAll();
  FinishAndCheck(4, 1);
}

TEST_F(ExecutorTest, NamesThePeerAndTheEntryThatItWaitsFor) {
  ConnectAll();
  const Plans plans = PlansFor("ring", 30);
  Start(0, plans, 30, 1);
  EXPECT_EQ(Advance(0), Progress::kMoved);
  EXPECT_EQ(Advance(0), Progress::kBlocked);
  const Executor& executor = ranks_[0].executor;
  EXPECT_THAT(executor.AwaitedPeers(), ElementsAre(2));
  EXPECT_EQ(executor.Position(), "entry #1 RECV_REDUCE_SEND, iteration 1 of 1");
  EXPECT_TRUE(executor.HasMovedData());
}

// The two counts share a plan, and their first frames even have the same size.
TEST_F(ExecutorTest, LeavesAFrameOfAnotherCountUnread) {
  ConnectAll();
  const Plans plans = PlansFor("ring", 72);
  Start(0, plans, 72, 1);
  Start(2, plans, 71, 1);
  Advance(2);
  Advance(0);
  const Executor::UnexpectedFrame frame =
      ranks_[0].executor.unexpected().value_or(Executor::UnexpectedFrame{kNoRank});
  EXPECT_EQ(frame.peer, 2);
  EXPECT_EQ(frame.expected.count, 72);
  EXPECT_EQ(frame.found.count, 71);
  EXPECT_TRUE(ranks_[0].links->HasFrame(2, kCollectiveRoute));
  EXPECT_THAT(ranks_[0].output, testing::Each(kUnwritten));
}

}  // namespace
}  // namespace hccl
