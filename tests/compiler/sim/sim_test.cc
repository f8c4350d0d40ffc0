// The simulator against times worked out by hand; then the algorithms and the selector against it.
// All times here are simulated, so they are the same on every machine.
#include <gtest/gtest.h>

#include <set>

#include "absl/strings/str_format.h"
#include "compiler/networks.h"
#include "compiler/sim/replay.h"
#include "compiler/sim/simulate.h"
#include "topology/description.h"

namespace hccl {
namespace {

constexpr uint64_t kMebi = 1 << 20;
constexpr double kMicrosecond = 1e6;

// `bytes` are those of a block.
Collective CallOf(Kind kind, uint64_t bytes) { return {.count = bytes / 4, .kind = kind}; }

Forecast Sim(const Profile& profile, Kind kind, const char* name, uint64_t bytes,
             const Effort& effort = {}) {
  return Simulate(Named(kind, name), CallOf(kind, bytes), profile, effort).value();
}

double OfBound(const Profile& profile, Kind kind, const char* name, uint64_t bytes) {
  return LowerBoundPs(CallOf(kind, bytes), profile.links->routes()) /
         Sim(profile, kind, name, bytes).time_ps;
}

TEST(Simulator, AddsLatencyToTheTimeOnTheWire) {
  const Profile pair = On("flat:2,bandwidth=1GB/s,latency=3us,message=1us");
  EXPECT_DOUBLE_EQ(Sim(pair, Kind::kBroadcast, "direct", 8000).time_ps, 12 * kMicrosecond);
  // The far end of the line is three hops away, and its frame is the last to leave.
  EXPECT_DOUBLE_EQ(Sim(On("mesh:4,bandwidth=1GB/s"), Kind::kScatter, "direct", 8000).time_ps,
                   (3 * 8 + 3) * kMicrosecond);
}

TEST(Simulator, SharesLinks) {
  const Profile racks = On("racks:2x4,uplink=1GB/s,latency=0");
  const Forecast one = Sim(racks, Kind::kAllToAll, "direct", 1000);
  EXPECT_NEAR(one.time_ps, 16 * kMicrosecond, 0.2 * kMicrosecond);
  EXPECT_EQ(one.load.bytes, (std::vector<double>{56000, 32000}));
  EXPECT_EQ(racks.links->routes().NameOf(one.load.busiest_link), "rack 0 -> cluster");
  EXPECT_NEAR(Sim(On("racks:2x4,uplink=1GB/s,latency=0,uplinks=4"), Kind::kAllToAll, "direct", 1000)
                  .time_ps,
              4 * kMicrosecond, 0.2 * kMicrosecond);
}

TEST(Simulator, WaitsForCreditsUnlessThereAreStripes) {
  Profile far = On("flat:2,bandwidth=100GB/s,latency=500us");
  EXPECT_GT(OfBound(far, Kind::kBroadcast, "direct", 4096 * kMebi), 0.95);
  far.target.stripes = 1;
  const double lane = static_cast<double>(far.target.slots * far.target.slot_bytes);
  EXPECT_NEAR(Sim(far, Kind::kBroadcast, "direct", 4096 * kMebi).time_ps / kMicrosecond,
              4096.0 * kMebi / lane * 1000, 4000);
}

TEST(Simulator, ReportsADeadlock) {
  const Profile pair = On("flat:2");
  std::vector<Plan> plans;
  for (const int rank : {0, 1}) {
    Schedule s;
    s.Receive(1 - rank, s.Output());
    s.Send(1 - rank, s.Input());
    plans.push_back(Compile(s, CallOf(Kind::kAllReduce, 8), rank, 2, pair.target).value());
  }
  EXPECT_FALSE(Replay(plans, pair.links->routes(), 8).Run().ok());
}

TEST(Simulator, ShortcutsAgreeWithEveryFrame) {
  for (const auto& [topology, name] :
       {std::pair("racks:3x4", "hierarchical"), {"torus:3x4", "torus"}, {"mtia300:2", "ring"}}) {
    const Profile profile = On(topology);
    const Forecast whole = Sim(profile, Kind::kAllReduce, name, 500 * kMebi);
    ASSERT_EQ(whole.method, Method::kPlans);
    for (const Effort& effort : {Effort{.usual = 1}, Effort{0, 0}}) {
      const Forecast quick = Sim(profile, Kind::kAllReduce, name, 500 * kMebi, effort);
      EXPECT_NEAR(quick.time_ps / whole.time_ps, 1, effort.most > 0 ? 0.05 : 0.12) << topology;
      EXPECT_NEAR(quick.load.bytes[1] / whole.load.bytes[1], 1, 1e-3) << topology;
    }
  }
}

TEST(Simulator, AndTheCostModelCountPartialResultsInTheirOwnType) {
  const Profile profile = On("flat:8");
  const Collective call = {.count = 8 * kMebi, .type = DataType::kFloat16};
  const auto sent = [&](const char* name) {
    return Simulate(Named(call.kind, name), call, profile).value().load.bytes[0] / (16 * kMebi);
  };
  EXPECT_EQ(sent("direct"), 14);
  EXPECT_EQ(sent("ring"), 1 + 2 * 6 + 7);
  EXPECT_STREQ(Select(call, profile).name, "direct");

  for (const auto& [topology, name] : {std::pair("racks:3x4", "hierarchical"),
                                       {"torus:3x4", "torus"},
                                       {"flat:8", "ring"},
                                       {"flat:8", "halving-doubling"}}) {
    for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter}) {
      if (kind == Kind::kReduceScatter && name == std::string("halving-doubling")) continue;
      const Collective large = {.count = 96 * kMebi, .kind = kind, .type = DataType::kFloat8e4m3};
      const Forecast whole = Simulate(Named(kind, name), large, On(topology)).value();
      const Forecast model = Simulate(Named(kind, name), large, On(topology), {0, 0}).value();
      // The model lets a ring's step end before the next begins, but fused entries overlap them.
      // That shows where frames are short, as the 8-bit results' are beside their partial sums'.
      EXPECT_NEAR(model.time_ps / whole.time_ps, 1, name == std::string("ring") ? 0.2 : 0.1)
          << name;
      EXPECT_NEAR(model.load.bytes.back() / whole.load.bytes.back(), 1, 0.01) << name;
    }
  }
}

