// hccl-perf's expected results, against the scalar reference, up to far more ranks than can run.
#include "pattern.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "support/reference.h"

namespace hccl::perf {
namespace {

using reference::Bytes;

constexpr size_t kCount = 64;

template <typename Id, typename Names>
Id Lookup(const Names& names, const std::string& name, const std::string& alias) {
  const auto matches = [&](const char* other) { return other == name || other == alias; };
  return static_cast<Id>(std::find_if(names.begin(), names.end(), matches) - names.begin());
}

Bytes Values(const Pattern& pattern, const Type& type, int source) {
  Bytes values(kCount * type.size);
  pattern.Write(source, 1000, kCount, values.data());
  return values;
}

void ExpectExact(const Type& type, const Op& op, int ranks) {
  SCOPED_TRACE(testing::Message() << op.name << " of " << type.name << ", ranks: " << ranks);
  const auto data_type = Lookup<DataType>(kDataTypeNames, type.name, type.alias);
  const auto reduce_op = Lookup<ReduceOp>(kReduceOpNames, op.name, op.alias);
  ASSERT_EQ(MakesSense(type, op), Supports(data_type, reduce_op));
  if (!MakesSense(type, op)) return;

  const Pattern pattern({.type = type, .op = op}, ranks);
  std::vector<Bytes> inputs;
  reference::Scaling scaling;
  for (int rank = 0; rank < ranks; ++rank) {
    inputs.push_back(Values(pattern, type, rank));
    const uint64_t scalar = PreMulScalar(type, rank);
    std::memcpy(scaling.scalars.emplace_back(type.size).data(), &scalar, type.size);
  }
  const Bytes expected = Values(pattern, type, Pattern::kReduced);
  EXPECT_TRUE(reference::Reduce(data_type, reduce_op, inputs, scaling) == expected);
  if (op.id == hcclAvg || op.id == kPreMulSum) return;

  // In the other order, and rounded at every step.
  Bytes partial = inputs.back();
  for (int rank = ranks - 2; rank >= 0; --rank) {
    partial = reference::Reduce(data_type, reduce_op, {partial, inputs[rank]});
  }
  EXPECT_TRUE(partial == expected);
  if (op.id == hcclMax || op.id == hcclMin) return;
  const std::vector<double> decoded = reference::Decode(data_type, expected);
  EXPECT_GT(std::set(decoded.begin(), decoded.end()).size(), 1);
}

TEST(PatternTest, IsExactInAnyOrderAndVaried) {
  for (const Type& type : kTypes) {
    for (const Op& op : kOps) {
      for (const int ranks : {1, 2, 7, 130}) ExpectExact(type, op, ranks);
    }
  }
}

TEST(PatternTest, CountsWrongElements) {
  constexpr size_t kLong = 5000;
  const Type& type = kTypes[4];
  const Pattern pattern({.type = type, .op = kOps[0]}, 2);
  Bytes values(kLong * type.size);
  pattern.Write(1, 7, kLong, values.data());
  EXPECT_EQ(pattern.Compare(1, 7, kLong, values.data()).wrong, 0);
  EXPECT_EQ(pattern.Compare(0, 7, kLong, values.data()).wrong, kLong) << "another rank";
  EXPECT_EQ(pattern.Compare(1, 8, kLong, values.data()).wrong, kLong) << "the next iteration";
  EXPECT_EQ(pattern.Compare(1, 7 + 1024, kLong, values.data()).wrong, kLong) << "another slice";
  values.front() ^= std::byte{1};
  values.back() ^= std::byte{1};
  EXPECT_EQ(pattern.Compare(1, 7, kLong, values.data()).wrong, 2);
}

}  // namespace
}  // namespace hccl::perf
