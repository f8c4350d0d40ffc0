// Checks the wire formats' guarantees, and compares their kernels with the reference, on each
// instruction set that the CPU has. --gtest_shuffle --gtest_repeat=N tries further data.
#include "offload/kernels/wire.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "offload/kernels/check.h"
#include "offload/kernels/float_mode.h"
#include "offload/kernels/wire_golden.h"
#include "offload/kernels/wire_reference.h"
#include "support/reference.h"

namespace hccl::kernel_test {
namespace {

using wire_reference::Largest;
using wire_reference::Values;

uint64_t Seed() {
  return GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
}

template <class Body>
void OnEachInstructionSet(const Body& body) {
  for (const auto& [name, targets] : InstructionSets()) {
    SCOPED_TRACE(name);
    hwy::SetSupportedTargetsForTest(targets);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

// Runs a reduction of one input and one output.
Bytes Copied(WireFormat format, DataType type, const Bytes& input, size_t count, WireReduction r) {
  Bytes output(r.encoded_outputs != 0 ? EncodedBytes(format, count) : count * SizeOf(type));
  const std::byte* from = input.data();
  std::byte* to = output.data();
  static_cast<Reduction&>(r) = {
      .inputs = &from, .outputs = &to, .count = count, .num_inputs = 1, .num_outputs = 1};
  FindWireKernel(format, type)(r);
  return output;
}

// The bits of floats. Each block has a largest magnitude, often at an end of the range or at a
// rounding boundary, and its other values are below that by up to a distance that it chooses.
Bytes HardValues(DataType type, size_t count, uint64_t seed) {
  const size_t size = SizeOf(type);
  const int fraction = type == DataType::kFloat32 ? 23 : type == DataType::kFloat16 ? 10 : 7;
  const int64_t sign = int64_t{1} << (8 * size - 1);
  const int64_t infinity = sign - (1 << fraction);
  std::mt19937_64 random(seed);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  Bytes bytes(count * size);
  std::byte* to = bytes.data();
  int64_t top = 0;
  for (size_t first = 0; first < count; first += 16) {
    if (first % kWireGroup == 0 || below(16) == 0) {
      const int64_t near = below(int64_t{2} << below(fraction + 5));
      const std::array tops = {near, infinity - 1 - near, below(infinity), below(infinity)};
      top = tops[below(tops.size())];
    }
    const int64_t grid = int64_t{1} << std::max<int64_t>(fraction - below(12), 0);
    int64_t largest = top - (below(2) == 0 ? 0 : below(int64_t{1} << (fraction + below(6))));
    if (below(2) == 0) largest = largest / grid * grid + below(3) - 1;
    largest = std::clamp<int64_t>(largest, 0, infinity - 1);
    const int64_t distance = std::min(largest + 1, int64_t{1} << (fraction - 2 + below(8)));
    const int64_t mask = below(2) == 0 ? -1 : -grid;
    const int64_t wobble = below(2);
    const uint64_t special = below(256);
    for (size_t i = 0; i < 16 && first + i < count; ++i, to += size) {
      const uint64_t bits = random();
      int64_t value = ((largest - static_cast<int64_t>(bits >> 32) % distance) & mask) +
                      wobble * static_cast<int64_t>(bits % 3 - 1);
      if (value < 0 || (bits & 0x1f00) == 0) value = 0;
      if (value > largest || i == special % 16) value = largest;
      if (special < 2 && (bits & 0xe000) == 0) value = infinity + special * (bits >> 20 & 0x7f);
      if ((bits & 0x10000) != 0) value |= sign;
      std::memcpy(to, &value, size);
    }
  }
  return bytes;
}

Values Gaussian(size_t count, double deviation, uint64_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(0, deviation);
  Values values(count);
  for (double& value : values) value = normal(random);
  return values;
}

class WireTest : public testing::TestWithParam<std::tuple<WireFormat, DataType>> {
 protected:
  Bytes Encoded(const Bytes& array) const {
    return Copied(format_, type_, array, array.size() / SizeOf(type_), {.encoded_outputs = 1});
  }

  Bytes Quantized(const Bytes& array) const {
    return Copied(format_, type_, Encoded(array), array.size() / SizeOf(type_),
                  {.encoded_inputs = 1});
  }

  Values Quantized(const Values& values) const {
    return reference::Decode(type_, Quantized(reference::Encode(type_, values)));
  }

  testing::AssertionResult Same(const Bytes& expected, const Bytes& actual) const {
    if (std::memcmp(expected.data(), actual.data(), expected.size()) == 0) {
      return testing::AssertionSuccess();
    }
    const size_t byte = std::ranges::mismatch(expected, actual).in1 - expected.begin();
    const size_t at = byte - byte % SizeOf(type_);
    return testing::AssertionFailure()
           << "value " << at / SizeOf(type_) << " is " << reference::Decode(type_, &actual[at])
           << ", not " << reference::Decode(type_, &expected[at]);
  }

  void CheckIdempotence(const Bytes& array) const {
    Bytes first;
    OnEachInstructionSet([&] {
      const Bytes once = Quantized(array);
      if (first.empty()) first = once;
      EXPECT_TRUE(Same(first, once));
      EXPECT_TRUE(Same(once, Quantized(once)));
    });
  }

  void CheckRandomReduction(size_t count, uint64_t seed, uint64_t float_mode) const;

  const WireFormat format_ = std::get<0>(GetParam());
  const DataType type_ = std::get<1>(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, WireTest,
                         testing::Combine(testing::Values(WireFormat::kBfloat16, WireFormat::kInt8,
                                                          WireFormat::kMxfp8, WireFormat::kNvfp4),
                                          testing::Values(DataType::kFloat32, DataType::kBfloat16,
                                                          DataType::kFloat16)),
                         [](const auto& test) {
                           return std::string(Name(std::get<0>(test.param))) + "_" +
                                  Name(std::get<1>(test.param));
                         });

// Draws every option of WireReduction at random.
void WireTest::CheckRandomReduction(size_t count, uint64_t seed, uint64_t float_mode) const {
  SCOPED_TRACE(testing::Message() << count << " values, seed " << seed);
  std::mt19937 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  WireReduction r;
  r.count = count;
  r.num_inputs = 1 + below(below(16) == 0 ? 16 : 3);
  r.num_outputs = 1 + below(2);
  const auto some_inputs = [&] { return static_cast<uint32_t>(below(size_t{1} << r.num_inputs)); };
  r.encoded_inputs = some_inputs();
  r.quantized_inputs = some_inputs() & ~r.encoded_inputs;
  r.partial_inputs = below(2) == 0 ? some_inputs() : 0;
  r.scaled_inputs = below(4) == 0 ? some_inputs() : 0;
  r.encoded_outputs = below(size_t{1} << r.num_outputs);
  r.quantize_outputs = below(2) == 0;
  r.partial_outputs = below(3) == 0;
  r.divisor = below(3) == 0 && !r.partial_outputs ? 1 + below(8) : 1;
  r.stream = below(3) == 0;
  const Bytes scalar = below(2) == 0 ? reference::AwkwardValues(type_, 1, random())
                                     : reference::Encode(type_, Gaussian(1, 1, random()));
  const auto factor = static_cast<float>(reference::Decode(type_, scalar.data()));
  const auto type_of = [&](bool partial) { return partial ? DataType::kFloat32 : type_; };
  const DataType output_type = type_of(r.partial_outputs);

  const bool hard = below(2) == 0;
  std::vector<Bytes> inputs;
  Values sum(count, -0.0);
  wire_reference::Quantized quantized;
  for (int i = 0; i < r.num_inputs; ++i) {
    const DataType type = type_of(Has(r.partial_inputs, i));
    inputs.push_back(hard ? HardValues(type, count, random())
                          : reference::Encode(type, Gaussian(count, 1, random())));
    Values term = reference::Decode(type, inputs[i]);
    const auto quantize = [&] {
      term = (quantized = wire_reference::Quantize(format_, term)).values;
    };
    if (Has(r.encoded_inputs, i)) {
      quantize();
      inputs[i] = quantized.encoded;
    }
    if (Has(r.scaled_inputs, i)) {
      for (double& value : term) value = static_cast<float>(value) * factor;
    }
    if (Has(r.quantized_inputs, i)) quantize();
    for (size_t k = 0; k < count; ++k) sum[k] = static_cast<float>(sum[k] + term[k]);
  }
  for (double& value : sum) value = static_cast<float>(value / r.divisor);
  Bytes plain = reference::Encode(output_type, sum);
  const bool copies_encoded = r.num_inputs == 1 && r.divisor == 1 &&
                              ((r.encoded_inputs & ~r.scaled_inputs) | r.quantized_inputs) != 0;
  if (!copies_encoded) {
    quantized = wire_reference::Quantize(format_, reference::Decode(output_type, plain));
  }
  if (copies_encoded || r.quantize_outputs) {
    plain = wire_reference::EncodeSaturated(output_type, quantized.values);
  }

  const int shared = below(r.num_inputs);
  const int sharing = below(r.num_outputs);
  const bool in_place = !Has(r.encoded_inputs, shared) && !Has(r.encoded_outputs, sharing) &&
                        type_of(Has(r.partial_inputs, shared)) == output_type && below(2) == 0;
  OnEachInstructionSet([&] {
    const auto offset = [&](bool encoded, DataType type) {
      return below(kCacheLine) & -(encoded ? 1 : SizeOf(type));
    };
    const auto expected = [&](int j) {
      return Has(r.encoded_outputs, j) ? quantized.encoded : plain;
    };
    std::vector<Placed> placed;
    std::vector<std::byte*> addresses;
    for (int i = 0; i < r.num_inputs; ++i) {
      placed.emplace_back(inputs[i],
                          offset(Has(r.encoded_inputs, i), type_of(Has(r.partial_inputs, i))));
      addresses.push_back(placed.back().data());
    }
    for (int j = 0; j < r.num_outputs; ++j) {
      placed.emplace_back(Bytes(expected(j).size(), std::byte{0x5a}),
                          offset(Has(r.encoded_outputs, j), output_type));
      addresses.push_back(in_place && j == sharing ? addresses[shared] : placed.back().data());
    }
    const Placed placed_scalar(scalar, 0);
    r.inputs = addresses.data();
    r.outputs = &addresses[r.num_inputs];
    r.scalar = placed_scalar.data();
    const WireKernel kernel = FindWireKernel(format_, type_);
    SetFloatMode(float_mode);
    const uint64_t mode_before = GetFloatMode();
    kernel(r);
    const uint64_t mode_after = GetFloatMode();
    SetFloatMode(kDefaultFloatMode);
    EXPECT_EQ(mode_after & ~kFloatStatusBits, mode_before & ~kFloatStatusBits);
    for (int i = 0; i < r.num_inputs; ++i) {
      EXPECT_TRUE(placed[i].Holds(in_place && i == shared ? plain : inputs[i])) << "input " << i;
    }
    for (int j = 0; j < r.num_outputs; ++j) {
      if (in_place && j == sharing) continue;
      EXPECT_TRUE(placed[r.num_inputs + j].Holds(expected(j))) << "output " << j;
    }
  });
}

TEST_P(WireTest, MatchesTheReferenceInEveryFormAndAtAnyCount) {
  for (size_t count = 0; count <= 200 && !HasFailure(); ++count) {
    CheckRandomReduction(count, Seed() << 16 | count, kDefaultFloatMode);
  }
  for (size_t count = 256; count < 2300 && !HasFailure(); count += 96) {
    CheckRandomReduction(count, Seed() << 16 | count, kDefaultFloatMode);
  }
}

TEST_P(WireTest, IgnoresAndKeepsTheThreadsFloatMode) {
  for (uint64_t mode : OtherFloatModes()) {
    for (uint64_t seed = 0; seed < 8; ++seed) CheckRandomReduction(150, Seed() << 16 | seed, mode);
  }
}

TEST_P(WireTest, EncodesHardValuesAsTheReferenceDoes) {
  const Bytes array = HardValues(type_, 1 << 15, Seed());
  const auto expected = wire_reference::Quantize(format_, reference::Decode(type_, array));
  const Bytes stored = wire_reference::EncodeSaturated(type_, expected.values);
  OnEachInstructionSet([&] {
    EXPECT_TRUE(Placed(Encoded(array), 0).Holds(expected.encoded));
    EXPECT_TRUE(Same(stored, Quantized(array)));
  });
}

TEST_P(WireTest, IsIdempotentOnHardValues) { CheckIdempotence(HardValues(type_, 1 << 20, Seed())); }

// Storing a decoded value rounds it the most where the type's step is near the format's. So this
// tries each of the least magnitudes as a block's largest, with each value below it.
TEST_P(WireTest, IsIdempotentOnEveryPairOfSmallValues) {
  constexpr uint32_t kMagnitudes = 1100;
  const size_t size = SizeOf(type_);
  Bytes array(size_t{kMagnitudes} * kMagnitudes * size);
  std::byte* to = array.data();
  for (uint32_t largest = 0; largest < kMagnitudes; ++largest) {
    for (uint32_t i = 0, next = 0; next <= largest || i % kWireGroup != 0; ++i, to += size) {
      const uint32_t value = i % 16 == 0 ? largest : std::min(next++, largest);
      std::memcpy(to, &value, size);
    }
  }
  array.resize(to - array.data());
  CheckIdempotence(array);
}

TEST_P(WireTest, KeepsZerosAndWhetherAValueIsFinite) {
  Values values = reference::Decode(type_, HardValues(type_, 1 << 15, Seed()));
  std::fill_n(values.begin(), 2 * kWireGroup, -0.0);
  std::fill_n(values.begin() + 2 * kWireGroup, kWireGroup, -Largest(type_));
  std::fill_n(values.begin() + 3 * kWireGroup, kWireGroup, INFINITY);
  const size_t spread = format_ == WireFormat::kNvfp4 ? 16 : 1;
  const auto finite = [](double value) { return std::isfinite(value); };
  OnEachInstructionSet([&] {
    const Values quantized = Quantized(values);
    for (size_t i = 0; i < values.size(); ++i) {
      const double* first = &values[i - i % spread];
      ASSERT_EQ(finite(quantized[i]), std::all_of(first, first + spread, finite)) << i;
      if (values[i] != 0 || !finite(quantized[i])) continue;
      ASSERT_EQ(quantized[i], 0) << i;
      ASSERT_EQ(std::signbit(quantized[i]),
                std::signbit(values[i]) && format_ != WireFormat::kInt8);
    }
  });
}

TEST_P(WireTest, HasItsAccuracyOnGaussianDataOfAnySize) {
  constexpr std::array<double, 5> kErrors = {0, 0.0018, 0.0056, 0.028, 0.1};
  // The type's own rounding, and the subnormals of bfloat16 on the wire, come on top.
  const double allowed = std::hypot(kErrors[static_cast<size_t>(format_)],
                                    type_ == DataType::kBfloat16 ? kErrors[1] : 0);
  const bool coarse = format_ == WireFormat::kBfloat16 || type_ == DataType::kBfloat16;
  const Values sizes = type_ == DataType::kFloat16
                           ? Values{2e-4, 1, 65504}
                           : Values{coarse ? 1e-37 : 1e-38, 1e-30, 1, 1e30, 3e38};
  for (double largest : sizes) {
    Values values = Gaussian(1 << 13, largest / 4, 1);
    for (double& value : values) value = std::clamp(value, -largest, largest);
    values = reference::Decode(type_, reference::Encode(type_, values));
    OnEachInstructionSet([&] {
      const Values quantized = Quantized(values);
      double errors = 0;
      double squares = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        errors += (quantized[i] - values[i]) * (quantized[i] - values[i]);
        squares += values[i] * values[i];
      }
      EXPECT_LT(std::sqrt(errors / squares), allowed) << "up to " << largest;
    });
  }
}

TEST_P(WireTest, ASumOverflowsTheTypeAsAnExactOneDoes) {
  const Bytes term = reference::Encode(type_, Values(kWireGroup, 0.6 * Largest(type_)));
  OnEachInstructionSet([&] {
    const Bytes encoded = Encoded(term);
    const std::array inputs = {encoded.data(), term.data()};
    Bytes sum(encoded.size());
    std::byte* output = sum.data();
    FindWireKernel(format_, type_)(WireReduction{{.inputs = inputs.data(),
                                                  .outputs = &output,
                                                  .count = kWireGroup,
                                                  .num_inputs = 2,
                                                  .num_outputs = 1},
                                                 /*encoded_inputs=*/1,
                                                 /*encoded_outputs=*/1});
    const Bytes received = Copied(format_, type_, sum, kWireGroup, {.encoded_inputs = 1});
    for (double value : reference::Decode(type_, received)) EXPECT_FALSE(std::isfinite(value));
  });
}

TEST(WireGoldenTest, Mxfp8AndNvfp4HaveTheBitsOfTorchao) {
  const auto values = std::as_bytes(std::span(kGoldenValues));
  const auto check = [&](WireFormat format, std::span<const uint8_t> golden) {
    const Bytes encoded = Copied(format, DataType::kFloat32, {values.begin(), values.end()},
                                 kGoldenValues.size(), {.encoded_outputs = 1});
    EXPECT_TRUE(std::ranges::equal(encoded, std::as_bytes(golden))) << Name(format);
  };
  OnEachInstructionSet([&] {
    check(WireFormat::kMxfp8, kGoldenMxfp8);
    check(WireFormat::kNvfp4, kGoldenNvfp4);
  });
}

}  // namespace
}  // namespace hccl::kernel_test
