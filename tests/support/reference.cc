#include "support/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace hccl::reference {
namespace {

int Width(DataType type) { return 8 * static_cast<int>(SizeOf(type)); }
uint64_t Bit(int position) { return uint64_t{1} << position; }

bool IsSigned(DataType type) {
  return type == DataType::kInt8 || type == DataType::kInt16 || type == DataType::kInt32 ||
         type == DataType::kInt64;
}

// Elements are little-endian.
uint64_t ReadBits(DataType type, const std::byte* element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, SizeOf(type));
  return bits;
}

void WriteBits(DataType type, uint64_t bits, std::byte* element) {
  std::memcpy(element, &bits, SizeOf(type));
}

int64_t SignExtend(DataType type, uint64_t bits) {
  return static_cast<int64_t>(bits << (64 - Width(type))) >> (64 - Width(type));
}

struct FloatFormat {
  int mantissa_bits;
  int bias;
  uint64_t largest;  // The pattern of the largest finite value.
  uint64_t nan;
  bool has_infinity = true;
};

FloatFormat FormatOf(DataType type) {
  switch (type) {
    case DataType::kFloat8e4m3:
      return {3, 7, 0x7e, 0x7f, false};
    case DataType::kFloat8e5m2:
      return {2, 15, 0x7b, 0x7e};
    case DataType::kFloat16:
      return {10, 15, 0x7bff, 0x7e00};
    case DataType::kBfloat16:
      return {7, 127, 0x7f7f, 0x7fc0};
    case DataType::kFloat32:
      return {23, 127, 0x7f7fffff, 0x7fc00000};
    default:
      return {52, 1023, 0x7fefffffffffffff, 0x7ff8000000000000};
  }
}

