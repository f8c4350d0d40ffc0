// Tries the kernels' cheaper ways at the edges of where they are exact. One NaN sends a whole block
// the slower way, so random awkward values seldom reach them.
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "base/partial_type.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "offload/kernels/check.h"
#include "offload/kernels/reduce.h"
#include "support/reference.h"

namespace hccl::kernel_test {
namespace {

using enum DataType;
using enum ReduceOp;

constexpr std::array kFloatTypes = {kFloat8e4m3, kFloat8e5m2, kFloat16,
                                    kBfloat16,   kFloat32,    kFloat64};
constexpr size_t kWidestBlock = 64;  // In elements.

Bytes FiniteValues(DataType type, size_t count, uint64_t seed) {
  std::vector<double> values = reference::Decode(type, reference::AwkwardValues(type, count, seed));
  for (double& value : values) value = std::isfinite(value) ? value : 1;
  return reference::Encode(type, values);
}

TEST(ShortcutsTest, EveryPairOfFinite8BitFloats) {
  for (DataType type : {kFloat8e4m3, kFloat8e5m2}) {
    std::vector<Bytes> inputs;
    for (int shift : {0, 8}) {
      std::vector<double> values = reference::Decode(type, Counting(type, shift));
      for (double& value : values) value = std::isfinite(value) ? value : 0;
      inputs.push_back(reference::Encode(type, values));
    }
    Check({type, kSum, inputs});
    Check({type, kProd, inputs});
    for (uint32_t divisor : {2, 3}) {
      Check({type, kAvg, inputs, {.num_outputs = 1, .divisor = divisor}});
    }
    Check({type,
           kPreMulSum,
           inputs,
           {.num_outputs = 1, .scaled_inputs = 3},
           reference::Encode(type, {0.21875})});
  }
}

TEST(ShortcutsTest, EachDroppedBitBreaksATieOf8BitFloats) {
  for (DataType type : {kFloat8e4m3, kFloat8e5m2}) {
    const std::vector<double> values = reference::Decode(type, Counting(type));
    std::vector<double> probes;
    for (size_t i = 1; std::isfinite(values[i]); ++i) {
      const double half_step = (values[i] - values[i - 1]) / 2;
      for (double tie : {values[i] - half_step, -values[i] - half_step}) {
        for (int bit = 1; bit < 24; ++bit) {
          const double nudge = std::ldexp(1, std::ilogb(tie) - bit);
          probes.insert(probes.end(), {tie - nudge, tie, tie + nudge});
        }
      }
    }
    Check({type,
           kSum,
           {reference::Encode(kFloat32, probes)},
           {.num_outputs = 1, .partial_inputs = 1}});
  }
}

// The last input has one NaN, so the blocks before and after it take the cheaper way.
TEST(ShortcutsTest, FiniteFloatsAroundOneNan) {
  uint64_t seed = 0;
  for (DataType type : kFloatTypes) {
    for (ReduceOp op : {kSum, kAvg, kPreMulSum, kProd, kMin, kMax}) {
      for (uint32_t ranks : {2, 3, 8, 16}) {
        Case c{.type = type, .op = op, .placement_seed = ++seed};
        for (uint32_t i = 0; i < ranks; ++i) c.inputs.push_back(FiniteValues(type, 700, ++seed));
        reference::Encode(type, std::numeric_limits<double>::quiet_NaN(),
                          &c.inputs.back()[seed % 500 * SizeOf(type)]);
        c.shape.divisor = op == kAvg ? ranks : 1;
        c.shape.scaled_inputs = op == kPreMulSum ? (1U << ranks) - 1 : 0;
        c.shape.num_outputs = ranks == 3 ? 2 : 1;
        c.shape.stream = ranks == 8;
        c.scalar = reference::Encode(type, {0.4375});
        c.overwrites[0] = 0;
        Check(c);
      }
    }
  }
}

TEST(ShortcutsTest, MinAndMaxOfEvery16BitFloat) {
  for (DataType type : {kFloat16, kBfloat16}) {
    const std::vector<Bytes> inputs = {Counting(type), reference::AwkwardValues(type, 0x10000, 1)};
    for (ReduceOp op : {kMin, kMax}) Check({type, op, inputs});
  }
}

// Each block has one element whose first factors are tiny and whose last are huge, or the reverse.
// Its neighbours are ordinary, or have a factor of zero.
TEST(ShortcutsTest, ProductsThatLeaveTheRangeAndComeBack) {
  const std::array<std::pair<double, double>, kFloatTypes.size()> extremes = {
      {{0x1p-9, 448},
       {0x1p-16, 57344},
       {0x1p-24, 65504},
       {0x1.6ap-45, 0x1.56p44},
       {0x1.6a09e6p-45, 0x1.555556p44},
       {0x1.6a09e667f3bcdp-350, 0x1.5555555555555p349}}};
  for (size_t t = 0; t < kFloatTypes.size(); ++t) {
    const DataType type = kFloatTypes[t];
    const auto [tiny, huge] = extremes[t];
    for (size_t ranks = 2; ranks <= 16; ++ranks) {
      std::vector<Bytes> inputs;
      for (size_t rank = 0; rank < ranks; ++rank) {
        Bytes& input = inputs.emplace_back(
            reference::Encode(type, std::vector<double>(2 * ranks * kWidestBlock, -1.25)));
        for (size_t block = 0; block < 2 * ranks; ++block) {
          const auto set = [&](size_t lane, double value) {
            const size_t index = block * kWidestBlock + lane % kWidestBlock;
            reference::Encode(type, value, &input[index * SizeOf(type)]);
          };
          set(7 * block, (rank <= block / 2) == (block % 2 == 0) ? tiny : huge);
          set(7 * block + 1 + rank, rank % 3 == 0 ? 0 : 1.5);
        }
      }
      const Case c = {type, kProd, inputs};
      Check(c);
      const Bytes expected = ExpectedOutput(c);
      for (const auto& [name, targets] : InstructionSets()) {
        hwy::SetSupportedTargetsForTest(targets);
        ASSERT_TRUE(ReduceInAChain(type, kProd, inputs, ranks) == expected)
            << name << " " << Name(type) << " on " << ranks;
      }
    }
  }
}

// With an exact division, `sums` give the expected averages. Each is passed as one partial result,
// and if the divisor allows, also as that many raw terms.
void CheckAverages(DataType type, const std::vector<__int128>& sums, uint32_t divisor) {
  const auto array_of = [&](size_t size, auto value_of) {
    Bytes array(sums.size() * size);
    for (size_t i = 0; i < sums.size(); ++i) {
      const __int128 value = value_of(sums[i]);
      std::memcpy(&array[i * size], &value, size);
    }
    return array;
  };
  const Bytes expected = array_of(SizeOf(type), [&](__int128 sum) { return sum / divisor; });
  std::vector<Bytes> terms;
  for (uint32_t rank = 0; divisor <= 16 && rank < divisor; ++rank) {
    terms.push_back(array_of(SizeOf(type), [&](__int128 sum) {
      return sum < 0 ? (sum - rank) / divisor : (sum + rank) / divisor;
    }));
  }
  const Bytes partial = array_of(PartialTypeOf(type, kAvg).size, [](__int128 sum) { return sum; });
  for (const auto& [name, targets] : InstructionSets()) {
    hwy::SetSupportedTargetsForTest(targets);
    if (!terms.empty()) {
      CheckOnCurrentSet({type, kAvg, terms, {.num_outputs = 1, .divisor = divisor}}, expected);
    }
    Bytes result(expected.size());
    const std::byte* input = partial.data();
    std::byte* output = result.data();
    FindReduceKernel(type, kAvg)({.inputs = &input,
                                  .outputs = &output,
                                  .count = sums.size(),
                                  .num_inputs = 1,
                                  .num_outputs = 1,
                                  .partial_inputs = 1,
                                  .divisor = divisor,
                                  .ranks = divisor});
    ASSERT_TRUE(result == expected) << name << " " << Name(type) << " on " << divisor;
  }
}

// The least and the greatest value.
std::pair<__int128, __int128> RangeOf(DataType type) {
  const __int128 values = __int128{1} << 8 * SizeOf(type);
  const bool is_signed = type == kInt8 || type == kInt16 || type == kInt32 || type == kInt64;
  return is_signed ? std::pair(-values / 2, values / 2 - 1) : std::pair(__int128{0}, values - 1);
}

TEST(ShortcutsTest, EverySumOfUpTo16BytesHasItsAverage) {
  for (DataType type : {kInt8, kUint8}) {
    const auto [least, greatest] = RangeOf(type);
    for (uint32_t divisor = 1; divisor <= 16; ++divisor) {
      std::vector<__int128> sums;
      for (__int128 sum = least * divisor; sum <= greatest * divisor; ++sum) sums.push_back(sum);
      CheckAverages(type, sums, divisor);
    }
  }
}

TEST(ShortcutsTest, SumsBesideAMultipleOfTheDivisorHaveTheirAverage) {
  std::mt19937_64 random(1);
  std::vector<uint32_t> divisors = {1, 2, 3, 5, 6, 7, 10, 11, 12, 13, 14};
  for (int bits = 4; bits <= 19; ++bits) {
    const uint32_t power = 1U << bits;
    divisors.insert(divisors.end(), {power / 2 + 1, power - 1, power,
                                     power - static_cast<uint32_t>(random() % (power / 2))});
  }
  for (DataType type : {kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64, kUint64}) {
    const auto [least, greatest] = RangeOf(type);
    std::vector<__int128> quotients;
    for (int i = 0; i < 64; ++i) {
      const __int128 power = __int128{1} << i;
      quotients.insert(quotients.end(), {least + i, greatest - i, power, -power, i - 32,
                                         least + random() % (greatest - least)});
    }
    for (uint32_t divisor : divisors) {
      std::vector<__int128> sums;
      for (__int128 quotient : quotients) {
        for (__int128 sum = quotient * divisor - 1; sum <= quotient * divisor + 1; ++sum) {
          if (sum >= least * divisor && sum <= greatest * divisor) sums.push_back(sum);
        }
      }
      CheckAverages(type, sums, divisor);
    }
  }
}

}  // namespace
}  // namespace hccl::kernel_test
