// Each property can fail: a plan that passes is broken in one way, and the counterexample says how.
#include <gmock/gmock.h>

#include "compiler/verify/scenario.h"
#include "compiler/verify/verify.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr Scenario kAverage = {.type = DataType::kBfloat16, .op = ReduceOp::kAvg};
constexpr Scenario kPreMulSum = {.op = ReduceOp::kPreMulSum};
constexpr Scenario kInPlace = {.placement = Placement::kInPlace};

std::string Verdict(const Job& job) { return std::string(Verify(job).status().message()); }

Job Proved(Kind kind, absl::string_view name, int ranks, const Scenario& scenario = {}) {
  const auto algorithm = std::find_if(Algorithms().begin(), Algorithms().end(), [&](const auto& a) {
    return a.kind == kind && a.name == name;
  });
  HCCL_CHECK(algorithm != Algorithms().end());
  Job job = CompileJob(*algorithm, ranks, scenario).value();
  EXPECT_EQ(Verdict(job), "");
  return job;
}

Wqe& First(Plan& plan, Opcode opcode) {
  const auto entry = std::find_if(plan.entries.begin(), plan.entries.end(),
                                  [&](const Wqe& e) { return e.opcode == opcode; });
  HCCL_CHECK(entry != plan.entries.end());
  return *entry;
}

Operand& Source(Plan& plan, const Wqe& entry, int number = 0) {
  return plan.operands[entry.first_operand + number];
}
Operand& Destination(Plan& plan, const Wqe& entry) { return Source(plan, entry, entry.sources); }

// Adds an entry, with one destination, to the end of the last subgraph.
void Append(Plan& plan, Wqe entry, std::initializer_list<Operand> operands) {
  entry.first_operand = plan.operands.size();
  entry.sources = operands.size() - 1;
  entry.destinations = 1;
  plan.operands.insert(plan.operands.end(), operands);
  plan.entries.push_back(entry);
  ++plan.subgraphs.back().end;
}

void ForgetLastUses(Plan& plan) {
  for (Operand& operand : plan.operands) operand.last_use = false;
}

TEST(Race, DroppedDependency) {
  Job job = Proved(Kind::kAllReduce, "ring", 4, kInPlace);
  ASSERT_TRUE(Inject(Fault::kDroppedDependency, job));
  EXPECT_THAT(Verdict(job),
              AllOf(StartsWith("race:"), HasSubstr("rank 0 #"),
                    HasSubstr("writes out[98304+32768]!, which the first may still be reading")));
}

TEST(Race, InPlaceBuffersAlias) {
  Job job = Proved(Kind::kAllToAll, "pairwise", 3);
  job.plans[1].call.in_place = true;
  EXPECT_THAT(Verdict(job), AllOf(StartsWith("race:"), HasSubstr("may still be reading")));
}

TEST(Race, EachKindOfFlowControlOrdersWhatItShould) {
  const Job proved = Proved(Kind::kAllToAll, "pairwise", 2, kInPlace);
  ASSERT_EQ(proved.plans[0].entries.size(), 2);  // A send, then a receive over its source.
  const auto verdict = [&](bool Wqe::*field, int entry) {
    Job job = proved;
    job.plans[0].entries[1].wqe_sync = kNoEntry;
    job.plans[0].entries[entry].*field = true;
    return Verdict(job);
  };
  EXPECT_EQ(verdict(&Wqe::fence, 0), "");
  EXPECT_EQ(verdict(&Wqe::sync, 1), "");
  EXPECT_THAT(verdict(&Wqe::rx_sync, 1), StartsWith("race:"));
  EXPECT_THAT(verdict(&Wqe::fence, 1), StartsWith("race:"));
  EXPECT_THAT(verdict(&Wqe::sync, 0), StartsWith("race:"));
}

TEST(Race, SignalsOrderOnlyWithFlowControlAtBothEnds) {
  const Job proved = Proved(Kind::kAllReduce, "tree", 5, kInPlace);
  Job job = proved;
  First(job.plans[2], Opcode::kWait).fence = false;
  EXPECT_THAT(Verdict(job), StartsWith("race:"));
  job = proved;
  First(job.plans[2], Opcode::kSet).wqe_sync = kNoEntry;
  EXPECT_THAT(Verdict(job), StartsWith("race:"));
}

TEST(Race, WritingOverAResultThatAPeerMayReadInPlace) {
  Job job = Proved(Kind::kAllReduce, "ring", 3);
  Plan& plan = job.plans[0];
  const auto offered = std::ranges::find_if(plan.entries, OffersResult);
  ASSERT_NE(offered, plan.entries.end());
  const Operand result = Destination(plan, *offered);
  Append(plan, {.opcode = Opcode::kCopy, .sync = true, .part = offered->part},
         {{.space = Space::kInput}, result});
  EXPECT_THAT(Verdict(job), AllOf(StartsWith("race:"), HasSubstr("letting a peer read")));
}