StatusOr<Plan> TorusAllToAll(const char* topology) {
  const Profile profile = On(topology);
  const Fabric& fabric = profile.links->fabric();
  return Compile(Named(Kind::kAllToAll, "torus"), CallOf(Kind::kAllToAll, 1024),
                 {fabric.order(), 0, &fabric}, {.slot_bytes = kMebi});
}

TEST(TorusPlans, CopyRowsOfBlocksAndNotEachOne) {
  // Six shares move each of 4,096 blocks four times.
  EXPECT_LT(TorusAllToAll("torus:16x16x16").value().entries.size(), 6000);
}

TEST(TorusPlans, AreRefusedWhereScratchWouldOverflow) {
  EXPECT_EQ(ResultOf(TorusAllToAll("torus:65536").status()), hcclInvalidUsage);
}

TEST(Simulator, AnswersFor32768RanksByTheCostModel) {
  const Profile profile = On("mtia300:2048");
  const Collective call = CallOf(Kind::kAllReduce, 1024 * kMebi);
  const Forecast forecast = Simulate(Select(call, profile), call, profile).value();
  EXPECT_STREQ(forecast.algorithm->name, "hierarchical");
  EXPECT_EQ(forecast.method, Method::kCostModel);
  EXPECT_DOUBLE_EQ(forecast.load.bytes[1], 2.0 * 2047 * 1024 * kMebi);
}

TEST(Simulator, EstimatesTheLoadOfARingFromAFewRanks) {
  const Profile profile = On("racks:8x16");
  for (const char* name : {"ring", "biring"}) {
    EXPECT_EQ(Sim(profile, Kind::kAllGather, name, 1024, {0, 0}).load.bytes,
              Sim(profile, Kind::kAllGather, name, 1024).load.bytes);
  }
}

TEST(Simulator, RunsASendAndAReceiveSideBySide) {
  const Forecast shift =
      Sim(On("flat:3,bandwidth=1GB/s,latency=3us"), Kind::kSendRecv, "direct", 8000);
  EXPECT_DOUBLE_EQ(shift.time_ps, 11 * kMicrosecond);
  EXPECT_EQ(shift.load.bytes[0], 3 * 8000);
}

TEST(Bound, IsNeverBeaten) {
  for (const char* topology : {"racks:3x2,uplink=5GB/s", "mtia300:2", "torus:2x3", "mesh:3x3"}) {
    const Profile profile = On(topology);
    for (const Algorithm& algorithm : Algorithms()) {
      if (algorithm.kind == Kind::kAllToAllV) continue;
      EXPECT_LE(OfBound(profile, algorithm.kind, algorithm.name, kMebi), 1)
          << algorithm.name << " " << Name(algorithm.kind) << " on " << topology;
    }
  }
}

