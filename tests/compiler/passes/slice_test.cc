#include <set>

#include "compiler/passes/drafts.h"

namespace hccl {
namespace {

StatusOr<Slicing> SlicingOf(const Collective& call, int parts, int widest) {
  Draft draft = DraftOf(call);
  draft.target = {.slot_bytes = 4096, .slots = 8};
  draft.schedule.Divide(parts, widest);
  EXPECT_TRUE(Lower(draft).ok());
  HCCL_RETURN_IF_ERROR(Slice(draft));
  return draft.plan.slicing;
}

TEST(Slice, CoversAnyCountInTheFewestIterationsThatFitASlot) {
  for (const auto& [parts, widest] : {std::pair{1, 1}, {3, 1}, {8, 4}, {1, 7}}) {
    const uint64_t most = uint64_t{1024} / widest * parts;
    for (const uint64_t count : {0UL, 1UL, 2UL, most - 1, most, most + 1, (1UL << 40) + 1}) {
      SCOPED_TRACE(testing::Message() << count << " in " << parts << " parts");
      const Slicing slicing = SlicingOf({.count = count}, parts, widest).value();
      EXPECT_LE(slicing.slice * widest * sizeof(float), 4096);
      EXPECT_GE(slicing.iterations * slicing.parts * slicing.slice, count);
      EXPECT_EQ(slicing.iterations, std::max((count + most - 1) / most, 1UL));
      EXPECT_EQ(slicing.window, 4);
    }
  }
}

TEST(SizeClass, IsAtMostAnEighthAboveTheCount) {
  std::set<uint64_t> classes;
  for (uint64_t count = 0; count <= 4096; ++count) {
    const uint64_t size_class = SizeClassOf(count);
    ASSERT_GE(size_class, count);
    ASSERT_LE(size_class, count + count / 8);
    ASSERT_EQ(SizeClassOf(size_class), size_class);
    if (count > 2048) classes.insert(size_class);
  }
  EXPECT_EQ(classes.size(), 8);
}

TEST(Slice, GivesACountTheSameCutFromAnyOtherCountsSlicing) {
  const Slicing other = SlicingOf({.count = 1 << 20}, 3, 1).value();
  for (const uint64_t count : {0, 1, 47, 3072, 3073, 1'000'003}) {
    const Slicing own = SlicingOf({.count = count}, 3, 1).value();
    EXPECT_EQ(other.For(count).slice, own.slice);
    EXPECT_EQ(other.For(count).iterations, own.iterations);
  }
}

TEST(Slice, CutsEvenlyAndOnCacheLines) {
  EXPECT_EQ(SlicingOf({.count = 1030}, 1, 1)->slice, 528);
  EXPECT_EQ(SlicingOf({.count = 12}, 4, 1)->slice, 3);
}

TEST(Slice, FillsSlotsWithTheTypeThatTravels) {
  EXPECT_EQ(SlicingOf({.kind = Kind::kAllToAllV}, 1, 1)->slice, 1024);
  const Collective widened = {
      .count = 1 << 20, .type = DataType::kFloat16, .op = ReduceOp::kPreMulSum};
  EXPECT_EQ(SlicingOf(widened, 1, 1)->slice, 1024);
}

TEST(Slice, RefusesAMessageOfMoreChunksThanASlotHasElements) {
  EXPECT_TRUE(SlicingOf({.count = 1}, 1, 1024).ok());
  EXPECT_EQ(ResultOf(SlicingOf({.count = 1}, 1, 1025).status()), hcclInvalidUsage);
}

}  // namespace
}  // namespace hccl
