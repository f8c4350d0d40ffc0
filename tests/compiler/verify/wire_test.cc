// Plans with a wire format pass, and each rule about them can fail.
#include <gmock/gmock.h>

#include "compiler/casts.h"
#include "compiler/networks.h"
#include "compiler/options.h"
#include "compiler/verify/expression.h"
#include "compiler/verify/scenario.h"
#include "compiler/verify/verify.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr WireFormat kInt8 = WireFormat::kInt8;

// Formats differ only in their bytes, so each takes one number of ranks.
TEST(WirePlans, AreProvedForEveryAlgorithm) {
  for (const Algorithm& algorithm : Algorithms()) {
    if (!HasWireFormats(algorithm.kind)) continue;
    for (const auto& [wire, ranks] :
         {std::pair(WireFormat::kBfloat16, 2), std::pair(kInt8, 3),
          std::pair(WireFormat::kMxfp8, 4), std::pair(WireFormat::kNvfp4, 6)}) {
      const StatusOr<Proof> proof = VerifyAlgorithm(algorithm, ranks, {.wire = wire});
      ASSERT_TRUE(proof.ok()) << proof.status().message();
      EXPECT_GT(proof->calls, 0);
      EXPECT_GT(proof->most_casts, 0);
    }
  }
}

TEST(WirePlans, HaveTheCastsThatTheSelectorCounts) {
  for (const char* topology : {"racks:2x4", "racks:3x2", "torus:3x3", "mesh:2x3", "racks:2x9"}) {
    const Profile profile = On(topology);
    const Fabric& fabric = profile.links->fabric();
    for (const Algorithm& algorithm : Algorithms()) {
      if (!HasWireFormats(algorithm.kind)) continue;
      for (const CollectiveOptions& options : WiresOn(fabric, kInt8, std::nullopt)) {
        const Job job =
            CompileJob(algorithm, fabric.ranks(), {.options = options}, &fabric).value();
        const StatusOr<int> casts = Verify(job);
        ASSERT_TRUE(casts.ok()) << casts.status().message();
        EXPECT_EQ(*casts, CountCasts(algorithm, job.plans[0].call, fabric).most)
            << Describe(job.plans[0].call) << " by " << algorithm.name << " on " << topology;
      }
    }
  }
}

std::string Refutation(const Algorithm& algorithm, std::optional<Fault> fault, int ranks = 4) {
  return std::string(
      VerifyAlgorithm(algorithm, ranks, {.fault = fault, .wire = kInt8}).status().message());
}

TEST(WirePlans, FailWithEachFault) {
  const auto allreduce = [](const char* name, Fault fault) {
    return Refutation(Named(Kind::kAllReduce, name), fault);
  };
  EXPECT_THAT(allreduce("ring", Fault::kMismatchedFormat),
              AllOf(StartsWith("wrong frame:"), HasSubstr("B (int8)")));
  EXPECT_THAT(allreduce("ring", Fault::kOversizedSlices), StartsWith("frame too large:"));
  EXPECT_THAT(allreduce("ring", Fault::kSplitGroups), HasSubstr("splits a group of 64"));
  EXPECT_THAT(allreduce("direct", Fault::kExactHops),
              HasSubstr("is exact on a hop of the wire tier"));
  EXPECT_THAT(allreduce("ring", Fault::kEncodedZeroCopy), HasSubstr("read exact ones in place"));
  EXPECT_THAT(allreduce("ring", Fault::kEncodedMulticast), HasSubstr("shares one buffer"));
  EXPECT_THAT(allreduce("ring", Fault::kUnquantizedResult), HasSubstr("exactly as on rank 0"));
  EXPECT_THAT(allreduce("oneshot", Fault::kUnquantizedTerm), HasSubstr("exactly as on rank 0"));
  EXPECT_THAT(allreduce("ring", Fault::kNarrowPartials),
              AllOf(StartsWith("wrong result:"), HasSubstr("q(bfloat16(")));
  EXPECT_THAT(Refutation(Named(Kind::kReduceScatter, "ring"), Fault::kWrongChunk),
              StartsWith("wrong result:"));
  for (const Kind kind : {Kind::kAllGather, Kind::kBroadcast}) {
    EXPECT_THAT(Refutation(Named(kind, "direct"), Fault::kUnquantizedResult),
                AllOf(StartsWith("wrong result:"), HasSubstr("expected q(r0.in")));
  }
}

TEST(WirePlans, FailIfAnAlgorithmMisstatesItsDivision) {
  Algorithm doubling = Named(Kind::kAllReduce, "recursive-doubling");
  doubling.build = [](Schedule& s, const Collective& call, const Group& group) {
    Named(Kind::kAllReduce, "recursive-doubling").build(s, call, group);
    (group.size() == 4 ? s.division().repeats_reductions : s.division().sends_results) = false;
  };
  EXPECT_THAT(Refutation(doubling, std::nullopt, 4), HasSubstr("exactly as on rank 0"));
  EXPECT_THAT(Refutation(doubling, std::nullopt, 3), HasSubstr("exactly as on rank 0"));
}

TEST(WirePlans, FailIfTheyEncodeInsideTheTierOrInAnExactCall) {
  const Profile racks = On("racks:2x2");
  const Algorithm& ring = Named(Kind::kAllReduce, "ring");
  Job job = CompileJob(ring, 4, {.options = {kInt8}}, &racks.links->fabric()).value();
  job.exact_group_of = {0, 0, 1, 1};
  EXPECT_THAT(Verify(job).status().message(), HasSubstr("encodes what is no hop of the wire tier"));
  job = CompileJob(ring, 4, {}).value();
  job.plans[0].entries[1].quantizes = true;
  EXPECT_THAT(Verify(job).status().message(), HasSubstr("quantizes in an exact call"));
}

TEST(Quantizing, IsIdempotentOnlyAsTheFormatsPromise) {
  Expressions all;
  const Collective narrow = {.type = DataType::kBfloat16};
  const auto stored = [&](Expression value) {
    return all.StoreQuantized(all.Quantize(value), narrow, /*partial=*/false);
  };
  const Expression input = all.Input(0, 0, 0);
  EXPECT_NE(all.Quantize(input), input);
  EXPECT_EQ(all.Quantize(all.Quantize(input)), all.Quantize(input));
  EXPECT_EQ(stored(stored(input)), stored(input));
  EXPECT_NE(all.Quantize(stored(input)), all.Quantize(input));
  // A sum is a float32 until it is stored.
  const Expression sum = all.Fold(all.Quantize(input), all.Input(1, 0, 0));
  EXPECT_NE(stored(stored(sum)), stored(sum));
  EXPECT_EQ(all.CastsOf(stored(sum)), 2);
}

}  // namespace
}  // namespace hccl
