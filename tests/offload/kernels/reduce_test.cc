// Compares the kernels with the reference, bit for bit, on each instruction set that the CPU has.
#include "offload/kernels/reduce.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <random>

#include "base/partial_type.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "offload/kernels/float_mode.h"
#include "support/reference.h"

namespace hccl {
namespace {

using enum DataType;
using enum ReduceOp;
using reference::Bytes;

constexpr size_t kCacheLine = 64;

// The instruction sets that both this CPU and the library have, by name.
const std::map<std::string, int64_t>& InstructionSets() {
  static const auto sets = [] {
    std::map<std::string, int64_t> found;
    for (int64_t left = hwy::SupportedTargets() | HWY_SCALAR; left != 0; left &= left - 1) {
      hwy::SetSupportedTargetsForTest(left | HWY_SCALAR);
      found[KernelInstructionSet()] = left | HWY_SCALAR;
    }
    return found;
  }();
  return sets;
}

// A copy of an array that starts `offset` bytes into a cache line. Guard bytes surround it, except
// that under ASan it ends with its allocation, which exposes stray reads as well.
class Placed {
 public:
  Placed(const Bytes& array, size_t offset)
      : start_(kCacheLine + offset),
        size_(array.size()),
        memory_(static_cast<std::byte*>(operator new(start_ + size_ + kTrailer, kAlignment))) {
    std::memset(memory_.get(), 0xa5, start_ + size_ + kTrailer);
    std::copy(array.begin(), array.end(), data());
  }

  std::byte* data() const { return memory_.get() + start_; }

  testing::AssertionResult Holds(const Bytes& array) const {
    static const Bytes guard(kGuard, std::byte{0xa5});
    if (std::memcmp(memory_.get(), guard.data(), start_) != 0 ||
        std::memcmp(data() + size_, guard.data(), kTrailer) != 0) {
      return testing::AssertionFailure() << "a guard byte changed";
    }
    if (size_ == 0 || std::memcmp(data(), array.data(), size_) == 0) {
      return testing::AssertionSuccess();
    }
    const auto [expected, actual] = std::mismatch(array.begin(), array.end(), data());
    return testing::AssertionFailure()
           << "byte " << actual - data() << " is " << static_cast<int>(*actual) << ", not "
           << static_cast<int>(*expected);
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  static constexpr size_t kGuard = 4 * kCacheLine;
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kTrailer = 0;
#else
  static constexpr size_t kTrailer = kGuard;
#endif
  struct Delete {
    void operator()(std::byte* memory) const { operator delete(memory, kAlignment); }
  };

  size_t start_;
  size_t size_;
  std::unique_ptr<std::byte, Delete> memory_;
};

bool Has(uint32_t mask, size_t bit) { return (mask >> bit & 1) != 0; }

Bytes Convert(DataType from, DataType to, const Bytes& array) {
  return from == to || array.empty() ? array
                                     : reference::Encode(to, reference::Decode(from, array));
}

// One call of a kernel.
struct Case {
  DataType InputType(size_t input) const {
    return Has(shape.partial_inputs, input) ? kFloat32 : type;
  }
  DataType OutputType() const { return shape.partial_outputs ? kFloat32 : type; }

