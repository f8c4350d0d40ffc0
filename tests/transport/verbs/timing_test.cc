// Collectives on the mock's virtual clock. The times are simulated, so they are the same in each
// run.
#include <gtest/gtest.h>

#include "transport/verbs/mock_job.h"

namespace hccl::verbs {
namespace {

constexpr mock::Timing kTiming;

Collective AllGatherOf(size_t block_bytes) {
  return {
      .count = block_bytes, .kind = Kind::kAllGather, .type = DataType::kUint8, .in_place = true};
}

// Returns the nanoseconds that it takes.
double GatherAndCheck(int ranks, const MockJob::Options& options) {
  InstallRanks(ranks, {});
  MockJob job(ProfileOnVerbs(ranks), options);
  const size_t block = options.call.count;
  std::vector<std::byte> expected(ranks * block);
  for (size_t i = 0; i < expected.size(); i += 997) {
    expected[i] = job.memory(static_cast<int>(i / block))[i] = static_cast<std::byte>(1 + i % 251);
  }
  const double ns = job.RunOnClock(kTiming);
  for (int rank = 0; rank < ranks; ++rank) {
    EXPECT_EQ(std::memcmp(job.memory(rank).data(), expected.data(), expected.size()), 0) << rank;
  }
  return ns;
}

double WireNs(size_t bytes) { return static_cast<double>(bytes) * 8 / kTiming.gigabits; }

TEST(SimulatedNic, ASmallMessageArrivesInOneWayAndAReferenceInThree) {
  EXPECT_NEAR(GatherAndCheck(2, {AllGatherOf(8), "direct"}), kTiming.one_way_ns, 10);
  // The sender is done only when the receiver's ack has come back.
  constexpr size_t kBlock = 64 << 10;
  EXPECT_NEAR(GatherAndCheck(2, {AllGatherOf(kBlock), "direct", /*registered=*/true}),
              4 * kTiming.one_way_ns + WireNs(kBlock), 50);
}

TEST(SimulatedNic, ALargeAllgatherOfTwoFillsTheLinkAndCopiesNothing) {
  constexpr size_t kBlock = 16 << 20;
  const double ns = GatherAndCheck(2, {AllGatherOf(kBlock), "", /*registered=*/true});
  EXPECT_GT(WireNs(kBlock) / ns, 0.95);
  EXPECT_LT(WireNs(kBlock) / ns, 4096.0 / (4096 + 82));
  EXPECT_EQ(mock::CountersOf(0).user_read_bytes, kBlock);
}

}  // namespace
}  // namespace hccl::verbs
