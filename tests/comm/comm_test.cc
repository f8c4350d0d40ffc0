// What ranks agree on at start-up, and the cache of plans.
#include <gtest/gtest.h>

#include <random>

#include "absl/strings/match.h"
#include "comm/links.h"
#include "comm/negotiation.h"
#include "comm/plan_cache.h"

namespace hccl {
namespace {

constexpr uint8_t kShm = Bit(TransportKind::kShm);
constexpr uint8_t kVerbs = Bit(TransportKind::kVerbs);
constexpr uint8_t kTcp = Bit(TransportKind::kTcp);
constexpr uint8_t kAll = kShm | kVerbs | kTcp;

PeerInfo PeerInfoOf(uint64_t host, uint8_t transports) {
  return {.location = {host, {CpuSet().set()}}, .transports = transports};
}

void ExpectRefusal(const std::vector<PeerInfo>& peer_infos, const char* text) {
  const Status status = Negotiate(peer_infos).status();
  EXPECT_EQ(ResultOf(status), hcclInvalidUsage);
  EXPECT_TRUE(absl::StrContains(status.message(), text)) << status;
}

TEST(Negotiate, WidensLanesForFastNics) {
  const auto in_flight = [](int64_t gigabits, uint64_t second_host = 2) {
    std::vector peer_infos{PeerInfoOf(1, kAll), PeerInfoOf(second_host, kAll), PeerInfoOf(3, kAll)};
    for (PeerInfo& peer_info : peer_infos) peer_info.rdma_megabits = 1000 * gigabits;
    const Target target = Negotiate(peer_infos)->profile.target;
    return target.stripes * target.slots * target.slot_bytes;
  };
  EXPECT_EQ(in_flight(400), 2U << 20);
  EXPECT_EQ(in_flight(3200), 8U << 20);
  EXPECT_EQ(in_flight(3200, /*second_host=*/1), 4U << 20);
}

TEST(PlanRails, GivesEachPeerTheNicsOfTheTierBetween) {
  const NegotiatedConfig negotiated =
      *Negotiate({PeerInfoOf(1, kVerbs), PeerInfoOf(2, kVerbs), PeerInfoOf(1, kVerbs)});
  const auto nics = [&](const char* setting) {
    const StatusOr<RailPlan> plan = PlanRails(negotiated, 0, {.tier_nics = setting});
    return plan.ok() ? plan->nics_for(2) + "|" + plan->nics_for(1)
                     : std::string(plan.status().message());
  };
  EXPECT_EQ(nics(" Host = a:1, b ; network=c;"), "a:1,b|c");
  EXPECT_EQ(nics("network=c"), "|c");
  EXPECT_EQ(nics("rack=c"),
            "HCCL_TIER_NICS names the tier \"rack\", but the tiers are host, network");
  EXPECT_TRUE(absl::StrContains(nics("host=a;host=b"), "twice"));
  for (const char* bad : {"mlx5_0", "host=", "host=a,network=b"}) {
    EXPECT_TRUE(absl::StrContains(nics(bad), "where something like")) << bad;
  }
}

TEST(PlanRails, TakesTheLaunchersLocalRanksIfTheyTellAHostsRanksApart) {
  const auto local_ranks = [](const std::vector<int>& given) {
    std::vector peer_infos{PeerInfoOf(1, kAll), PeerInfoOf(2, kAll), PeerInfoOf(1, kAll)};
    for (const int rank : {0, 1, 2}) peer_infos[rank].location.job_local_rank = given[rank];
    const NegotiatedConfig negotiated = Negotiate(peer_infos).value();
    const auto of = [&](int rank) { return PlanRails(negotiated, rank, {})->local_rank; };
    return std::vector{of(0), of(1), of(2)};
  };
  EXPECT_EQ(local_ranks({5, 5, 2}), (std::vector{5, 5, 2}));
  EXPECT_EQ(local_ranks({-1, -1, -1}), (std::vector{0, 0, 1}));
  EXPECT_EQ(local_ranks({3, 3, 3}), (std::vector{0, 3, 1}));
  EXPECT_EQ(local_ranks({1, 3, -1}), (std::vector{0, 3, 1}));
}

TEST(Negotiate, GivesEachPairItsBestTransport) {
  const NegotiatedConfig negotiated = Negotiate({PeerInfoOf(1, kAll), PeerInfoOf(1, kAll),
                                                 PeerInfoOf(2, kAll), PeerInfoOf(2, kShm | kTcp)})
                                          .value();
  EXPECT_EQ(negotiated.TransportBetween(0, 1), TransportKind::kShm);
  EXPECT_EQ(negotiated.TransportBetween(0, 2), TransportKind::kVerbs);
  EXPECT_EQ(negotiated.TransportBetween(3, 0), TransportKind::kTcp);
  EXPECT_EQ(negotiated.TransportsOf(2), kShm | kVerbs);
  EXPECT_EQ(negotiated.TransportsOf(3), kShm | kTcp);
  EXPECT_FALSE(negotiated.profile.one_host);
}

TEST(Negotiate, NamesTheRanksThatCannotTalkOrWhoseSettingsDiffer) {
  ExpectRefusal({PeerInfoOf(1, kShm), PeerInfoOf(2, kShm)},
                "on different hosts, no transport in common");
  ExpectRefusal({PeerInfoOf(1, kAll), PeerInfoOf(1, kShm), PeerInfoOf(1, kTcp)},
                "rank 1 and rank 2, on one host");
  PeerInfo odd = PeerInfoOf(1, kAll);
  odd.reproducible = true;
  ExpectRefusal({PeerInfoOf(1, kAll), odd},
                R"(HCCL_REPRODUCIBLE is "0" on rank 0 but "1" on rank 1)");
  odd.algorithm = {"ring"};
  ExpectRefusal({odd, odd, PeerInfoOf(1, kAll)},
                R"(HCCL_ALGO is "ring" on rank 0 but "" on rank 2)");
}

// Agree samples the pairs, to stay linear in the ranks. This tries them all.
TEST(Negotiate, FindsTheSlowestPairOfAnyMixture) {
  std::mt19937 random(1);
  for (int attempt = 0; attempt < 2000; ++attempt) {
    std::vector<PeerInfo> peer_infos(1 + random() % 7);
    for (PeerInfo& peer_info : peer_infos)
      peer_info = PeerInfoOf(random() % 3, 1 + random() % kAll);
    int slowest = 0;
    for (size_t a = 0; a < peer_infos.size(); ++a) {
      for (size_t b = 0; b < a; ++b) {
        const int both = peer_infos[a].transports & peer_infos[b].transports;
        int kind = peer_infos[a].location.host == peer_infos[b].location.host ? 0 : 1;
        while (kind < 4 && (both >> kind & 1) == 0) ++kind;
        slowest = std::max(slowest, kind);
      }
    }
    const StatusOr<NegotiatedConfig> negotiated = Negotiate(peer_infos);
    ASSERT_EQ(negotiated.ok(), slowest < 4) << attempt;
    if (!negotiated.ok()) continue;
    const auto kind = static_cast<TransportKind>(slowest);
    const auto message_ps = [](const Profile& profile) {
      return profile.links->fabric().tiers().back().link.message_ps;
    };
    EXPECT_EQ(message_ps(negotiated->profile), message_ps(*MakeProfile(1, true, kind, false, {})));
  }
}

class PlanCacheTest : public testing::Test {
 protected:
  std::shared_ptr<const PreparedPlan> Find(const Collective& call) {
    std::shared_ptr<const PreparedPlan> plan;
    EXPECT_TRUE(cache_.Find(call, plan).ok());
    EXPECT_TRUE(plan->call.count == SizeClassOf(call.count));
    return plan;
  }

