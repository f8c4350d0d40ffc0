// Compares the kernels with the reference, bit for bit, on each instruction set that the CPU has.
#include "offload/kernels/reduce.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>
#include <optional>
#include <random>

#include "base/partial_type.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "offload/kernels/check.h"
#include "offload/kernels/float_mode.h"
#include "support/reference.h"

namespace hccl::kernel_test {
namespace {

using enum DataType;
using enum ReduceOp;

// Awkward values, with every option of Reduction drawn at random.
Case RandomCase(DataType type, ReduceOp op, size_t count, uint64_t seed) {
  std::mt19937 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  Case c{.type = type, .op = op, .placement_seed = seed};
  const int num_inputs = below(2) == 0 ? 2 : 1 + below(below(2) == 0 ? 4 : 16);
  c.shape.num_outputs = 1 + below(2);
  c.shape.stream = below(3) == 0;
  // Partial results of other types have a test of their own.
  const bool has_partials =
      IsNarrowFloat(type) && (op == kSum || op == kAvg || op == kPreMulSum) && below(2) == 0;
  if (has_partials) {
    c.shape.partial_inputs = below(size_t{1} << num_inputs);
    c.shape.partial_outputs =
        below(2) == 0 && (op != kPreMulSum || type != kBfloat16 || num_inputs == 1);
  }
  if (op == kAvg && !c.shape.partial_outputs) {
    constexpr std::array<uint32_t, 6> kFurtherRanks = {0, 0, 1, 5, 200, 500000};
    c.shape.divisor = num_inputs + kFurtherRanks[below(kFurtherRanks.size())];
  }
  if (op == kPreMulSum) {
    c.shape.scaled_inputs = below(size_t{1} << num_inputs) & ~c.shape.partial_inputs;
    c.scalar = reference::AwkwardValues(type, 1, random());
  }
  for (int i = 0; i < num_inputs; ++i) {
    const Bytes values = reference::AwkwardValues(c.InputType(i), count, random());
    c.inputs.push_back(has_partials ? reference::WithoutOverflow(c.InputType(i), values) : values);
  }
  for (int j = 0; j < c.shape.num_outputs; ++j) {
    const int input = below(num_inputs);
    if (below(2) == 0 && c.InputType(input) == c.OutputType() && input != c.overwrites[0]) {
      c.overwrites[j] = input;
    }
  }
  return c;
}

std::vector<std::pair<DataType, ReduceOp>> SupportedPairs() {
  std::vector<std::pair<DataType, ReduceOp>> pairs;
  for (size_t t = 0; t < kDataTypeNames.size(); ++t) {
    for (size_t o = 0; o < kReduceOpNames.size(); ++o) {
      const auto type = static_cast<DataType>(t);
      const auto op = static_cast<ReduceOp>(o);
      if (Supports(type, op)) pairs.emplace_back(type, op);
    }
  }
  return pairs;
}

TEST(ReduceTest, EachInstructionSetCanBeChosen) {
  for (const auto& [name, targets] : InstructionSets()) std::cout << "Testing " << name << "\n";
#if defined(__x86_64__) && !defined(__AVX2__)  // Otherwise the baseline has vectors.
  EXPECT_TRUE(InstructionSets().contains(hwy::TargetName(HWY_SCALAR)));
#endif
  hwy::SetSupportedTargetsForTest(0);
  for (int64_t target : {HWY_AVX2, HWY_AVX3, HWY_NEON}) {
    EXPECT_EQ(InstructionSets().contains(hwy::TargetName(target)),
              (hwy::SupportedTargets() & target) != 0);
  }
}

TEST(ReduceTest, EveryTypeAndOperationAtSmallCounts) {
  uint64_t seed = 0;
  for (const auto& [type, op] : SupportedPairs()) {
    for (size_t count = 0; count < 600; count += count < 70 ? 1 : 19) {
      Check(RandomCase(type, op, count, ++seed));
    }
  }
}

TEST(ReduceTest, EveryTypeAndOperationAtLargeCounts) {
  uint64_t seed = 0;
  for (const auto& [type, op] : SupportedPairs()) {
    for (size_t count : {4096, 20011}) Check(RandomCase(type, op, count, ++seed));
  }
}

TEST(ReduceTest, EveryPairOf8BitValues) {
  for (const auto& [type, op] : SupportedPairs()) {
    if (SizeOf(type) > 1) continue;
    Check({type,
           op,
           {Counting(type), Counting(type, 8)},
           {.num_outputs = 1, .divisor = op == kAvg ? 2U : 1U}});
  }
}

TEST(ReduceTest, EveryNarrowFloatWidensExactlyAndComesBack) {
  for (DataType type : {kFloat16, kBfloat16, kFloat8e4m3, kFloat8e5m2}) {
    Check({type, kSum, {Counting(type)}, {.num_outputs = 2, .partial_outputs = true}});
    Check({type, kSum, {Counting(type)}});
  }
}

TEST(ReduceTest, EveryTieAndItsNeighboursRoundToNearestEven) {
  for (DataType type : {kFloat16, kBfloat16, kFloat8e4m3, kFloat8e5m2}) {
    const std::vector<double> values = reference::Decode(type, Counting(type));
    std::vector<double> probes;
    for (size_t i = 1; i < size_t{1} << 8 * SizeOf(type); ++i) {
      // Stepping up from a value reaches the tie at overflow too.
      const double half_step = (values[i] - values[i - 1]) / 2;
      for (double tie : {values[i] - half_step, values[i] + half_step}) {
        const auto middle = static_cast<float>(tie);
        probes.insert(probes.end(),
                      {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 2 * middle)});
      }
    }
    Check({type,
           kSum,
           {reference::Encode(kFloat32, probes)},
           {.num_outputs = 1, .partial_inputs = 1}});
  }
}

TEST(ReduceTest, Every16BitFloatInASumOfTwo) {
  for (DataType type : {kFloat16, kBfloat16}) {
    Check({type, kSum, {Counting(type), Counting(type)}});
    Check({type, kSum, {Counting(type), reference::AwkwardValues(type, 0x10000, 1)}});
  }
}

TEST(ReduceTest, StoringPartialResultsChangesNoBits) {
  uint64_t seed = 0;
  for (const auto& [type, op] : SupportedPairs()) {
    if (op == kPreMulSum) continue;
    std::vector<Bytes> inputs(5);
    for (Bytes& input : inputs) {
      input = reference::AwkwardValues(type, 1003, ++seed);
      if (op != kProd) input = reference::WithoutOverflow(type, input);
    }
    const Bytes expected = reference::Reduce(type, op, inputs);
    for (const auto& [name, targets] : InstructionSets()) {
      hwy::SetSupportedTargetsForTest(targets);
      EXPECT_TRUE(ReduceInAChain(type, op, inputs, 5) == expected)
          << name << " " << Name(type) << " " << Name(op);
    }
  }
}

TEST(ReduceTest, PartialSumsBeyondTheRangeLoseAtMostSixBitsAStep) {
  for (const auto& [type, largest, digits] : {std::tuple{kFloat32, 0x1.fffffep127, 24},
                                              {kBfloat16, 0x1.fep127, 24},
                                              {kFloat64, 0x1.fffffffffffffp1023, 53}}) {
    std::vector<double> values = {largest, 1, INFINITY, -largest, 0x1p-130};
    for (int i = 1; i < 80; ++i)
      values.push_back(largest / (i % 2 == 0 ? 1 + i / 7.0 : -i / 3.0 - 1));
    const Bytes input = reference::Encode(type, values);
    values = reference::Decode(type, input);
    for (const uint32_t ranks : {3, 4, 8, 17, 256, 1000}) {
      std::optional<Bytes> first;
      for (const auto& [name, targets] : InstructionSets()) {
        hwy::SetSupportedTargetsForTest(targets);
        const Bytes average = ReduceInAChain(type, kAvg, {input}, ranks);
        EXPECT_TRUE(first.value_or(average) == average) << name;
        first = average;
      }
      const std::vector<double> averages = reference::Decode(type, first.value_or(Bytes()));
      EXPECT_EQ(averages[2], INFINITY);
      for (size_t i = 0; i < values.size(); ++i) {
        if (i == 2) continue;
        EXPECT_NEAR(averages[i] / values[i], 1, ranks * std::ldexp(1, 6 - digits))
            << Name(type) << " " << values[i] << " on " << ranks;
      }
    }
  }
}

TEST(ReduceTest, IntegerAveragesOfTheMostRanksDoNotWrap) {
  hwy::SetSupportedTargetsForTest(0);
  for (const DataType type : {kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64, kUint64}) {
    // All ones, the top bit alone, and all but the top bit.
    Bytes extremes(3 * SizeOf(type), std::byte{0xff});
    std::fill_n(&extremes[SizeOf(type)], SizeOf(type), std::byte{0});
    extremes[2 * SizeOf(type) - 1] = std::byte{0x80};
    extremes.back() = std::byte{0x7f};
    EXPECT_TRUE(ReduceInAChain(type, kAvg, {extremes}, 1 << 19) == extremes) << Name(type);
  }
}

TEST(ReduceTest, IgnoresAndKeepsTheThreadsFloatMode) {
  uint64_t seed = 0;
  for (uint64_t mode : OtherFloatModes()) {
    for (const auto& [type, op] : SupportedPairs()) {
      if (!IsFloat(type) && op != kAvg) continue;
      Case c = RandomCase(type, op, 1001, ++seed);
      c.float_mode = mode;
      Check(c);
    }
  }
}

void CheckAtEveryAlignment(CopyMethod method) {
  for (const auto& [name, targets] : InstructionSets()) {
    hwy::SetSupportedTargetsForTest(targets);
    for (size_t bytes : {0, 1, 31, 63, 64, 65, 127, 128, 200, 4096, 100003}) {
      const Bytes content = reference::AwkwardValues(kUint8, bytes, bytes);
      for (size_t offset = 0; offset < kCacheLine; ++offset) {
        const Placed source(content, (offset * 7 + bytes) % kCacheLine);
        const Placed destination(Bytes(bytes, std::byte{0x5a}), offset);
        Copy(method, destination.data(), source.data(), bytes);
        ASSERT_TRUE(destination.Holds(content)) << name << ", " << bytes << " at " << offset;
      }
    }
  }
}

TEST(CopyTest, Streaming) { CheckAtEveryAlignment(CopyMethod::kStreaming); }
TEST(CopyTest, Vector) { CheckAtEveryAlignment(CopyMethod::kVector); }
TEST(CopyTest, String) { CheckAtEveryAlignment(CopyMethod::kString); }

}  // namespace
}  // namespace hccl::kernel_test
