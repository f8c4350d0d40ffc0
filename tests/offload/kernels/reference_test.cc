// Anchors the reference to values known from the formats' definitions.
#include "support/reference.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "gtest/gtest.h"

namespace hccl::reference {
namespace {

using enum DataType;
using enum ReduceOp;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

uint64_t BitsOf(const Bytes& element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element.data(), element.size());
  return bits;
}

struct Known {
  DataType type;
  double value;
  uint64_t bits;
};

TEST(ReferenceTest, ConvertsExactValuesBothWays) {
  const std::vector<Known> cases = {
      {kFloat16, 1, 0x3c00},         {kFloat16, 65504, 0x7bff},
      {kFloat16, 0x1p-24, 0x0001},   {kFloat16, -kInfinity, 0xfc00},
      {kBfloat16, -2, 0xc000},       {kBfloat16, 3.140625, 0x4049},
      {kBfloat16, 0x1p-133, 0x0001}, {kFloat8e4m3, 1, 0x38},
      {kFloat8e4m3, 448, 0x7e},      {kFloat8e4m3, 0x1p-9, 0x01},
      {kFloat8e5m2, 57344, 0x7b},    {kFloat8e5m2, 0x1p-16, 0x01},
      {kFloat8e5m2, -0.0, 0x80},     {kFloat8e5m2, kInfinity, 0x7c},
      {kFloat32, 0x1p-149, 1},       {kFloat32, 0.1F, std::bit_cast<uint32_t>(0.1F)},
      {kFloat64, 0x1p-1074, 1},      {kFloat64, 0.1, std::bit_cast<uint64_t>(0.1)},
      {kInt8, -128, 0x80},           {kUint64, 0x1p63, uint64_t{1} << 63}};
  for (const auto& [type, value, bits] : cases) {
    const Bytes element = Encode(type, {value});
    EXPECT_EQ(BitsOf(element), bits) << Name(type) << " " << value;
    EXPECT_EQ(Decode(type, element.data()), value) << Name(type);
  }
}

TEST(ReferenceTest, RoundsToNearestEvenAndOverflows) {
  const std::vector<Known> cases = {
      {kFloat16, 2049, 0x6800},   {kFloat16, 2051, 0x6802},        {kFloat16, 65519, 0x7bff},
      {kFloat16, 65520, 0x7c00},  {kFloat16, 0x1p-25, 0x0000},     {kFloat16, 0x3p-25, 0x0002},
      {kBfloat16, 257, 0x4380},   {kBfloat16, 257.01, 0x4381},     {kBfloat16, 259, 0x4382},
      {kFloat8e4m3, 1e9, 0x7e},   {kFloat8e4m3, -kInfinity, 0xfe}, {kFloat8e5m2, 61440, 0x7c},
      {kFloat8e4m3, -kNan, 0x7f}, {kFloat8e5m2, -kNan, 0x7e},      {kFloat16, -kNan, 0x7e00},
      {kBfloat16, -kNan, 0x7fc0}, {kFloat32, -kNan, 0x7fc00000}};
  for (const auto& [type, value, bits] : cases) {
    EXPECT_EQ(BitsOf(Encode(type, {value})), bits) << Name(type) << " " << value;
  }
}

TEST(ReferenceTest, ReducesKnownValues) {
  struct Case {
    DataType type;
    ReduceOp op;
    std::vector<double> values;
    double result;
  };
  const std::vector<Case> cases = {
      {kBfloat16, kSum, {256, 1, 1}, 258},  // 256 if rounded at each step.
      {kFloat32, kSum, {0x1p24, 1, 1}, 0x1p24},
      {kFloat32, kSum, {1, 1, 0x1p24}, 0x1p24 + 2},
      {kFloat16, kAvg, {60000, 60000}, 60000},
      {kFloat8e4m3, kProd, {-448, 2}, -448},
      {kFloat32, kMin, {0.0, -0.0}, -0.0},
      {kFloat32, kMax, {-0.0, 0.0}, 0.0},
      {kFloat64, kMax, {1, kNan, 2}, kNan},
      {kInt8, kSum, {100, 100}, -56},
      {kInt8, kAvg, {100, 100}, 100},
      {kFloat32, kSum, {0x1p127, 0x1p127, -0x1p127}, 0x1p127},
      {kFloat64, kAvg, {0x1p1023, 0x1p1023}, 0x1p1023},
      {kFloat32, kProd, {0x1p-100, 0x1p-100, 0x3p120}, 0x3p-80},
      {kInt32, kAvg, {-3, -4}, -3},
      {kInt16, kMin, {1, -1}, -1},
      {kUint16, kMin, {1, 65535}, 1},
      {kUint8, kBxor, {12, 10}, 6},
      {kBool, kSum, {1, 1}, 1},
      {kBool, kProd, {1, 0}, 0},
      {kBool, kBxor, {1, 1, 1}, 1}};
  for (const auto& [type, op, values, result] : cases) {
    std::vector<Bytes> inputs;
    inputs.reserve(values.size());
    for (double value : values) inputs.push_back(Encode(type, {value}));
    EXPECT_EQ(BitsOf(Reduce(type, op, inputs)), BitsOf(Encode(type, {result})))
        << Name(type) << " " << Name(op) << " " << result;
  }
}

TEST(ReferenceTest, EachRankHasItsOwnScalar) {
  const auto half = [](double value) { return Encode(kFloat16, {value}); };
  const Bytes sum =
      Reduce(kFloat16, kPreMulSum, {half(3), half(5), half(7)}, {{half(0.5), {}, half(-2)}});
  EXPECT_EQ(Decode(kFloat16, sum.data()), -7.5);
}

TEST(ReferenceTest, ExactInputsSurviveAnyOrderAndRoundingAtEachStep) {
  for (DataType type : {kFloat8e5m2, kFloat8e4m3, kBfloat16, kFloat16, kFloat32}) {
    for (ReduceOp op : {kSum, kProd}) {
      for (int ranks : {2, 7, 33}) {
        const std::vector<Bytes> inputs = ExactInputs(type, op, ranks, 200, ranks);
        Bytes total = inputs.back();
        for (int rank = ranks - 2; rank >= 0; --rank) {
          total = Reduce(type, op, {total, inputs[rank]});
        }
        EXPECT_TRUE(total == Reduce(type, op, inputs)) << Name(type) << " " << Name(op);
        EXPECT_TRUE(total != inputs[0]);
      }
    }
  }
}

}  // namespace
}  // namespace hccl::reference
