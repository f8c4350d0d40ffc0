#include <gmock/gmock.h>

#include "compiler/networks.h"
#include "compiler/print/entry.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr CollectiveOptions kAllHops = {WireFormat::kInt8};
constexpr CollectiveOptions kAcrossRacks = {WireFormat::kInt8, 1};

// The entries of rank 0. Its rack holds rank 1 too.
std::vector<std::string> Actions(const char* name, const Collective& call,
                                 const char* topology = "racks:2x2") {
  const Profile profile = On(topology);
  const Fabric& fabric = profile.links->fabric();
  const Plan plan =
      Compile(Named(call.kind, name), call, {fabric.order(), 0, &fabric}, profile.target).value();
  std::vector<std::string> actions;
  for (const Wqe& entry : plan.entries) {
    EXPECT_TRUE(entry.computes || !plan.UsesCodec(entry));
    actions.push_back(FormatAction(plan, entry));
  }
  return actions;
}

TEST(AssignWireFormats, EncodesOnlyTheHopsOfItsTier) {
  Collective call = {.count = 64, .kind = Kind::kReduceScatter};
  EXPECT_THAT(Actions("direct", call), Contains("in[0+256], peer1, peer2, peer3 -> out[0+256]!"));
  call.options = kAcrossRacks;
  EXPECT_THAT(Actions("direct", call),
              ElementsAre("in[512+256] -> peer2:int8[68]", "in[768+256] -> peer3:int8[68]",
                          "in[256+256] -> peer1",
                          "in[0+256], peer1, peer2:int8[68], peer3:int8[68] -> out[0+256]!"));
  call.options = kAllHops;
  EXPECT_THAT(Actions("direct", call), Contains("in[256+256] -> peer1:int8[68]"));
}

TEST(AssignWireFormats, LeavesLocalLanesExact) {
  const auto actions = Actions("hierarchical", {.count = 256, .options = kAllHops});
  EXPECT_THAT(actions, Contains(HasSubstr("local0")));
  EXPECT_THAT(actions, Each(Not(HasSubstr("local0:"))));
}

TEST(AssignWireFormats, QuantizesASumWhereItIsCompleted) {
  EXPECT_THAT(Actions("direct", {.count = 256, .options = kAcrossRacks}),
              Contains("in[0+256], peer1, peer2:int8[68], peer3:int8[68] -> q(out[0+256]!), "
                       "peer2:int8[68], peer3:int8[68], q(peer1)"));
}

TEST(AssignWireFormats, QuantizesTheOwnersBlockEvenInPlace) {
  for (const Kind kind : {Kind::kAllGather, Kind::kBroadcast}) {
    EXPECT_THAT(
        Actions("direct", {.count = 64, .kind = kind, .in_place = true, .options = kAcrossRacks}),
        AllOf(Contains("in[0+256] -> q(peer1)"), Contains("in[0+256] -> q(out[0+256]!)")));
  }
  EXPECT_THAT(Actions("direct", {.count = 64, .kind = Kind::kAllToAll, .options = kAllHops}),
              Contains("in[0+256] -> out[0+256]!"));
}

TEST(AssignWireFormats, QuantizesTheTermsOfASumThatSeveralRanksCompute) {
  EXPECT_THAT(Actions("oneshot", {.count = 64, .options = kAcrossRacks}),
              Contains("q(in[0+256]), q(peer1), peer2:int8[68], peer3:int8[68] -> out[0+256]!"));
}

TEST(AssignWireFormats, KeepsTheRunningSumOfAWideReductionExact) {
  EXPECT_THAT(Actions("oneshot", {.count = 64, .options = kAllHops}, "flat:17"),
              Contains("tmp[0+256], peer16:int8[68] -> out[0+256]!"));
}

}  // namespace
}  // namespace hccl
