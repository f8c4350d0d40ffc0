// How the kernel holds and computes on each element type, one element at a time. It avoids the
// GPU's own conversions, so that a host can run and check the very same arithmetic.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HCCL_KERNEL_CODE __device__ __forceinline__
#else
#define HCCL_KERNEL_CODE inline
#endif

namespace hccl::cuda::format {

template <typename To, typename From>
HCCL_KERNEL_CODE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename Float>
HCCL_KERNEL_CODE Float Canonical(Float value) {
  if (value == value) return value;  // NOLINT(misc-redundant-expression)
  if constexpr (sizeof(Float) == 4) {
    return BitCast<Float>(uint32_t{0x7fc00000});
  } else {
    return BitCast<Float>(uint64_t{0x7ff8000000000000});
  }
}

// To nearest, with ties to even.
template <int kShift>
HCCL_KERNEL_CODE uint32_t ShiftRightRounded(uint32_t bits) {
  return (bits + ((1u << (kShift - 1)) - 1) + (bits >> kShift & 1)) >> kShift;
}

// Signed integers are held as unsigned ones, which wrap.
template <typename T>
struct Native {
  using Stored = T;
  using Computed = T;

  static HCCL_KERNEL_CODE T Decode(T stored) { return stored; }
  static HCCL_KERNEL_CODE T Encode(T value) { return value; }
};

struct Bool : Native<uint8_t> {
  static HCCL_KERNEL_CODE uint8_t Decode(uint8_t stored) { return stored != 0; }
};

// Encode is given only the canonical NaN, here and below.
struct Bfloat16 {
  using Stored = uint16_t;
  using Computed = float;

  static HCCL_KERNEL_CODE float Decode(uint16_t stored) {
    return BitCast<float>(uint32_t{stored} << 16);
  }
  static HCCL_KERNEL_CODE uint16_t Encode(float value) {
    return ShiftRightRounded<16>(BitCast<uint32_t>(value));
  }
};

// A float with fewer exponent bits than float32. One without infinity saturates, and has one NaN.
template <typename Bits, int kMantissaBits, bool kHasInfinity>
class Minifloat {
 public:
  using Stored = Bits;
  using Computed = float;

  static HCCL_KERNEL_CODE float Decode(Bits stored) {
    const uint32_t magnitude = stored & kMagnitudeMask;
    const uint32_t moved = (stored ^ magnitude) << kSignShift | magnitude << kDroppedBits;
    // Correcting the bias by a product is exact, and normalises a subnormal.
    const float finite = BitCast<float>(moved) * PowerOfTwo(127 - kBias);
    return magnitude > kLargestFinite ? BitCast<float>(moved | kFloat32Infinity) : finite;
  }

  static HCCL_KERNEL_CODE Bits Encode(float value) {
    const uint32_t magnitude = BitCast<uint32_t>(value) & 0x7fffffff;
    // The last place of `anchor` is worth one subnormal step, so the addition does the rounding.
    const float anchor = PowerOfTwo(24 - kBias - kMantissaBits);
    uint32_t bits =
        magnitude < kRebias + (1 << 23)
            ? BitCast<uint32_t>(BitCast<float>(magnitude) + anchor) - BitCast<uint32_t>(anchor)
            : ShiftRightRounded<kDroppedBits>(magnitude - kRebias);
    if (bits > kOverflow) bits = kOverflow;
    if (magnitude > kFloat32Infinity) bits = kNan;
    return bits | (BitCast<uint32_t>(value) ^ magnitude) >> kSignShift;
  }

 private:
  static HCCL_KERNEL_CODE float PowerOfTwo(int exponent) {
    return BitCast<float>((127 + exponent) << 23);
  }

  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kBias = (1 << (kWidth - 2 - kMantissaBits)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kSignShift = 32 - kWidth;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kFloat32Infinity = 0x7f800000;

  // Patterns of this format.
  static constexpr uint32_t kMagnitudeMask = (1 << (kWidth - 1)) - 1;
  static constexpr uint32_t kSmallestNormal = 1 << kMantissaBits;
  static constexpr uint32_t kLargestFinite = kMagnitudeMask - (kHasInfinity ? kSmallestNormal : 1);
  static constexpr uint32_t kOverflow = kLargestFinite + (kHasInfinity ? 1 : 0);
  static constexpr uint32_t kNan = kHasInfinity ? kOverflow + kSmallestNormal / 2 : kMagnitudeMask;
};

using Float16 = Minifloat<uint16_t, 10, true>;
using Float8e5m2 = Minifloat<uint8_t, 2, true>;
using Float8e4m3 = Minifloat<uint8_t, 3, false>;

}  // namespace hccl::cuda::format
