// The reductions whose partial results need more than a register of the computed type: averages of
// integers and products of floats. They are rare, so a thread takes one element at a time. The peer
// path folds all ranks at once, so no operand is partial.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/kernel/fold.h"
#include "cuda/kernel/formats.h"

namespace hccl::cuda {

template <typename Stored>
HCCL_KERNEL_CODE Stored ElementOf(const Fold& fold, int input, uint64_t index) {
  return static_cast<const Stored*>(fold.inputs[input])[index];
}

// Signed integers are held as unsigned ones.
template <typename Bits>
HCCL_KERNEL_CODE Bits AverageAt(const Fold& fold, uint64_t index, bool is_signed) {
  using Sum = std::conditional_t<sizeof(Bits) == 8, __int128, int64_t>;
  Sum sum = 0;
  for (int input = 0; input < fold.num_inputs; ++input) {
    const Bits bits = ElementOf<Bits>(fold, input, index);
    sum += is_signed ? Sum{static_cast<std::make_signed_t<Bits>>(bits)} : Sum{bits};
  }
  // Long division by halves, since a GPU's 128-bit division is a long routine.
  const Sum magnitude = sum < 0 ? -sum : sum;
  const auto high = static_cast<uint64_t>(magnitude >> 32);
  const uint64_t low = high % fold.divisor << 32 | static_cast<uint32_t>(magnitude);
  const uint64_t quotient = high / fold.divisor << 32 | low / fold.divisor;
  return static_cast<Bits>(sum < 0 ? -quotient : quotient);
}

// The steps, and so the bits, are those of the CPU's FloatProduct.
template <class Format>
class ProductOfElements {
 public:
  using Stored = typename Format::Stored;

  static HCCL_KERNEL_CODE Stored At(const Fold& fold, uint64_t index) {
    Computed product = 1;
    Computed last = 1;
    int exponent = 0;
    for (int input = 0; input < fold.num_inputs; ++input) {
      product *= last;
      last = Split(Format::Decode(ElementOf<Stored>(fold, input, index)), exponent);
    }
    product = Split(product, exponent);
    constexpr int kLimit = 2 * (kBias - 1);
    exponent = exponent < -kLimit ? -kLimit : exponent > kLimit ? kLimit : exponent;
    const int half = exponent >> 1;
    return Format::Encode(
        format::Canonical((product * PowerOfTwo(half)) * (last * PowerOfTwo(exponent - half))));
  }

 private:
  using Computed = typename Format::Computed;
  using Bits = std::conditional_t<sizeof(Computed) == 4, uint32_t, uint64_t>;
  static constexpr int kMantissaBits = sizeof(Computed) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(Computed) == 4 ? 127 : 1023;
  static constexpr int kSpecial = 2 * kBias + 1;

  static HCCL_KERNEL_CODE Computed PowerOfTwo(int exponent) {
    return format::BitCast<Computed>(static_cast<Bits>(exponent + kBias) << kMantissaBits);
  }
  static HCCL_KERNEL_CODE int FieldOf(Computed value) {
    return static_cast<int>(format::BitCast<Bits>(value) >> kMantissaBits & kSpecial);
  }

  static HCCL_KERNEL_CODE Computed Split(Computed value, int& exponent) {
    if (value == 0 || FieldOf(value) == kSpecial) return value;
    if (FieldOf(value) == 0) {
      value *= PowerOfTwo(kMantissaBits);
      exponent -= kMantissaBits;
    }
    const int own = FieldOf(value) - kBias;
    exponent += own;
    return format::BitCast<Computed>(format::BitCast<Bits>(value) -
                                     (static_cast<Bits>(own) << kMantissaBits));
  }
};

template <class Format>
HCCL_KERNEL_CODE void RunElementThread(const Fold& fold, bool is_signed, uint64_t thread,
                                       uint64_t threads) {
  using Stored = typename Format::Stored;
  for (uint64_t index = thread; index < fold.count; index += threads) {
    Stored result;
    if constexpr (std::is_floating_point_v<typename Format::Computed>) {
      result = ProductOfElements<Format>::At(fold, index);
    } else {
      result = AverageAt<Stored>(fold, index, is_signed);
    }
    for (int output = 0; output < fold.num_outputs; ++output) {
      static_cast<Stored*>(fold.outputs[output])[index] = result;
    }
  }
}

}  // namespace hccl::cuda