TEST(Deadlock, CyclicWait) {
  Job job = Proved(Kind::kAllReduce, "ring", 3);
  ASSERT_TRUE(Inject(Fault::kCyclicWait, job));
  EXPECT_THAT(
      Verdict(job),
      AllOf(StartsWith("deadlock: these wait for each other"), HasSubstr("a frame from rank 0"),
            HasSubstr("a frame from rank 1"), HasSubstr("a frame from rank 2")));
}

TEST(Deadlock, FusedRingWhoseWindowTakesEverySlot) {
  Job job = Proved(Kind::kAllReduce, "ring", 3, {.length = Length::kOneBatch});
  job.target.slots = static_cast<int>(job.plans[0].slicing.window);
  EXPECT_THAT(Verdict(job), AllOf(StartsWith("deadlock:"), HasSubstr("needs a credit from rank")));
}

TEST(Deadlock, FrameThatNobodySends) {
  Job job = Proved(Kind::kBroadcast, "direct", 2);
  Destination(job.plans[0], First(job.plans[0], Opcode::kSend)).channel = 1;
  EXPECT_THAT(Verdict(job),
              AllOf(HasSubstr("rank 1 #0 RECV"), HasSubstr("frame that never comes")));
}

TEST(Deadlock, SignalThatNobodySets) {
  Job job = Proved(Kind::kAllReduce, "tree", 5, kInPlace);
  First(job.plans[2], Opcode::kWait).signal = job.plans[2].signals++;
  EXPECT_THAT(Verdict(job), HasSubstr("a signal that never comes"));
}

TEST(Frames, LeftOver) {
  Job job = Proved(Kind::kBroadcast, "direct", 2);
  const Operand input = {.space = Space::kInput};
  Job other_lane = job;
  Append(other_lane.plans[0], {.opcode = Opcode::kSend},
         {input, {.index = 1, .space = Space::kLane, .channel = 1}});
  EXPECT_THAT(Verdict(other_lane), StartsWith("frame left over:"));

  Append(job.plans[0], {.opcode = Opcode::kSend}, {input, {.index = 1, .space = Space::kLane}});
  EXPECT_THAT(Verdict(job), AllOf(StartsWith("wrong frame:"), HasSubstr("of operation 1"),
                                  HasSubstr("of operation 2")));
}

TEST(Frames, EndsDisagreeOnSize) {
  Job job = Proved(Kind::kBroadcast, "direct", 2, {.length = Length::kShortTail});
  --job.plans[1].call.count;
  EXPECT_THAT(Verdict(job), StartsWith("wrong frame:"));
}

TEST(Frames, EndsDisagreeOnType) {
  Job job = Proved(Kind::kReduce, "direct", 2, kAverage);
  Source(job.plans[0], job.plans[0].entries[0], 1).partial = true;
  EXPECT_THAT(Verdict(job), AllOf(StartsWith("wrong frame:"), HasSubstr("B of partial results")));
}

TEST(Frames, TooLarge) {
  Job job = Proved(Kind::kAllGather, "bruck", 4);
  --job.target.slot_bytes;
  EXPECT_THAT(Verdict(job), StartsWith("frame too large:"));
}

TEST(Result, WrongChunk) {
  Job job = Proved(Kind::kAllToAll, "direct", 3);
  ASSERT_TRUE(Inject(Fault::kWrongChunk, job));
  EXPECT_THAT(Verdict(job), StartsWith("wrong result: out[0+32768] of rank 1\n"
                                       "  expected r0.in[32768+32768]\n"
                                       "  actual   r0.in[65536+32768]\n"
                                       "  written by rank 1 #"));
}

TEST(Result, OutputNeverWritten) {
  Job job = Proved(Kind::kBroadcast, "direct", 2, kInPlace);
  job.plans[0].call.in_place = false;
  EXPECT_THAT(Verdict(job), HasSubstr("actual   uninitialized"));
}

TEST(Result, TermTwice) {
  Job job = Proved(Kind::kReduce, "ring", 3);
  ForgetLastUses(job.plans[0]);
  const Operand output = {.space = Space::kOutput};
  Append(job.plans[0], {.opcode = Opcode::kReduce, .sync = true, .computes = true},
         {output, {.space = Space::kInput}, output});
  EXPECT_THAT(Verdict(job), HasSubstr("r0.in[0+32768]) + r0.in[0+32768]"));
}

