// How wire formats are priced, simulated and selected.
#include <gtest/gtest.h>

#include <cmath>

#include "compiler/casts.h"
#include "compiler/networks.h"
#include "compiler/sim/simulate.h"

namespace hccl {
namespace {

constexpr uint64_t kLarge = 1 << 22;
constexpr const char* kThinRacks = "racks:2x4,uplink=1Gb/s";

Collective Wire(WireFormat format, uint8_t tier = 0, uint64_t count = kLarge) {
  return {.count = count, .options = {format, tier}};
}

// The most and the mean.
std::pair<int64_t, double> CastsOf(const char* name, const Collective& call, const Profile& on) {
  const Casts casts = CountCasts(Named(call.kind, name), call, on.links->fabric());
  return {casts.most, static_cast<double>(casts.mean) / Casts::kOne};
}

TEST(Casts, AreThoseWorkedOutByHand) {
  using Counts = std::pair<int64_t, double>;
  const Profile racks = On(kThinRacks);
  const Collective all = Wire(WireFormat::kInt8);
  EXPECT_EQ(CastsOf("oneshot", all, racks), Counts(1, 1));
  EXPECT_EQ(CastsOf("direct", all, racks), Counts(2, 1.875));
  EXPECT_EQ(CastsOf("hierarchical", all, racks), Counts(3, 2.25));
  EXPECT_EQ(CastsOf("recursive-doubling", all, racks), Counts(3, 3));
  EXPECT_EQ(CastsOf("halving-doubling", all, racks), Counts(4, 2.5));
  EXPECT_EQ(CastsOf("ring", all, racks), Counts(8, 4.5));
  EXPECT_EQ(CastsOf("hierarchical", Wire(WireFormat::kInt8, 1), racks), Counts(2, 1.5));
  EXPECT_EQ(CastsOf("ring", Wire(WireFormat::kInt8, 1), racks), Counts(3, 1.875));
  EXPECT_EQ(CastsOf("direct", Wire(WireFormat::kInt8, 1), racks), Counts(2, 1.5));
  EXPECT_EQ(CastsOf("halving-doubling", Wire(WireFormat::kInt8, 1), racks), Counts(2, 1.5));
  EXPECT_EQ(CastsOf("ring", {}, racks), Counts(0, 0));
  EXPECT_EQ(CastsOf("ring", {.kind = Kind::kReduceScatter, .options = all.options}, racks),
            Counts(7, 3.5));
  EXPECT_EQ(CastsOf("ring", {.kind = Kind::kAllGather, .options = all.options}, racks),
            Counts(1, 1));
}

TEST(Casts, AreSampledOnManyRanks) {
  const Profile racks = On("racks:16x16");
  const Collective call = Wire(WireFormat::kInt8);
  EXPECT_EQ(CastsOf("direct", call, racks).first, 2);
  EXPECT_NEAR(CastsOf("hierarchical", call, racks).second, 2.875, 0.1);
  EXPECT_GT(CastsOf("ring", call, racks).second, 100);
}

TEST(WireSelection, KeepsEightRanksWithinTheErrorLimits) {
  struct Limit {
    WireFormat format;
    double one_cast;
    double most;
  };
  for (const char* topology : {"flat:8", kThinRacks, "racks:4x2,latency=50us"}) {
    const Profile profile = On(topology);
    for (const auto& [format, one_cast, most] :
         {Limit{WireFormat::kBfloat16, 0.17, 0.3}, Limit{WireFormat::kInt8, 0.54, 1},
          Limit{WireFormat::kMxfp8, 2.66, 4.5}, Limit{WireFormat::kNvfp4, 9.52, 15}}) {
      const auto tiers = static_cast<uint8_t>(profile.links->fabric().tiers().size());
      for (uint8_t tier = 0; tier < tiers; ++tier) {
        for (uint64_t count = 1; count <= 1 << 30; count *= 32) {
          const Collective call = Wire(format, tier, count);
          const char* name = Select(call, profile).name;
          EXPECT_LE(one_cast * std::sqrt(CastsOf(name, call, profile).second), most)
              << name << " of " << count << " in " << Name(format) << " on " << topology;
        }
      }
    }
  }
}

TEST(WireSelection, CrossesAThinTierHierarchically) {
  for (const char* topology : {kThinRacks, "racks:4x2,uplink=1Gb/s", "racks:4x16,uplink=1Gb/s"}) {
    const Profile racks = On(topology);
    for (const WireFormat format : {WireFormat::kBfloat16, WireFormat::kNvfp4}) {
      EXPECT_STREQ(Select(Wire(format), racks).name, "hierarchical") << topology;
      EXPECT_STREQ(Select(Wire(format, 1), racks).name, "hierarchical") << topology;
    }
  }
  EXPECT_STREQ(Objection(Named(Kind::kAllReduce, "ring"), Wire(WireFormat::kInt8), On(kThinRacks)),
               "it would quantize a value too often");
}

// One profile serves all of these calls, so they must not share what it has cached.
TEST(WireCost, CountsEncodedBytesOnEncodedHops) {
  const Profile racks = On(kThinRacks);
  const Algorithm& algorithm = Named(Kind::kAllReduce, "hierarchical");
  const Collective exact = {.count = kLarge};
  const Forecast base = Simulate(algorithm, exact, racks).value();
  for (const auto& [format, share] :
       {std::pair(WireFormat::kInt8, 68.0 / 256), std::pair(WireFormat::kNvfp4, 37.0 / 256)}) {
    for (const uint8_t tier : {0, 1}) {
      const Collective call = Wire(format, tier);
      for (const Effort& effort : {Effort{}, Effort{0, 0}}) {
        const Forecast forecast = Simulate(algorithm, call, racks, effort).value();
        const double across = base.load.bytes[1];
        const double inside = base.load.bytes[0] - across;
        EXPECT_DOUBLE_EQ(forecast.load.bytes[1], across * share);
        EXPECT_DOUBLE_EQ(forecast.load.bytes[0], across * share + inside * (tier == 0 ? share : 1));
        EXPECT_NEAR(forecast.time_ps / base.time_ps, share, 0.01);
      }
      const Routes& routes = racks.links->routes();
      EXPECT_DOUBLE_EQ(LowerBoundPs(call, routes), LowerBoundPs(exact, routes) * share);
    }
  }
}

TEST(WireSelection, AllowsMoreCastsOnMoreRanks) {
  const Profile torus = On("torus:4x4x4,bandwidth=100MB/s");
  EXPECT_STREQ(Select(Wire(WireFormat::kInt8, 0, 1 << 24), torus).name, "torus");
  EXPECT_NE(Objection(Named(Kind::kAllReduce, "torus"), Wire(WireFormat::kNvfp4), torus), nullptr);
}

// On fast links a ring would have two ranks encode all that crosses between the racks.
TEST(WireSelection, SpreadsTheCodecsWork) {
  const Profile racks = On("racks:2x4,uplink=100Gb/s");
  EXPECT_STREQ(Select(Wire(WireFormat::kNvfp4, 1, 1 << 18), racks).name, "hierarchical");
}

TEST(WireCost, StopsPayingWhereTheExactCallIsAsFastAsTheCodec) {
  const Algorithm& algorithm = Named(Kind::kAllReduce, "hierarchical");
  const Collective call = Wire(WireFormat::kInt8, 1);
  const auto forecasts = [&](const Profile& on) {
    return std::pair(Simulate(algorithm, call, on, {}, 1'000'000'000).value(),
                     Simulate(algorithm, {.count = kLarge}, on).value());
  };
  // Each rank encodes a quarter of what crosses its rack's uplink, and decodes as much.
  const Profile thin = On(kThinRacks);
  const auto [encoded, exact] = forecasts(thin);
  EXPECT_NEAR(BreakEvenRate(call, encoded, exact, thin.links->routes()).value_or(0), 2e9, 1e6);
  const auto [even_encoded, even_exact] = forecasts(On("racks:2x4,uplink=2GB/s"));
  EXPECT_NEAR(even_encoded.time_ps / even_exact.time_ps, 1, 0.02);
  EXPECT_EQ(BreakEvenRate(call, encoded, encoded, thin.links->routes()), std::nullopt);
}

TEST(WireCost, CountsTheCodecWhereCoresMoveTheBytes) {
  const Profile host = MakeProfile(4, true, TransportKind::kTcp, false, {}).value();
  const Algorithm& direct = Named(Kind::kAllReduce, "direct");
  const Collective exact = {.count = kLarge, .type = DataType::kBfloat16};
  Collective same_bytes = exact;
  same_bytes.options.wire = WireFormat::kBfloat16;
  // A rank encodes three quarters of the data twice, and decodes as much.
  const double codec_ns = 3.0 * kLarge * sizeof(float) * 1e9 / kCodecSpeed;
  EXPECT_NEAR(
      PredictNanoseconds(direct, same_bytes, host) - PredictNanoseconds(direct, exact, host),
      codec_ns, codec_ns / 100);
}

}  // namespace
}  // namespace hccl
