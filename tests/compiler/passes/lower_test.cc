#include "compiler/passes/drafts.h"

namespace hccl {
namespace {

TEST(Lower, NamesOpcodesAndKeepsSubgraphsAndChannels) {
  Draft draft = DraftOf();
  Schedule& s = draft.schedule;
  s.Send(2, s.Input());
  s.BeginSubgraph(1);
  const Chunks theirs = s.Receive(0, s.Temporary(s.Input()));
  const Chunks partial = s.Reduce(theirs, s.Input(), s.Partial(theirs));
  s.Reduce(partial, s.Input(), s.Output());
  EXPECT_TRUE(Lower(draft).ok());

  const Plan& plan = draft.plan;
  ASSERT_EQ(plan.entries.size(), 4);
  ASSERT_EQ(plan.subgraphs.size(), 2);
  EXPECT_EQ(plan.subgraphs[1].begin, 1);
  EXPECT_EQ(plan.Sources(plan.entries[1])[0].channel, 1);
  for (int i = 0; i < 4; ++i) {
    EXPECT_STREQ(Name(plan.entries[i].opcode), (std::array{"SEND", "RECV", "REDUCE", "REDUCE"}[i]));
    EXPECT_EQ(plan.entries[i].computes, i >= 2);
    EXPECT_EQ(plan.entries[i].completes, i == 3);
  }
}

TEST(Lower, SendsOnlyPartialResultsInTheWiderType) {
  Draft draft = DraftOf({.type = DataType::kFloat16});
  Schedule& s = draft.schedule;
  s.Send(0, s.Input());
  s.Send(0, s.Reduce(s.Input(), s.Input(), s.Partial(s.Input())));
  s.Send(0, s.Output());
  EXPECT_TRUE(Lower(draft).ok());
  std::string types;
  for (const Wqe& entry : draft.plan.entries) {
    types += std::string(TypeName(draft.plan.call, draft.plan.Destinations(entry)[0])) + " ";
  }
  EXPECT_EQ(types, "float16 float32 float32 float16 ");
}

TEST(Lower, SendsAPremultipliedNarrowFloatAsFloat32) {
  Draft draft = DraftOf({.type = DataType::kFloat16, .op = ReduceOp::kPreMulSum});
  draft.schedule.Send(0, draft.schedule.Input());
  EXPECT_TRUE(Lower(draft).ok());
  EXPECT_STREQ(Name(draft.plan.entries[0].opcode), "COPY_SEND");
  EXPECT_STREQ(TypeName(draft.plan.call, draft.plan.Destinations(draft.plan.entries[0])[0]),
               "float32");
}

TEST(Lower, ReusesScratchWithinASubgraphOnly) {
  for (const bool apart : {false, true}) {
    Draft draft = DraftOf({.type = DataType::kFloat64});
    Schedule& s = draft.schedule;
    for (int channel = 0; channel < 2; ++channel) {
      if (apart) s.BeginSubgraph(channel);
      s.Send(2, s.Receive(0, s.Temporary(s.Input())));
    }
    EXPECT_TRUE(Lower(draft).ok());
    EXPECT_EQ(draft.plan.scratch_units, apart ? 16 : 8);
  }
}

}  // namespace
}  // namespace hccl