TEST(Result, RanksFoldInDifferentOrders) {
  Job job = Proved(Kind::kAllReduce, "oneshot", 3);
  job.folds_in_rank_order = false;
  Plan& plan = job.plans[2];
  const Wqe& fold = First(plan, Opcode::kRecvReduce);
  std::swap(Source(plan, fold, 0), Source(plan, fold, 2));
  EXPECT_THAT(Verdict(job), HasSubstr("exactly as on rank 0"));
}

TEST(Result, NotInRankOrder) {
  Job job = Proved(Kind::kReduce, "ring", 3);
  job.folds_in_rank_order = true;
  EXPECT_THAT(Verdict(job), HasSubstr("exactly in this order"));
}

TEST(Result, PartialResultInTheCallsOwnType) {
  for (const DataType type : {DataType::kFloat16, DataType::kFloat8e5m2, DataType::kInt8}) {
    // So many terms take a chain of entries, which passes the sum on in scratch.
    for (const auto& [name, ranks] : {std::pair{"ring", 3}, {"direct", kMaxOperands + 1}}) {
      Job job = Proved(Kind::kReduce, name, ranks, {.type = type, .op = ReduceOp::kAvg});
      ASSERT_TRUE(Inject(Fault::kNarrowPartials, job));
      job.folds_in_rank_order = false;
      EXPECT_THAT(Verdict(job),
                  HasSubstr(absl::StrFormat("actual   %s((%s(r", Name(type), Name(type))));
    }
  }
}

TEST(Multicast, OfDataThatDiffers) {
  for (const auto& [kind, verdict] : {std::pair{Kind::kAllToAll, "bad multicast:"},
                                      {Kind::kAllReduce, "malformed plan: an entry repeats"}}) {
    Job job = Proved(kind, "direct", 3);
    ASSERT_TRUE(Inject(Fault::kFalseMulticast, job));
    EXPECT_THAT(Verdict(job), StartsWith(verdict));
  }
}

TEST(Frames, OfPartialResultsTakenForInputsOfTheSameSize) {
  Job job = Proved(Kind::kReduce, "ring", 3);
  Source(job.plans[0], First(job.plans[0], Opcode::kRecvReduce)).partial = false;
  EXPECT_THAT(Verdict(job), AllOf(StartsWith("wrong frame:"), HasSubstr("of partial results")));
}

TEST(Result, AverageDividesOnceAtTheEnd) {
  const Job proved = Proved(Kind::kReduce, "ring", 3, kAverage);
  for (const auto& [early, last] : {std::pair{false, false}, {true, false}, {true, true}}) {
    Job job = proved;
    First(job.plans[2], Opcode::kRecvReduceSend).completes = early;
    First(job.plans[0], Opcode::kRecvReduce).completes = last;
    EXPECT_THAT(Verdict(job),
                AllOf(StartsWith("wrong result:"), HasSubstr(") / 3), in any order")));
  }
}

TEST(Result, PreMulSumScalesOnce) {
  Job job = Proved(Kind::kAllReduce, "direct", 1, kPreMulSum);
  job.plans[0].call.in_place = true;
  EXPECT_EQ(Verdict(job), "");
  ForgetLastUses(job.plans[0]);
  Append(job.plans[0], {.opcode = Opcode::kCopy, .sync = true, .computes = true},
         {{.space = Space::kInput}, {.space = Space::kOutput}});
  EXPECT_THAT(Verdict(job), HasSubstr("actual   float32(r0.scalar*float32(r0.scalar*r0.in["));
}

TEST(Read, Uninitialized) {
  Job job = Proved(Kind::kBroadcast, "direct", 2);
  job.plans[0].scratch_units = 4;
  Source(job.plans[0], First(job.plans[0], Opcode::kSend)).space = Space::kScratch;
  EXPECT_THAT(Verdict(job), StartsWith("bad read: tmp[0+32768] is uninitialized"));
}

TEST(Read, AsAnotherType) {
  Job job = Proved(Kind::kReduce, "direct", kMaxOperands + 1, kAverage);
  Source(job.plans[0], job.plans[0].entries.back()).partial = false;
  EXPECT_THAT(Verdict(job), HasSubstr("was written as another type"));
}

TEST(Read, AfterLastUse) {
  Job job = Proved(Kind::kAllGather, "bruck", 4);
  Destination(job.plans[1], First(job.plans[1], Opcode::kRecv)).last_use = true;
  EXPECT_THAT(Verdict(job), HasSubstr("is read after its last use"));
}