double DecodeFloat(DataType type, uint64_t bits) {
  const FloatFormat format = FormatOf(type);
  const uint64_t magnitude = bits % Bit(Width(type) - 1);
  const double sign = magnitude == bits ? 1 : -1;
  if (format.has_infinity && magnitude == format.largest + 1) {
    return sign * std::numeric_limits<double>::infinity();
  }
  if (magnitude > format.largest) return std::numeric_limits<double>::quiet_NaN();
  const int exponent = static_cast<int>(magnitude >> format.mantissa_bits);
  uint64_t significand = magnitude % Bit(format.mantissa_bits);
  if (exponent > 0) significand += Bit(format.mantissa_bits);
  return sign * std::ldexp(static_cast<double>(significand),
                           std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

uint64_t EncodeFloat(DataType type, double value) {
  const FloatFormat format = FormatOf(type);
  if (std::isnan(value)) return format.nan;
  const uint64_t sign = std::signbit(value) ? Bit(Width(type) - 1) : 0;
  const uint64_t overflow = format.largest + (format.has_infinity ? 1 : 0);
  if (std::isinf(value)) return sign | overflow;
  if (value == 0) return sign;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const auto significand = static_cast<uint64_t>(
      std::nearbyint(std::ldexp(std::fabs(value), format.mantissa_bits - exponent)));
  // The significand's leading one, and any carry from rounding, add to the exponent field.
  const uint64_t magnitude = (exponent + format.bias - 1) * Bit(format.mantissa_bits) + significand;
  return sign | std::min(magnitude, overflow);
}

template <typename T>
T CombineFloats(ReduceOp op, T a, T b) {
  if (op != ReduceOp::kMin && op != ReduceOp::kMax) return a + b;
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == ReduceOp::kMin) ? a : b;
}

uint64_t CombineIntegers(DataType type, ReduceOp op, uint64_t a, uint64_t b) {
  const bool a_is_less = IsSigned(type) ? SignExtend(type, a) < SignExtend(type, b) : a < b;
  switch (op) {
    case ReduceOp::kProd:
      return a * b;
    case ReduceOp::kMin:
      return a_is_less ? a : b;
    case ReduceOp::kMax:
      return a_is_less ? b : a;
    case ReduceOp::kBand:
      return a & b;
    case ReduceOp::kBor:
      return a | b;
    case ReduceOp::kBxor:
      return a ^ b;
    default:
      return a + b;
  }
}

// Reduces the element that starts `offset` bytes into each input.
struct ElementReducer {
  const std::byte* ScalarOf(size_t rank) const {
    const bool scaled = op == ReduceOp::kPreMulSum && !scalars.at(rank).empty();
    return scaled ? scalars[rank].data() : nullptr;
  }

  // Each term is multiplied by 2 to the power of `shift`.
  template <typename T>
  T Fold(size_t offset, int shift) const {
    T total = 0;
    for (size_t rank = 0; rank < inputs.size(); ++rank) {
      T value = static_cast<T>(Decode(type, &inputs[rank][offset]));
      if (const std::byte* scalar = ScalarOf(rank)) value *= static_cast<T>(Decode(type, scalar));
      value = std::ldexp(value, shift);
      total = rank == 0 ? value : CombineFloats(op, total, value);
    }
    return op == ReduceOp::kAvg ? total / static_cast<T>(divisor) : total;
  }

  template <typename T>
  T Product(size_t offset) const {
    T product = 1;
    T factor = 1;
    int exponent = 0;
    const auto mantissa_of = [&](T value) {
      int own = 0;
      const T mantissa = std::isfinite(value) ? std::frexp(value, &own) : value;
      exponent += own;
      return mantissa;
    };
    for (const Bytes& input : inputs) {
      product = mantissa_of(product * factor);
      factor = mantissa_of(static_cast<T>(Decode(type, &input[offset])));
    }
    // Two normal factors, so that a subnormal result is rounded once.
    const int most = std::numeric_limits<T>::max_exponent - 4;
    const int half = std::clamp(exponent / 2, -most, most);
    return std::ldexp(product, half) * std::ldexp(factor, std::clamp(exponent - half, -most, most));
  }

  template <typename T>
  uint64_t Floats(size_t offset) const {
    if (op == ReduceOp::kProd) return EncodeFloat(type, Product<T>(offset));
    const T total = Fold<T>(offset, 0);
    if (std::isfinite(total)) return EncodeFloat(type, total);
    const auto headroom = static_cast<int>(std::ceil(std::log2(inputs.size())));
    return EncodeFloat(type, std::ldexp(Fold<T>(offset, -headroom), headroom));
  }

  uint64_t IntegerAverage(size_t offset) const {
    __int128 sum = 0;
    for (const Bytes& input : inputs) {
      const uint64_t bits = ReadBits(type, &input[offset]);
      sum += IsSigned(type) ? __int128{SignExtend(type, bits)} : __int128{bits};
    }
    return static_cast<uint64_t>(sum / divisor);
  }

  uint64_t Integers(size_t offset) const {
    if (op == ReduceOp::kAvg) return IntegerAverage(offset);
    uint64_t total = 0;
    for (size_t rank = 0; rank < inputs.size(); ++rank) {
      uint64_t value = ReadBits(type, &inputs[rank][offset]);
      if (const std::byte* scalar = ScalarOf(rank)) value *= ReadBits(type, scalar);
      total = rank == 0 ? value : CombineIntegers(type, op, total, value);
    }
    return total;
  }

  bool Bools(size_t offset) const {
    size_t trues = 0;
    for (const Bytes& input : inputs) trues += input[offset] != std::byte{0} ? 1 : 0;
    if (op == ReduceOp::kBxor) return trues % 2 == 1;
    if (op == ReduceOp::kSum || op == ReduceOp::kMax || op == ReduceOp::kBor) return trues > 0;
    return trues == inputs.size();
  }

  uint64_t Bits(size_t offset) const {
    if (type == DataType::kBool) return Bools(offset) ? 1 : 0;
    if (type == DataType::kFloat64) return Floats<double>(offset);
    return IsFloat(type) ? Floats<float>(offset) : Integers(offset);
  }

  DataType type;
  ReduceOp op;
  const std::vector<Bytes>& inputs;
  const std::vector<Bytes>& scalars;
  uint32_t divisor;
};

uint64_t AwkwardBits(DataType type, std::mt19937_64& random) {
  const uint64_t top = Bit(Width(type) - 1);
  const uint64_t bits = random();
  const uint64_t kind = random() % 16;
  if (!IsFloat(type)) {
    const std::array<uint64_t, 7> edges = {0, 0, 1, 2, top - 1, top, ~uint64_t{0}};
    return kind < edges.size() ? edges[kind] : bits;
  }
  // Most values are near 1, or a long fold would nearly always end in NaN or infinity.
  const FloatFormat format = FormatOf(type);
  const uint64_t unit = Bit(format.mantissa_bits);
  const std::array<uint64_t, 8> edges = {
      0, 0, 1, unit - 1, unit, format.largest, format.largest + 1, top - 1};
  const uint64_t sign = bits & top;
  if (kind < 2) return sign | edges[random() % edges.size()];
  if (kind < 4) return sign | bits % (2 * unit);
  if (kind < 6) return bits;
  return sign | ((format.bias - 2) * unit + bits % (4 * unit));
}

}  // namespace

