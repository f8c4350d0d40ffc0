#include "random_values.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <random>

namespace hccl::perf {
namespace {

// Both are prime. The long one makes the error a good estimate, and many ranks do that as well.
constexpr size_t kLongPeriod = 16381;
constexpr size_t kShortPeriod = 1021;
constexpr int kMostRanksForLongPeriod = 64;
// The L2 error is checked in stretches, so that a damaged slice is not lost in a large result. That
// of fewer elements varies too much.
constexpr size_t kStretch = 512;
// A result of zeros must fail however many ranks there are.
constexpr double kHighestL2Bound = 0.7;
// Sums of such values stay finite in float16.
constexpr double kLargestValue = 1000;

// What one quantization may add. The first bound holds for any data. The second is that of a block
// with one outlier, and is 1.5 to 2.8 times the error of Gaussian data.
struct Bounds {
  double of_largest;  // An element's error, relative to the largest magnitude of its group.
  double l2;
};
constexpr std::array<Bounds, kWireFormats.size()> kBounds = {
    {{0, 0}, {0x1p-8, 0x1p-8}, {0x1p-7, 0.015}, {0x1p-4, 0x1p-4}, {0.18, 0.14}}};

// The standard's distributions may differ between hosts, but its generators do not.
double Gaussian(std::mt19937_64& random) {
  const auto uniform = [&] { return static_cast<double>((random() >> 11) + 1) * 0x1p-53; };
  const double radius = std::sqrt(-2 * std::log(uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

double DrawFrom(Distribution distribution, std::mt19937_64& random) {
  const double value = Gaussian(random);
  if (distribution == Distribution::kGaussian) return value;
  constexpr int kDegrees = 3;
  double squares = 0;
  for (int i = 0; i < kDegrees; ++i) squares += std::pow(Gaussian(random), 2);
  return std::clamp(value / std::sqrt(squares / kDegrees), -kLargestValue, kLargestValue);
}

// Values that are subnormal in float16 get its step in every type.
double RoundTo(const Type& type, double value) {
  const int shift = type.mantissa_bits - std::max(std::ilogb(value), -14);
  return std::ldexp(std::rint(std::ldexp(value, shift)), -shift);
}

// An infinity or a NaN of float16 comes out finite, and far beyond any bound.
float Load(const Type& type, const std::byte* element) {
  if (type.id == hcclFloat32) {
    float value = 0;
    std::memcpy(&value, element, sizeof(value));
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, element, sizeof(bits));
  if (type.id == hcclBfloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13) * 0x1p112F;
}

}  // namespace

RandomValues::RandomValues(const Case& c, int ranks)
    : type_(c.type),
      period_(ranks <= kMostRanksForLongPeriod ? kLongPeriod : kShortPeriod),
      sequences_(ranks + 1, Sequence(period_)) {
  // A sum's terms are quantized at most once for each rank. Their squared errors add up, and are
  // largest in a ring, where a term is quantized half as often on average. Each time the value may
  // also be rounded to its type, before and after.
  const bool reduces = Reduces(c.collective);
  const Bounds& bounds = kBounds[static_cast<size_t>(c.wire.format)];
  const double rounding = std::ldexp(1, -type_.mantissa_bits);
  most_error_ = (bounds.of_largest + rounding) * (reduces ? ranks + 1 : 1);
  most_l2_error_ =
      std::min(std::hypot(bounds.l2, rounding) * (reduces ? std::sqrt((ranks + 3) / 2.0) : 1),
               kHighestL2Bound);

  for (int rank = 0; rank < ranks; ++rank) {
    std::mt19937_64 random(rank);
    const double factor = c.op.id == kPreMulSum ? static_cast<double>(PreMulFactor(rank))
                          : c.op.id == hcclAvg  ? 1.0 / ranks
                                                : 1;
    const auto add = [](Sample& sample, double term) {
      sample.value += term;
      sample.energy += static_cast<float>(term * term);
      sample.peak += static_cast<float>(std::abs(term));
    };
    for (size_t position = 0; position < period_; ++position) {
      const double value = RoundTo(type_, DrawFrom(c.wire.values, random));
      add(sequences_[rank + 1][position], value);
      add(sequences_[0][position], value * factor);
    }
    if (!reduces) SpreadPeaks(sequences_[rank + 1]);
  }
  if (reduces) SpreadPeaks(sequences_[0]);
}

// Where the groups begin depends on the algorithm, so any that could hold a value counts.
void RandomValues::SpreadPeaks(Sequence& sequence) {
  const size_t size = sequence.size();
  for (size_t reach = 1; reach < kWireGroup; reach *= 2) {
    const Sequence before = sequence;
    for (size_t i = 0; i < size; ++i) {
      sequence[i].peak = std::max({before[(i + size - reach) % size].peak, before[i].peak,
                                   before[(i + reach) % size].peak});
    }
  }
}

Deviation RandomValues::Compare(int source, size_t position, size_t count,
                                const std::byte* actual) const {
  Deviation all;
  for (size_t done = 0; done < count;) {
    const size_t length = count - done < 2 * kStretch ? count - done : kStretch;
    all +=
        CompareStretch(sequences_[source + 1], position + done, length, actual + done * type_.size);
    done += length;
  }
  return all;
}

Deviation RandomValues::CompareStretch(const Sequence& sequence, size_t position, size_t count,
                                       const std::byte* actual) const {
  Deviation deviation;
  double energy = 0;
  double peak = 0;
  for (size_t i = 0, phase = position % period_; i < count; ++i) {
    const Sample& exact = sequence[phase];
    if (++phase == period_) phase = 0;
    const double error = Load(type_, actual + i * type_.size) - exact.value;
    if (std::isnan(error) || std::abs(error) > most_error_ * exact.peak) ++deviation.wrong;
    deviation.squared_error += error * error;
    deviation.squared_norm += exact.value * exact.value;
    energy += exact.energy;
    peak = std::max<double>(peak, exact.peak);
  }
  // An outlier just outside the stretch may have set a scale inside it.
  const double allowed = most_l2_error_ * most_l2_error_ * (energy + peak * peak);
  if (deviation.wrong == 0 && count >= kStretch && deviation.squared_error > allowed) {
    deviation.wrong = count;
  }
  return deviation;
}

}  // namespace hccl::perf