TEST(Barrier, RankThatHearsFromNobody) {
  Job job = Proved(Kind::kBroadcast, "direct", 3, {.length = Length::kEmpty});
  for (Plan& plan : job.plans) plan.call.kind = Kind::kBarrier;
  EXPECT_EQ(Verdict(job), "leaky barrier: rank 0 may leave before rank 1 has come");
}

TEST(Barrier, RoundThatDoesNotWaitForTheLast) {
  Job job = Proved(Kind::kBarrier, "recursive-doubling", 4);
  for (Wqe& entry : job.plans[0].entries) {
    entry.wqe_sync = kNoEntry;
    entry.fence = entry.sync = entry.rx_sync = false;
  }
  // Rank 2 hears of rank 1 only through this send, which now passes on nothing that rank 0 heard.
  Plan& plan = job.plans[0];
  Wqe& forward = First(plan, Opcode::kRecvReduceSend);
  const Operand peer = plan.Destinations(forward).back();
  ASSERT_GT(forward.destinations, 1);
  --forward.destinations;
  forward.opcode = Opcode::kRecvReduce;
  Append(plan, {.opcode = Opcode::kCopySend, .computes = true}, {{.space = Space::kInput}, peer});
  EXPECT_EQ(Verdict(job), "leaky barrier: rank 2 may leave before rank 1 has come");
  plan.entries.back().rx_sync = true;
  EXPECT_EQ(Verdict(job), "");
}

TEST(Structure, EachRule) {
  const Job proved = Proved(Kind::kAllGather, "bruck", 5, {.length = Length::kShortTail});
  const auto send = [](Plan& plan) -> Wqe& { return First(plan, Opcode::kSend); };
  const std::pair<const char*, std::function<void(Plan&)>> mutations[] = {
      {"plan of another rank", [](Plan& p) { p.rank = 1; }},
      {"slices differently", [](Plan& p) { ++p.slicing.window; }},
      {"wrong number of iterations", [](Plan& p) { --p.slicing.iterations; }},
      {"do not cover its entries", [](Plan& p) { --p.subgraphs.back().end; }},
      {"operands that it does not have", [](Plan& p) { p.operands.pop_back(); }},
      {"not earlier in its subgraph", [](Plan& p) { p.entries[0].wqe_sync = 0; }},
      {"parts that are out of bounds", [](Plan& p) { p.entries[0].part = 1; }},
      {"out of bounds in the caller's", [](Plan& p) { Source(p, p.entries[0]).index = 1; }},
      {"out of bounds in scratch", [](Plan& p) { p.scratch_units = 8; }},
      {"writes to the input", [](Plan& p) { Destination(p, p.entries[0]) = {}; }},
      {"needs a kernel", [](Plan& p) { p.call.op = ReduceOp::kPreMulSum; }},
      {"opcode that does not describe", [&](Plan& p) { send(p).opcode = Opcode::kRecv; }},
      {"lane that does not exist", [&](Plan& p) { Destination(p, send(p)).index = 5; }},
      {"lane that does not exist", [&](Plan& p) { Destination(p, send(p)).channel = kChannels; }},
      {"wrong type",
       [](Plan& p) { std::ranges::for_each(p.operands, [](Operand& o) { o.partial = true; }); }},
      {"writes over part of a source",
       [](Plan& p) {
         Append(p, {.blocks = 2},
                {{.space = Space::kOutput}, {.index = 1, .space = Space::kOutput}});
       }},
      {"shares scratch with another subgraph",
       [](Plan& p) {
         p.subgraphs.push_back({p.subgraphs.back().end, p.subgraphs.back().end});
         Append(p, {}, {{.space = Space::kInput}, {.space = Space::kScratch}});
       }},
      {"shares one direction of a lane with another subgraph",
       [&](Plan& p) {
         p.subgraphs.push_back({p.subgraphs.back().end, p.subgraphs.back().end});
         Append(p, {.opcode = Opcode::kSend}, {{.space = Space::kInput}, Destination(p, send(p))});
       }},
  };
  for (const auto& [complaint, mutate] : mutations) {
    Job job = proved;
    mutate(job.plans[3]);
    EXPECT_THAT(Verdict(job), AllOf(StartsWith("malformed plan:"), HasSubstr(complaint)));
  }
}

TEST(Structure, AllToAllVMixesCounts) {
  Job job = Proved(Kind::kAllToAllV, "direct", 3);
  Source(job.plans[0], First(job.plans[0], Opcode::kCopy)).index = 1;
  EXPECT_THAT(Verdict(job), HasSubstr("mixes blocks whose counts differ"));
}

}  // namespace
}  // namespace hccl
