// Collectives on the mock's virtual clock. The times are simulated, so they are the same in each
// run.
#include <gtest/gtest.h>

#include "comm/negotiation.h"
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

TEST(SimulatedNic, ARingAllgatherFillsTheLinkAndCopiesNothing) {
  constexpr int kRanks = 6;
  constexpr size_t kBlock = 6 << 20;
  const double ns = GatherAndCheck(kRanks, {AllGatherOf(kBlock), "ring", /*registered=*/true});
  EXPECT_GT(WireNs((kRanks - 1) * kBlock) / ns, 0.95);
  EXPECT_LT(WireNs((kRanks - 1) * kBlock) / ns, 4096.0 / (4096 + 82));
  EXPECT_EQ(mock::CountersOf(0).buffered_bytes, 0U);
}

TEST(SimulatedNic, RegisteredDataReachesAReceiverThatWasFirstInOneWay) {
  constexpr size_t kBytes = 64 << 10;
  constexpr double kLateNs = 50'000;
  InstallRanks(2, {});
  const Collective call = {
      .count = kBytes, .kind = Kind::kBroadcast, .type = DataType::kUint8, .in_place = true};
  MockJob job(ProfileOnVerbs(2), {.call = call, .registered = true});
  job.memory(0).back() = std::byte{7};
  job.RunOnClock(kTiming, kLateNs);
  EXPECT_NEAR(job.done_at_ns(1) - kLateNs, kTiming.one_way_ns + WireNs(kBytes), 50);
  EXPECT_EQ(job.memory(1).back(), std::byte{7});
  EXPECT_EQ(mock::CountersOf(1).buffered_bytes, 0U);
}

// Any CPU copies the block in more than the short round trip, and in less than the long one.
TEST(SimulatedNic, ZeroCopyBeginsAtASizeThatFollowsTheRoundTrip) {
  constexpr size_t kBlock = 128 << 10;
  for (const double one_way_ns : {100.0, 5e6}) {
    InstallRanks(2, {});
    MockJob job(ProfileOnVerbs(2), {AllGatherOf(kBlock), "direct", /*registered=*/true});
    job.RunOnClock({.one_way_ns = one_way_ns});
    EXPECT_EQ(mock::CountersOf(0).buffered_bytes, 0U);
    job.RunOnClock({.one_way_ns = one_way_ns});
    EXPECT_EQ(mock::CountersOf(0).buffered_bytes, one_way_ns > 100 ? kBlock : 0);
  }
}

TEST(SimulatedNic, AllreduceRegistersNothingOnceItsLinksAreMade) {
  for (const uint64_t count : {1 << 4, 1 << 12, 1 << 16, 1 << 22}) {
    InstallRanks(4, {});
    MockJob job(ProfileOnVerbs(4), {{.count = count, .in_place = true}});
    const size_t registrations = mock::CountersOf(0).registrations;
    for (const double late_ns : {0.0, 1e6, 0.0}) job.RunOnClock(kTiming, late_ns);
    EXPECT_EQ(mock::CountersOf(0).registrations, registrations) << count;
  }
}

TEST(ManyPeers, ALateRankOfAnAlltoallOf128HasRoomForEveryMessage) {
  const Profile profile = ProfileOnVerbs(128);
  for (const size_t bytes : {size_t{64}, profile.target.slot_bytes}) {
    MockHub hub(profile, 127, {});
    hub.SendToHub(bytes);
    EXPECT_GE(mock::CountersOf(1).sends, 127U * profile.target.slots);
    EXPECT_EQ(mock::CountersOf(1).not_ready, 0U);
  }
}

// Well before this many peers, every budget is spent.
TEST(ManyPeers, WithEightNicsPinUnder64MiBAndRegisterNothingForTheirFrames) {
  Profile profile = ProfileOnVerbs(1024);
  WidenFor(8 * int64_t{50'000'000'000}, profile.target);
  MockHub hub(profile, 64, {.ports = 8});
  const size_t registrations = mock::CountersOf(0).registrations;
  hub.Exchange(16 << 10);
  EXPECT_EQ(mock::CountersOf(0).registrations, registrations);
  EXPECT_LT(mock::CountersOf(0).pinned_bytes, 64U << 20);
}

}  // namespace
}  // namespace hccl::verbs
