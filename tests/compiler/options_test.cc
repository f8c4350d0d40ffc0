#include "compiler/options.h"

#include <gmock/gmock.h>

#include "compiler/networks.h"

namespace hccl {
namespace {

using testing::HasSubstr;

constexpr WireFormat kInt8 = WireFormat::kInt8;

TEST(ParseOptions, GivesEqualOptionsForEqualRequests) {
  const Profile racks = On("racks:2x2");
  const CollectiveOptions options = ParseOptions("ring", kInt8, "cluster", {}, racks).value();
  EXPECT_EQ(options.wire, kInt8);
  EXPECT_EQ(options.wire_tier, 1);
  EXPECT_STREQ(AlgorithmNamed(options), "ring");
  EXPECT_EQ(CollectiveOptions::Unpack(options.Pack()), options);
  EXPECT_EQ(ParseOptions(" Ring ", kInt8, "CLUSTER", {}, racks).value(), options);
  EXPECT_EQ(ParseOptions(" ", WireFormat::kExact, "cluster", {}, racks).value(),
            CollectiveOptions());
}

TEST(ParseOptions, NamesWhatItCannotServe) {
  Profile racks = On("racks:2x2");
  const auto refusal = [&](const char* algorithm, const char* tier, const Collective& call) {
    const Status status = ParseOptions(algorithm, kInt8, tier, call, racks).status();
    EXPECT_EQ(ResultOf(status), hcclInvalidArgument);
    return std::string(status.message());
  };
  EXPECT_THAT(refusal("spiral", "", {}), HasSubstr("the algorithm"));
  EXPECT_THAT(refusal("bruck", "", {}), HasSubstr("allreduce has no algorithm bruck, but has"));
  EXPECT_THAT(refusal("", "zone", {}), HasSubstr("rack, cluster"));
  EXPECT_THAT(refusal("", "", {.type = DataType::kFloat64}), HasSubstr("but not float64"));
  EXPECT_THAT(refusal("", "", {.op = ReduceOp::kMax}), HasSubstr("but not max"));
  EXPECT_THAT(refusal("", "", {.kind = Kind::kBarrier}), HasSubstr("barrier has no wire format"));
  racks.reproducible = true;
  EXPECT_THAT(refusal("ring", "", {}), HasSubstr("HCCL_REPRODUCIBLE=1"));
  EXPECT_TRUE(ParseOptions("ring", kInt8, "", {.kind = Kind::kAllGather}, racks).ok());
}

CollectiveOptions Resolved(uint8_t tier, const Profile& profile) {
  return ResolveOptions({.options = {kInt8, tier, 1}}, profile).options;
}

TEST(ResolveOptions, FindsTheFirstEncodedTier) {
  EXPECT_EQ(Resolved(0, On("racks:2x2")), (CollectiveOptions{kInt8, 0, 1}));
  EXPECT_EQ(Resolved(1, On("racks:2x2")), (CollectiveOptions{kInt8, 1, 1}));
  // With one rank in each rack, all hops are encoded.
  EXPECT_EQ(Resolved(1, On("racks:4x1")), (CollectiveOptions{kInt8, 0, 1}));
  // The first tier is the hosts' shared memory.
  const Description none;
  const Profile hosts = ProfileOf(Place(none, SyntheticLocations(none, 4, 2).value()).value());
  EXPECT_EQ(Resolved(0, hosts), (CollectiveOptions{kInt8, 1, 1}));
}

TEST(ResolveOptions, LeavesACallExactIfNoHopIsEncoded) {
  constexpr CollectiveOptions kExact = {.algorithm = 1};
  EXPECT_EQ(Resolved(1, On("racks:1x4")), kExact);
  EXPECT_EQ(Resolved(0, On("flat:1")), kExact);
  EXPECT_EQ(Resolved(0, MakeProfile(4, true, TransportKind::kShm, false, {}).value()), kExact);
  EXPECT_EQ(Resolved(0, MakeProfile(4, true, TransportKind::kTcp, false, {}).value()).wire, kInt8);
}

}  // namespace
}  // namespace hccl