 private:
  const std::array<int, 2> order_ = {0, 1};
  PlanCache cache_{MakeProfile(2, true, TransportKind::kShm, false, {}).value(),
                   {order_, 0},
                   /*capacity=*/3,
                   /*streaming_bytes=*/4096};
};

TEST_F(PlanCacheTest, EvictsTheLeastRecentlyUsed) {
  std::vector<std::weak_ptr<const PreparedPlan>> plans;
  for (const uint64_t count : {0, 1, 2}) plans.push_back(Find({.count = count}));
  EXPECT_EQ(Find({.count = 0}), plans[0].lock());
  Find({.count = 3});
  EXPECT_FALSE(plans[0].expired());
  EXPECT_TRUE(plans[1].expired());
  EXPECT_FALSE(plans[2].expired());
}

TEST_F(PlanCacheTest, StaysBoundedWhileHeldPlansLiveOn) {
  const auto held = Find({.count = 1000});
  std::vector<std::weak_ptr<const PreparedPlan>> plans;
  for (uint64_t count = 0; count < 50; ++count)
    plans.push_back(Find({.count = uint64_t{1} << count}));
  EXPECT_EQ(std::erase_if(plans, [](const auto& plan) { return plan.expired(); }), 47);
  EXPECT_EQ(held.use_count(), 1);
  EXPECT_NE(Find({.count = 1000}), held);
}

TEST_F(PlanCacheTest, TellsApartCallsThatDifferInOneField) {
  const Collective base = {.count = 8, .kind = Kind::kReduce};
  std::vector<Collective> calls(5, base);
  calls[0].root = 1;
  calls[1].type = DataType::kInt32;
  calls[2].op = ReduceOp::kMax;
  calls[3].in_place = true;
  calls[4].kind = Kind::kAllReduce;
  const auto plan = Find(base);
  for (const Collective& call : calls) {
    EXPECT_NE(Find(call), plan);
    EXPECT_EQ(Find(base), plan);
  }
}

TEST_F(PlanCacheTest, StreamsOnlyLargeOutputsThatWereNotJustRead) {
  const auto streams = [&](const Collective& call) {
    const auto plan = Find(call);
    return plan->ReductionOf(plan->entries.back()).stream;
  };
  // The input and the output count together.
  EXPECT_FALSE(streams({.count = 480, .kind = Kind::kReduce}));
  EXPECT_TRUE(streams({.count = 512, .kind = Kind::kReduce}));
  EXPECT_FALSE(streams({.count = 1024, .kind = Kind::kReduce, .in_place = true}));
}

}  // namespace
}  // namespace hccl
