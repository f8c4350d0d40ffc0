// The bookkeeping of hcclMemAlloc memory and of registrations.
#include <random>

#include "base/range_index.h"
#include "base/shared_heap.h"
#include "gmock/gmock.h"

namespace hccl {
namespace {

TEST(SharedHeap, NamesItsLimit) {
  SharedHeap heap(2);
  const std::span<std::byte> first = *heap.Allocate(1);
  ASSERT_TRUE(heap.Allocate(1).ok());
  EXPECT_THAT(heap.Allocate(1).status().ToString(),
              testing::HasSubstr("2 blocks from hcclMemAlloc, which is the limit"));
  heap.Free(first.data());
  EXPECT_TRUE(heap.Allocate(1).ok());
}

TEST(SharedHeap, GivesZeroedBlocksThatShareNoByte) {
  SharedHeap heap;
  std::mt19937 random(1);
  std::map<uint64_t, std::span<std::byte>> live;  // By offset.
  for (int step = 0; step < 2000; ++step) {
    if (live.size() > random() % 40) {
      heap.Free(live.extract(std::next(live.begin(), random() % live.size())).mapped().data());
      continue;
    }
    const std::span<std::byte> block = *heap.Allocate(1 + random() % (size_t{1} << random() % 28));
    for (std::byte* end : {&block.front(), &block.back()}) {
      ASSERT_EQ(std::exchange(*end, std::byte{1}), std::byte{0});
    }
    ASSERT_TRUE(live.emplace(heap.OffsetOf(block).value_or(0), block).second);
    uint64_t end = 0;
    for (const auto& [offset, each] : live) {
      ASSERT_GE(offset, std::exchange(end, offset + each.size()));
    }
  }
}

TEST(RangeIndex, AgreesWithALookAtEveryRange) {
  const std::vector<std::byte> memory(600);
  std::mt19937 random(1);
  const auto some_range = [&] {
    return std::span(memory).subspan(random() % 60 * 5, 1 + random() % (size_t{1} << random() % 9));
  };
  const auto is_odd = [](uint64_t id) { return id % 2 == 1; };
  RangeIndex<uint64_t> index;
  std::map<uint64_t, std::span<const std::byte>> all;
  for (uint64_t id = 1; id < 2000; ++id) {
    index.Add(id, all[id] = some_range(), id);
    if (all.size() > 50) {
      const auto removed = all.extract(std::next(all.begin(), random() % all.size()));
      index.Remove(removed.key(), removed.mapped());
    }
    const std::span<const std::byte> wanted = some_range();
    uint64_t newest = 0;
    std::vector<uint64_t> overlapping;
    for (const auto& [each, range] : all) {
      if (is_odd(each) && range.begin() <= wanted.begin() && wanted.end() <= range.end()) {
        newest = each;
      }
      if (range.begin() < wanted.end() && wanted.begin() < range.end()) overlapping.push_back(each);
    }
    ASSERT_EQ(index.NewestHolding(wanted, is_odd), newest);
    std::vector<uint64_t> found = index.Overlapping(wanted);
    std::ranges::sort(found);
    ASSERT_EQ(found, overlapping);
  }
}

}  // namespace
}  // namespace hccl
