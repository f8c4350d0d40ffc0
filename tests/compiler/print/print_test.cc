#include "compiler/print/print.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "compiler/print/entry.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr DataType kNarrow = DataType::kBfloat16;

// Written out, so that these tests do not change with the compiler.
Plan Example() {
  return {
      .call = {.count = 1000, .kind = Kind::kReduceScatter, .type = kNarrow, .op = ReduceOp::kAvg},
      .rank = 1,
      .ranks = 4,
      .algorithm = "example",
      .entries = {{.opcode = Opcode::kSend, .part = 1, .sources = 1, .destinations = 1},
                  {.opcode = Opcode::kSet, .wqe_sync = 0},
                  {.opcode = Opcode::kWait, .fence = true},
                  {.opcode = Opcode::kRecvReduce,
                   .first_operand = 2,
                   .sources = 2,
                   .destinations = 1,
                   .completes = true}},
      .operands = {{2, Space::kInput},
                   {3, Space::kLane},
                   {0, Space::kLane, false, /*channel=*/1},
                   {4, Space::kScratch, /*partial=*/true},
                   {0, Space::kOutput, false, 0, /*last_use=*/true}},
      .subgraphs = {{0, 2}, {2, 4}},
      .slicing = {.slice = 128, .parts = 2, .window = 2, .iterations = 4},
      .scratch_units = 8,
      .signals = 1};
}

TEST(Print, TextIsAlignedAndInBytes) {
  EXPECT_THAT(PlanAsText(Example(), 12340),
              StartsWith(
                  R"(reducescatter(1000 bfloat16, avg) by example, rank 1 of 4
slicing: 4 iterations of 2 parts x 256 B a block, window 2
scratch: 2 KiB
predicted: 12.3 us (a model, not a measurement)

subgraph 0
  #0  SEND         in[4256+256] -> peer3
  #1  SET          signal 0                                         after #0

subgraph 1
  #2  WAIT         signal 0                                         fence
  #3  RECV_REDUCE  peer0.1, tmp[512+512]:float32 /4 -> out[0+256]!
)"));
}

TEST(Print, ShortPartsRowsAndVariableCounts) {
  Plan plan = Example();
  plan.call.count = 130;
  EXPECT_EQ(FormatEntry(plan, 0), "#0 SEND in[776+4] -> peer3");
  plan.slicing.parts = 1;
  plan.entries[0].part = 0;
  plan.entries[0].blocks = 2;
  EXPECT_EQ(FormatEntry(plan, 0), "#0 SEND in[520+256 x2] -> peer3");
  plan.call.kind = Kind::kAllToAllV;
  EXPECT_EQ(FormatEntry(plan, 0), "#0 SEND in[block 2] -> peer3");
}

TEST(Print, EmptyPlan) {
  EXPECT_THAT(PlanAsText({}), AllOf(HasSubstr("nothing to do"), Not(HasSubstr("predicted"))));
  EXPECT_EQ(nlohmann::json::parse(PlanAsJson({}))["subgraphs"].dump(), "[]");
}

TEST(Print, Json) {
  const auto json = nlohmann::json::parse(PlanAsJson(Example(), 1500));
  const auto at = [&](const char* path) {
    return json.at(nlohmann::json::json_pointer(path)).dump();
  };
  EXPECT_EQ(at("/version"), "1");
  EXPECT_EQ(at("/call/op"), R"("avg")");
  EXPECT_EQ(at("/predicted_us"), "1.5");
  EXPECT_EQ(at("/scratch_bytes"), "2048");
  EXPECT_EQ(at("/slicing/slice_bytes"), "256");
  EXPECT_EQ(at("/subgraphs/0/entries/0/sources"),
            R"([{"block":2,"length_bytes":256,"offset_bytes":4256,"space":"input",)"
            R"("type":"bfloat16"}])");
  EXPECT_EQ(at("/subgraphs/0/entries/0/wqe_sync"), "null");
  EXPECT_EQ(at("/subgraphs/0/entries/1/wqe_sync"), "0");
  EXPECT_EQ(at("/subgraphs/1/entries/1/sources/0"),
            R"({"channel":1,"peer":0,"space":"lane","type":"bfloat16"})");
}

TEST(Print, DotHasClustersAndDependencies) {
  EXPECT_THAT(PlanAsDot(Example()),
              AllOf(StartsWith("digraph"), HasSubstr("subgraph cluster_1"), HasSubstr("e0 -> e1;"),
                    HasSubstr("e2 -> e3;"), HasSubstr("e1 -> e2 [color=red];")));
}

TEST(Print, NamesStayText) {
  Plan plan = Example();
  plan.algorithm = R"(a"b\)";
  EXPECT_THAT(PlanAsDot(plan), HasSubstr(R"(by a\"b\\, rank)"));
  EXPECT_EQ(nlohmann::json::parse(PlanAsJson(plan))["algorithm"].get<std::string>(),
            plan.algorithm);
}

}  // namespace
}  // namespace hccl
