// The wire formats' rules in plain scalar code, which shares nothing with the kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/wire_format.h"
#include "support/reference.h"

namespace hccl::wire_reference {

using reference::Bytes;
using Values = std::vector<double>;

inline double Largest(DataType type) {
  if (type == DataType::kFloat16) return 65504;
  return type == DataType::kBfloat16 ? 0x1.fep127 : 0x1.fffffep127;
}

inline double Saturated(double value, double limit) {
  return std::isfinite(value) ? std::clamp(value, -limit, limit) : value;
}

inline Bytes EncodeSaturated(DataType type, Values values) {
  for (double& value : values) value = Saturated(value, Largest(type));
  return reference::Encode(type, values);
}

// To nearest even, with subnormals below 2^least_exponent.
inline double Round(double value, int mantissa_bits, int least_exponent = -999) {
  const int step = std::max(std::ilogb(value), least_exponent) - mantissa_bits;
  return std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
}

inline double LargestFinite(const double* values, size_t count) {
  double largest = 0;
  for (size_t i = 0; i < count; ++i) {
    if (std::isfinite(values[i])) largest = std::max(largest, std::abs(values[i]));
  }
  return largest;
}

// The product with the scale's reciprocal, each with the precision of float32.
inline double Scaled(double value, double numerator, double scale) {
  return Round(value * Round(numerator / scale, 23), 23);
}

inline std::byte E4m3Code(double value) {
  std::byte code{};
  reference::Encode(DataType::kFloat8e4m3, std::isfinite(value) ? value : NAN, &code);
  return code;
}

// The index of a value's byte, or in NVFP4 of its nibble.
inline size_t Position(size_t value) { return value % 16 * 4 + value / 16; }

inline constexpr double kLargestCoded = 0x1.ep127;

// These encode a group, and replace its values by those that the receiver gets.
inline void QuantizeInt8(double* values, std::byte* group) {
  for (size_t block = 0; block < 2; ++block) {
    const double largest = LargestFinite(values + 32 * block, 32);
    const double scale = std::min(Round(largest, 7), Largest(DataType::kBfloat16));
    const bool tiny = largest > 0 && largest < 0x1p-100;
    reference::Encode(DataType::kBfloat16, tiny ? scale * -0x1p64 : scale, group + 64 + 2 * block);
    for (size_t i = 32 * block; i < 32 * block + 32; ++i) {
      int code = -128;
      if (std::isfinite(values[i])) {
        code = scale == 0 ? 0 : static_cast<int>(std::nearbyint(Scaled(values[i], 127, scale)));
      }
      group[Position(i)] = static_cast<std::byte>(code);
      values[i] = code == -128 ? NAN : static_cast<float>(Scaled(code, 1, 127) * scale);
    }
  }
}

inline void QuantizeMxfp8(double* values, std::byte* group) {
  for (size_t block = 0; block < 2; ++block) {
    const double largest = LargestFinite(values + 32 * block, 32);
    int exponent = std::max(std::ilogb(largest), -118) - 9;
    while (std::ldexp(448, exponent) < largest) ++exponent;
    group[64 + block] = static_cast<std::byte>(exponent + 127);
    for (size_t i = 32 * block; i < 32 * block + 32; ++i) {
      std::byte& code = group[Position(i)];
      code = E4m3Code(std::ldexp(Saturated(values[i], kLargestCoded), -exponent));
      values[i] = std::ldexp(reference::Decode(DataType::kFloat8e4m3, &code), exponent);
    }
  }
}

inline void QuantizeNvfp4(double* values, std::byte* group) {
  constexpr std::array<double, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  std::array<double, 4> scales = {};
  for (size_t block = 0; block < 4; ++block) {
    const double* first = values + 16 * block;
    const double largest = std::min(LargestFinite(first, 16), kLargestCoded);
    const bool finite = std::all_of(first, first + 16, [](double x) { return std::isfinite(x); });
    scales[block] = finite ? Round(Round(largest / 6, 23), 3) : NAN;
  }
  const double top = LargestFinite(scales.data(), 4);
  const int exponent = top == 0 ? 0 : std::max(std::ilogb(top) - 7, -137);
  group[36] = static_cast<std::byte>(exponent + 137);
  for (size_t block = 0; block < 4; ++block) {
    const double scale = std::max(scales[block], std::ldexp(1, exponent - 6));
    group[32 + block] = E4m3Code(std::ldexp(scale, -exponent));
    for (size_t i = 16 * block; i < 16 * block + 16; ++i) {
      if (std::isnan(scale)) {
        values[i] = NAN;
        continue;
      }
      const double magnitude = Round(std::min(Scaled(std::abs(values[i]), 1, scale), 6.0), 1, 0);
      const auto code = std::find(kMagnitudes.begin(), kMagnitudes.end(), magnitude) -
                        kMagnitudes.begin() + (std::signbit(values[i]) ? 8 : 0);
      group[Position(i) / 2] |= static_cast<std::byte>(code << Position(i) % 2 * 4);
      values[i] = std::copysign(magnitude * scale, values[i]);
    }
  }
}

struct Quantized {
  Bytes encoded;
  Values values;
};

// The values are those of float32s.
inline Quantized Quantize(WireFormat format, Values values) {
  const size_t count = values.size();
  values.resize((count + kWireGroup - 1) / kWireGroup * kWireGroup);
  Bytes encoded(EncodedBytes(format, count));
  if (format == WireFormat::kBfloat16) {
    encoded = EncodeSaturated(DataType::kBfloat16, values);
    values = reference::Decode(DataType::kBfloat16, encoded);
  }
  for (size_t i = 0; i < count; i += kWireGroup) {
    std::byte* group = &encoded[EncodedBytes(format, i)];
    if (format == WireFormat::kInt8) QuantizeInt8(&values[i], group);
    if (format == WireFormat::kMxfp8) QuantizeMxfp8(&values[i], group);
    if (format == WireFormat::kNvfp4) QuantizeNvfp4(&values[i], group);
  }
  values.resize(count);
  return {encoded, values};
}

}  // namespace hccl::wire_reference