// Two zones of 3 and 2 racks, with 1 to 4 ranks a rack, numbered round the racks.
Fabric UnevenZones() {
  Tier racks = {{"rack", {100'000'000'000, 1'000'000}}, {0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 3, 0}};
  Tier zones = {{"zone", {40'000'000'000, 1'000'000}}};
  for (const int rack : racks.label_of) zones.label_of.push_back(rack < 3 ? 0 : 1);
  const Tier site = {{"site", {20'000'000'000, 1'000'000}}, std::vector<int>(12)};
  return {{racks, zones, site}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}};
}

TEST(Hierarchical, SendsTheLeastBytesAcrossEachTier) {
  const Profile profile = ProfileOf(UnevenZones());
  const auto crossing = [&](Kind kind) {
    const Load load = Sim(profile, kind, "hierarchical", 12 * kMebi).load;
    return std::pair(load.bytes[1] / (12 * kMebi), load.bytes[2] / (12 * kMebi));
  };
  EXPECT_EQ(crossing(Kind::kAllReduce), std::pair(2.0 * (5 - 1), 2.0 * (2 - 1)));
  EXPECT_EQ(crossing(Kind::kBroadcast), std::pair(5.0 - 1, 2.0 - 1));
  EXPECT_EQ(crossing(Kind::kAllGather), std::pair(12.0 * (5 - 1), 12.0 * (2 - 1)));
  EXPECT_EQ(crossing(Kind::kReduceScatter), crossing(Kind::kAllGather));
}

TEST(Hierarchical, UsesAllLinksAndAllTiersAtOnce) {
  // Each tier alone takes about as long as the bound, so by turns they would reach half of it.
  const Profile even = On("racks:4x4,bandwidth=50GB/s,uplink=10GB/s,uplinks=4");
  for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather}) {
    EXPECT_GT(OfBound(even, kind, "hierarchical", (kind == Kind::kAllReduce ? 256 : 16) * kMebi),
              0.9);
  }
  EXPECT_GT(OfBound(On("nvl72-sites:2x1,active=8,distance=100km"), Kind::kAllReduce, "hierarchical",
                    4096 * kMebi),
            0.9);
}

TEST(Hierarchical, BroadcastsWithoutSendingTwiceFromTheRoot) {
  EXPECT_GT(OfBound(On("mtia300:4"), Kind::kBroadcast, "hierarchical", 256 * kMebi), 0.7);
  EXPECT_GT(OfBound(On("racks:4x4,uplink=10GB/s"), Kind::kBroadcast, "hierarchical", 64 * kMebi),
            0.9);
}

// The peers to which a rank sends, once for each message.
std::multiset<int> Receivers(const Profile& profile, Kind kind, const char* name, int rank) {
  const Fabric& fabric = profile.links->fabric();
  Schedule s;
  Named(kind, name).build(s, {.kind = kind}, {fabric.order(), fabric.PositionOf(rank), &fabric});
  std::multiset<int> peers;
  for (const Step& step : s.steps()) {
    if (step.destinations[0].space == Space::kLane) peers.insert(step.destinations[0].id);
  }
  return peers;
}

TEST(Hierarchical, GathersAnAllToAllBeforeItCrosses) {
  EXPECT_EQ(Receivers(On("racks:3x4"), Kind::kAllToAll, "hierarchical", 5),
            (std::multiset{4, 6, 7, 1, 9}));
}

TEST(Torus, TalksToAllNeighboursAndNobodyElse) {
  for (const auto& [topology, neighbours] :
       {std::pair("torus:3x4x5", 6), {"torus:2x1x7", 3}, {"mesh:3x5", 2}}) {
    const Profile profile = On(topology);
    for (const Kind kind :
         {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather, Kind::kAllToAll}) {
      for (int rank = 0; rank < profile.ranks; ++rank) {
        const std::multiset<int> peers = Receivers(profile, kind, "torus", rank);
        EXPECT_GE(std::set(peers.begin(), peers.end()).size(), neighbours);
        for (const int peer : peers) {
          ASSERT_EQ(profile.links->routes().Between(rank, peer).links.size(), 1) << topology;
        }
      }
    }
  }
}

// The time to compile grows with the entries. Only the two shares that start on the last axis need
// one for each block, and in alltoall each share needs two.
TEST(Torus, CopiesBlocksInRuns) {
  const Profile profile = On("torus:16x16x16");
  const Fabric& fabric = profile.links->fabric();
  for (const auto& [kind, for_each_block] :
       {std::pair(Kind::kReduceScatter, 3), {Kind::kAllGather, 3}, {Kind::kAllToAll, 13}}) {
    const StatusOr<Plan> plan = Compile(Named(kind, "torus"), CallOf(kind, 1024),
                                        {fabric.order(), 77, &fabric}, profile.target);
    EXPECT_LT(plan->entries.size(), for_each_block * profile.ranks) << Name(kind);
  }
}

TEST(Torus, KeepsEveryPortBusy) {
  const Profile cube = On("torus:4x4x4");
  const double torus = OfBound(cube, Kind::kAllReduce, "torus", 1024 * kMebi);
  EXPECT_GT(torus, 0.9);
  EXPECT_GT(torus, 5 * OfBound(cube, Kind::kAllReduce, "ring", 1024 * kMebi));
  for (const Kind kind : {Kind::kReduceScatter, Kind::kAllGather, Kind::kAllToAll}) {
    EXPECT_GT(OfBound(cube, kind, "torus", 4 * kMebi), 0.85) << Name(kind);
  }
  EXPECT_GT(OfBound(On("torus:4x6x8"), Kind::kAllReduce, "torus", 128 * kMebi), 0.75);
  EXPECT_GT(OfBound(On("torus:2x8"), Kind::kAllReduce, "torus", 1024 * kMebi), 0.8);
}

// How much slower the choice is than the best algorithm, in the simulator.
double Regret(const Collective& call, const Profile& profile) {
  const auto time_of = [&](const Algorithm& algorithm) {
    return Simulate(algorithm, call, profile, {.usual = 30'000}).value().time_ps;
  };
  const double chosen = time_of(Select(call, profile));
  double best = chosen;
  for (const Algorithm& other : Algorithms()) {
    if (other.kind != call.kind || Objection(other, call, profile) != nullptr) continue;
    // No algorithm is three times as fast as its estimate.
    const auto estimate_ns = static_cast<double>(PredictNanoseconds(other, call, profile));
    if (estimate_ns * 1000 < 3 * chosen) best = std::min(best, time_of(other));
  }
  return chosen / best;
}

// Sizes are those of the larger buffer. It returns the worst.
double Sweep(const char* topology, const Profile& profile, uint64_t first, uint64_t last,
             int factor, double most) {
  double worst = 1;
  for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather, Kind::kAllToAll,
                          Kind::kBroadcast, Kind::kReduce}) {
    for (const DataType type : {DataType::kFloat32, DataType::kBfloat16}) {
      if (type != DataType::kFloat32 && !Reduces(kind)) continue;
      const int blocks = kind == Kind::kAllReduce || HasRoot(kind) ? 1 : profile.ranks;
      for (uint64_t bytes = first; bytes <= last; bytes *= factor) {
        const double regret =
            Regret({.count = bytes / blocks / SizeOf(type), .kind = kind, .type = type}, profile);
        EXPECT_LE(regret, most) << Name(kind) << " of " << bytes << " B of " << Name(type) << " on "
                                << topology;
        worst = std::max(worst, regret);
      }
    }
  }
  return worst;
}

TEST(Selection, IsWithinFivePercentOfTheBestSimulated) {
  Sweep("racks:2x4", On("racks:2x4"), 8, 1024 * kMebi, 2, 1.05);
  Sweep("racks:4x8", On("racks:4x8"), 4 * kMebi, 4 * kMebi, 2, 1.05);
  for (const char* topology :
       {"mtia300:2", "nvl72:2,active=16", "torus:3x4", "mesh:3x3", "nvl72-sites,active=8"}) {
    Sweep(topology, On(topology), 1024, 1024 * kMebi, 32, 1.05);
  }
}

// Nothing is simulated to choose on links whose figures are assumed.
TEST(Selection, IsCloseToTheBestByTheFormulaAlone) {
  for (const auto& [ranks, per_host] : {std::pair(2, 1), {32, 8}}) {
    const Fabric fabric = Place({}, SyntheticLocations({}, ranks, per_host).value()).value();
    const Profile profile = MakeProfile(fabric, false, TransportKind::kVerbs, false, {}).value();
    Sweep("discovered hosts", profile, 1024, 1024 * kMebi, 16, 1.12);
  }
}

// It takes minutes. docs/performance.md has its results.
TEST(Selection, DISABLED_IsWithinFivePercentOnAllBuiltInTopologies) {
  for (const char* topology : {"mtia300", "nvl72", "nvl72-sites", "tpu-v4", "tpu-v5e",
                               "torus:4x5x7,bandwidth=100GB/s,message=50ns", "flat:16", "racks:2x4",
                               "racks:4x8", "mesh:8x3"}) {
    absl::PrintF("%-44s %.3f\n", topology, Sweep(topology, On(topology), 8, 1024 * kMebi, 2, 1.05));
  }
}

// Ranks simulate at different times, and must not choose by what they have simulated before.
TEST(Selection, DoesNotDependOnEarlierCalls) {
  const Profile used = On("racks:2x4");
  for (uint64_t bytes = 64 * kMebi; bytes > 0; bytes /= 3) {
    Select({.count = bytes,
            .root = 5,
            .kind = Kind::kReduce,
            .type = DataType::kInt32,
            .op = ReduceOp::kMax,
            .in_place = true},
           used);
  }
  for (uint64_t bytes = 4; bytes < 64 * kMebi; bytes *= 5) {
    const Collective call = CallOf(Kind::kReduce, bytes);
    const Algorithm& binomial = Named(Kind::kReduce, "binomial");
    EXPECT_EQ(PredictNanoseconds(binomial, call, used),
              PredictNanoseconds(binomial, call, On("racks:2x4")));
  }
}

}  // namespace
}  // namespace hccl