  DataType type;
  ReduceOp op;
  std::vector<Bytes> inputs;
  Reduction shape = {.num_outputs = 1};  // Check() fills in the pointers and the other counts.
  Bytes scalar;
  std::array<int, 2> overwrites = {-1, -1};  // The input that each output is, if any.
  uint64_t placement_seed = 0;
  uint64_t float_mode = kDefaultFloatMode;
};

Bytes ExpectedOutput(const Case& c) {
  const DataType folded =
      c.shape.partial_inputs != 0 || c.shape.partial_outputs ? kFloat32 : c.type;
  std::vector<Bytes> inputs;
  reference::Scaling scaling{.divisor = c.shape.divisor};
  for (size_t i = 0; i < c.inputs.size(); ++i) {
    inputs.push_back(Convert(c.InputType(i), folded, c.inputs[i]));
    scaling.scalars.push_back(Has(c.shape.scaled_inputs, i) ? Convert(c.type, folded, c.scalar)
                                                            : Bytes());
  }
  return Convert(folded, c.OutputType(), reference::Reduce(folded, c.op, inputs, scaling));
}

void CheckOnCurrentSet(const Case& c, const Bytes& expected) {
  std::minstd_rand random(c.placement_seed);
  std::vector<Placed> arrays;
  const auto place = [&](DataType type, const Bytes& array) {
    return arrays.emplace_back(array, random() * SizeOf(type) % kCacheLine).data();
  };
  std::vector<const std::byte*> inputs(c.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = place(c.InputType(i), c.inputs[i]);

  // What each array must hold afterwards.
  std::vector<const Bytes*> contents(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) contents[i] = &c.inputs[i];
  std::vector<std::byte*> outputs(c.shape.num_outputs);
  for (int j = 0; j < c.shape.num_outputs; ++j) {
    if (c.overwrites[j] >= 0) {
      outputs[j] = arrays[c.overwrites[j]].data();
      contents[c.overwrites[j]] = &expected;
    } else {
      outputs[j] = place(c.OutputType(), Bytes(expected.size(), std::byte{0x5a}));
      contents.push_back(&expected);
    }
  }

  Reduction r = c.shape;
  r.inputs = inputs.data();
  r.outputs = outputs.data();
  r.num_inputs = static_cast<int>(inputs.size());
  r.ranks = r.num_inputs;
  r.count = c.inputs[0].size() / SizeOf(c.InputType(0));
  r.scalar = c.scalar.data();
  const ReduceKernel kernel = FindReduceKernel(c.type, c.op, r);
  SetFloatMode(c.float_mode);
  const uint64_t mode_before = GetFloatMode();
  kernel(r);
  const uint64_t mode_after = GetFloatMode();
  SetFloatMode(kDefaultFloatMode);

  ASSERT_EQ(mode_after & ~kFloatStatusBits, mode_before & ~kFloatStatusBits);
  for (size_t i = 0; i < arrays.size(); ++i) {
    ASSERT_TRUE(arrays[i].Holds(*contents[i]))
        << "array " << i << ", " << KernelInstructionSet() << " " << Name(c.type) << " "
        << Name(c.op) << ", " << r.num_inputs << " inputs of " << r.count << ", seed "
        << c.placement_seed;
  }
}

void Check(const Case& c) {
  if (testing::Test::HasFailure()) return;  // One broken kernel would fill the log.
  const Bytes expected = ExpectedOutput(c);
  for (const auto& [name, targets] : InstructionSets()) {
    hwy::SetSupportedTargetsForTest(targets);
    CheckOnCurrentSet(c, expected);
  }
}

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

// The patterns 0 to 0xffff, each shifted right and cut to the type's size.
Bytes Counting(DataType type, int shift = 0) {
  Bytes array(0x10000 * SizeOf(type));
  for (size_t i = 0; i <= 0xffff; ++i) {
    const size_t bits = i >> shift;
    std::memcpy(&array[i * SizeOf(type)], &bits, SizeOf(type));
  }
  return array;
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

// Adds one input at a time to a stored partial result, as a ring does. inputs[i % size] is rank
// i's.
Bytes ReduceInAChain(DataType type, ReduceOp op, const std::vector<Bytes>& inputs, uint32_t ranks) {
  const size_t count = inputs[0].size() / SizeOf(type);
  const Placed partial(Bytes(count * PartialTypeOf(type, op).size), 8);
  Bytes result(inputs[0].size());
  for (uint32_t rank = 1; rank < ranks; ++rank) {
    const bool last = rank + 1 == ranks;
    const std::array<const std::byte*, 2> operands = {rank == 1 ? inputs[0].data() : partial.data(),
                                                      inputs[rank % inputs.size()].data()};
    std::byte* output = last ? result.data() : partial.data();
    FindReduceKernel(type, op)({.inputs = operands.data(),
                                .outputs = &output,
                                .count = count,
                                .num_inputs = 2,
                                .num_outputs = 1,
                                .partial_inputs = rank > 1,
                                .divisor = last && op == kAvg ? ranks : 1,
                                .ranks = ranks,
                                .partial_outputs = !last});
  }
  return result;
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
#if defined(__x86_64__)
  // Flush to zero, denormals are zero, and every exception trapping.
  std::vector<uint64_t> modes = {kDefaultFloatMode | 0x8000, kDefaultFloatMode | 0x40, 0};
#else
  // Flush to zero, and the alternative half-precision format.
  std::vector<uint64_t> modes = {1 << 24, 1 << 26};
#endif
  for (int rounding : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    ASSERT_EQ(std::fesetround(rounding), 0);
    modes.push_back(GetFloatMode());
    std::fesetround(FE_TONEAREST);
  }
  uint64_t seed = 0;
  for (uint64_t mode : modes) {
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
}  // namespace hccl
