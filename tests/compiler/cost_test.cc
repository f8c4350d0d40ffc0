// The costs that are derived from the schedules, against the textbook's closed forms.
#include "compiler/cost.h"

#include <gtest/gtest.h>

#include <bit>
#include <numeric>

namespace hccl {
namespace {

// One switch, on which a byte and a message each take a picosecond.
Fabric UnitSwitch(int ranks) {
  std::vector<int> order(ranks);
  std::iota(order.rbegin(), order.rend(), 0);
  return Fabric::Flat(order, {.bandwidth = 1'000'000'000'000, .latency_ps = 1000, .message_ps = 1});
}

const Algorithm& AlgorithmNamed(Kind kind, std::string_view name) {
  return *std::ranges::find_if(Algorithms(), [&](const Algorithm& algorithm) {
    return algorithm.kind == kind && algorithm.name == name;
  });
}

// Messages and bytes are the most that one rank sends, or receives.
struct ClosedForm {
  const char* name;
  Kind kind;
  int64_t rounds;
  int64_t messages;
  int64_t bytes;
};

// For n ranks and blocks of b bytes.
std::vector<ClosedForm> Textbook(int64_t n, int64_t b) {
  const auto floor_log = static_cast<int64_t>(std::bit_width<uint64_t>(n)) - 1;
  const auto ceil_log = static_cast<int64_t>(std::bit_width<uint64_t>(n - 1));
  // Ranks beyond a power of two send their input to a neighbour, which sends the result back.
  const int64_t extra = ceil_log - floor_log;
  // A chain has both of those messages only if opposite corners of the cube have such neighbours.
  const int64_t extra_rounds = extra + (2 * n > 3 << floor_log ? 1 : 0);
  const int64_t halved = b - (b >> floor_log);
  int64_t set_bits = 0;
  for (uint64_t distance = 0; distance < static_cast<uint64_t>(n); ++distance)
    set_bits += std::popcount(distance);
  return {
      {"oneshot", Kind::kAllReduce, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kAllReduce, 2, 2 * (n - 1), 2 * (b - b / n)},
      {"direct", Kind::kReduceScatter, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kAllGather, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kAllToAll, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kBroadcast, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kReduce, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kGather, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kScatter, 1, n - 1, (n - 1) * b},
      {"direct", Kind::kSendRecv, 1, 1, b},
      {"ring", Kind::kAllReduce, 2 * (n - 1), 2 * (n - 1), 2 * (b - b / n)},
      {"ring", Kind::kReduceScatter, n - 1, n - 1, (n - 1) * b},
      {"ring", Kind::kAllGather, n - 1, n - 1, (n - 1) * b},
      {"ring", Kind::kBroadcast, n - 1, 1, b},
      {"ring", Kind::kReduce, n - 1, 1, b},
      {"biring", Kind::kAllReduce, 2 * (n - 1), 4 * (n - 1), 2 * (b - b / n)},
      {"recursive-doubling", Kind::kAllReduce, floor_log + extra_rounds, ceil_log, ceil_log * b},
      {"halving-doubling", Kind::kAllReduce, 2 * ceil_log, floor_log + ceil_log,
       2 * halved + extra * b},
      {"tree", Kind::kAllReduce, 2 * floor_log, std::min<int64_t>(n, 4),
       std::min<int64_t>(n, 4) * b / 2},
      {"binomial", Kind::kBroadcast, floor_log, ceil_log, ceil_log * b},
      {"binomial", Kind::kReduce, floor_log, ceil_log, ceil_log * b},
      {"bruck", Kind::kAllGather, ceil_log, ceil_log, (n - 1) * b},
      {"bruck", Kind::kAllToAll, ceil_log, ceil_log, set_bits * b},
      {"pairwise", Kind::kAllToAll, n == 2 ? 1 : n, n - 1, (n - 1) * b}};
}

TEST(Cost, IsThatOfTheTextbook) {
  // From 16 ranks on, most ranks of a ring are not read.
  for (const int ranks : {2, 3, 4, 5, 7, 8, 12, 16, 33, 64, 200, 512}) {
    const Fabric fabric = UnitSwitch(ranks);
    const Routes routes(fabric);
    const int64_t count = int64_t{1024} * ranks;
    for (const ClosedForm& form : Textbook(ranks, 4 * count)) {
      SCOPED_TRACE(testing::Message() << form.name << " " << Name(form.kind) << " on " << ranks);
      const Cost cost =
          DeriveCosts(AlgorithmNamed(form.kind, form.name), {.kind = form.kind}, routes).unicast;
      EXPECT_EQ(cost.critical_path.rounds, form.rounds);
      EXPECT_EQ(static_cast<int64_t>(cost.busiest_message_ps), form.messages);
      EXPECT_NEAR(static_cast<double>(Picoseconds(cost.busiest_wire_time, count)),
                  static_cast<double>(form.bytes), 1);
    }
  }
}

TEST(Cost, CountsPartialResultsInTheirOwnTypeAndTheWorkOfARank) {
  const Fabric fabric = UnitSwitch(8);
  const Routes routes(fabric);
  const Cost ring =
      DeriveCosts(AlgorithmNamed(Kind::kAllReduce, "ring"), {.type = DataType::kFloat16}, routes)
          .unicast;
  // For each part: one input, six partial results in float32, and seven results.
  EXPECT_EQ(static_cast<int64_t>(Picoseconds(ring.busiest_wire_time, 8)), 2 + 6 * 4 + 7 * 2);
  EXPECT_EQ(ring.reduced_chunks, 7);
  EXPECT_EQ(ring.copied_chunks, 0);
  EXPECT_EQ(ring.peers, 1);
  const Cost bruck =
      DeriveCosts(AlgorithmNamed(Kind::kAllToAll, "bruck"), {.kind = Kind::kAllToAll}, routes)
          .unicast;
  EXPECT_EQ(bruck.copied_chunks, 3 * 4 + 8);
  EXPECT_EQ(bruck.peers, 3);
}

TEST(Cost, IsDerivedEvenFromAnAlgorithmThatDeadlocks) {
  const Algorithm stuck = {"stuck", Kind::kAllReduce,
                           [](Schedule& s, const Collective&, const Group& group) {
                             s.Receive(group.At(group.me - 1), s.Output());
                             s.Send(group.At(group.me + 1), s.Input());
                           }};
  const Fabric fabric = UnitSwitch(3);
  EXPECT_EQ(DeriveCosts(stuck, {}, Routes(fabric)).unicast.critical_path.rounds, 3);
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