double Decode(DataType type, const std::byte* element) {
  const uint64_t bits = ReadBits(type, element);
  if (IsFloat(type)) return DecodeFloat(type, bits);
  if (type == DataType::kBool) return bits != 0 ? 1 : 0;
  return IsSigned(type) ? static_cast<double>(SignExtend(type, bits)) : static_cast<double>(bits);
}

std::vector<double> Decode(DataType type, const Bytes& array) {
  std::vector<double> values(array.size() / SizeOf(type));
  for (size_t i = 0; i < values.size(); ++i) values[i] = Decode(type, &array[i * SizeOf(type)]);
  return values;
}

void Encode(DataType type, double value, std::byte* element) {
  if (IsFloat(type)) return WriteBits(type, EncodeFloat(type, value), element);
  if (type == DataType::kBool) return WriteBits(type, value != 0 ? 1 : 0, element);
  const auto magnitude = static_cast<uint64_t>(std::fabs(value));
  WriteBits(type, value < 0 ? -magnitude : magnitude, element);
}

Bytes Encode(DataType type, const std::vector<double>& values) {
  Bytes array(values.size() * SizeOf(type));
  for (size_t i = 0; i < values.size(); ++i) Encode(type, values[i], &array[i * SizeOf(type)]);
  return array;
}

Bytes AwkwardValues(DataType type, size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes array(count * SizeOf(type));
  for (size_t i = 0; i < count; ++i) {
    WriteBits(type, AwkwardBits(type, random), &array[i * SizeOf(type)]);
  }
  return array;
}

Bytes WithoutOverflow(DataType type, Bytes array) {
  if (!IsFloat(type)) return array;
  const double limit = DecodeFloat(type, FormatOf(type).largest) / 64;
  for (size_t at = 0; at < array.size(); at += SizeOf(type)) {
    const double value = Decode(type, &array[at]);
    Encode(type, std::fabs(value) > limit ? value / 64 : value, &array[at]);
  }
  return array;
}

std::vector<Bytes> ExactInputs(DataType type, ReduceOp op, int ranks, size_t count, uint64_t seed) {
  // The type holds every whole number up to this.
  const uint64_t limit =
      IsFloat(type) ? Bit(std::min(FormatOf(type).mantissa_bits + 1, 11)) : uint64_t{127};
  const bool sums = op == ReduceOp::kSum || op == ReduceOp::kAvg || op == ReduceOp::kPreMulSum;
  std::mt19937_64 random(seed);
  std::vector<Bytes> inputs(ranks, Bytes(count * SizeOf(type)));
  for (size_t i = 0; i < count; ++i) {
    // The ranks draw on one budget, and take turns at drawing first.
    uint64_t budget = limit;
    for (int turn = 0; turn < ranks; ++turn) {
      const uint64_t bits = random();
      uint64_t magnitude = 0;
      if (type == DataType::kBool) {
        // Rare exceptions to a common value, so that both AND and OR have both outcomes.
        magnitude = (i + (bits % (uint64_t{2} * ranks) == 0 ? 1 : 0)) % 2;
      } else if (sums) {
        magnitude = bits % (std::min(budget, limit / ranks + 1) + 1);
        budget -= magnitude;
      } else if (op == ReduceOp::kProd) {
        magnitude = 1 + bits % std::min(budget, uint64_t{3});
        budget /= magnitude;
      } else {
        magnitude = bits % (limit + 1);
      }
      const bool negative = (IsFloat(type) || IsSigned(type)) && magnitude > 0 && bits >> 63 != 0;
      Encode(type, (negative ? -1 : 1) * static_cast<double>(magnitude),
             &inputs[(i + turn) % ranks][i * SizeOf(type)]);
    }
  }
  return inputs;
}

Bytes Reduce(DataType type, ReduceOp op, const std::vector<Bytes>& inputs, const Scaling& scaling) {
  const auto ranks = static_cast<uint32_t>(inputs.size());
  const ElementReducer reducer{type, op, inputs, scaling.scalars,
                               scaling.divisor == 0 ? ranks : scaling.divisor};
  Bytes result(inputs.at(0).size());
  for (size_t offset = 0; offset < result.size(); offset += SizeOf(type)) {
    WriteBits(type, reducer.Bits(offset), &result[offset]);
  }
  return result;
}

}  // namespace hccl::reference
