// How each element type is held in memory and computed on. A format has a `Stored` and a `Computed`
// lane type, and converts vectors of them with Decode and Encode. Both take the tag of the computed
// vector. Encode is given only canonical NaNs.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_FORMATS_INL_H
#undef HCCL_KERNELS_FORMATS_INL_H
#else
#define HCCL_KERNELS_FORMATS_INL_H
#endif

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
struct Native {
  using Stored = T;
  using Computed = T;

  template <class D, class V>
  static HWY_INLINE V Decode(D /*d*/, V stored) {
    return stored;
  }
  template <class D, class V>
  static HWY_INLINE V Encode(D /*d*/, V value) {
    return value;
  }
};

template <class Format, class D>
HWY_INLINE hn::Vec<D> LoadElements(D d, const std::byte* array, size_t index) {
  using Stored = typename Format::Stored;
  const auto* first = reinterpret_cast<const Stored*>(array) + index;
  return Format::Decode(d, hn::LoadU(hn::Rebind<Stored, D>(), first));
}

// Which NaN an operation yields depends on the operands' order and on the instruction set.
template <class D>
HWY_INLINE hn::Vec<D> Canonical(D d, hn::Vec<D> value) {
  const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
  return hn::IfThenElse(hn::IsNaN(value), nan, value);
}

struct Bool : Native<uint8_t> {
  template <class D, class V>
  static HWY_INLINE V Decode(D d, V stored) {
    return hn::Min(stored, hn::Set(d, 1));
  }
};

// To nearest, with ties to even.
template <int kShift, class V>
HWY_INLINE V ShiftRightRounded(V bits) {
  const hn::DFromV<V> d;
  const V odd = hn::And(hn::ShiftRight<kShift>(bits), hn::Set(d, 1));
  return hn::ShiftRight<kShift>(hn::Add(hn::Add(bits, hn::Set(d, (1 << (kShift - 1)) - 1)), odd));
}

// The top half of a float32. Highway's own conversion truncates in some versions.
struct Bfloat16 {
  using Stored = int16_t;  // Signed, so that the saturating DemoteTo keeps every pattern.
  using Computed = float;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToSigned<D>(), stored)));
  }
  template <class D>
  static HWY_INLINE auto Encode(D /*d*/, hn::Vec<D> value) {
    return hn::DemoteTo(hn::Rebind<Stored, D>(),
                        ShiftRightRounded<16>(hn::BitCast(hn::RebindToSigned<D>(), value)));
  }

  // A whole vector of elements splits into the even and the odd ones with no costly shuffle.
  template <class D, class V>
  static HWY_INLINE void DecodePairs(D d, V stored, hn::Vec<D>& even, hn::Vec<D>& odd) {
    const hn::RebindToSigned<D> di;
    even = hn::BitCast(d, hn::ShiftLeft<16>(hn::BitCast(di, stored)));
    odd = hn::BitCast(d, hn::And(hn::BitCast(di, stored), hn::Set(di, ~0xffff)));
  }
  // The halves are gathered first, so that one rounding serves both vectors.
  template <class D>
  static HWY_INLINE auto EncodePairs(D /*d*/, hn::Vec<D> even, hn::Vec<D> odd) {
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<uint16_t, D> halves;
    const auto one = hn::Set(halves, 1);
    const auto kept = hn::OddEven(hn::BitCast(halves, odd),
                                  hn::BitCast(halves, hn::ShiftRight<16>(hn::BitCast(du, even))));
    const auto dropped = hn::OddEven(hn::BitCast(halves, hn::ShiftLeft<16>(hn::BitCast(du, odd))),
                                     hn::BitCast(halves, even));
    // Its top bit says that `dropped` is above a half, or is a half while `kept` is odd.
    const auto excess = hn::SaturatedSub(hn::Or(dropped, hn::And(kept, one)), one);
    return hn::BitCast(hn::Repartition<Stored, D>(), hn::Add(kept, hn::ShiftRight<15>(excess)));
  }
};

// A float with fewer exponent bits than float32. One without infinity saturates, and has one NaN.
template <typename Bits, int kMantissaBits, bool kHasInfinity>
class Minifloat {
 public:
  using Stored = Bits;
  using Computed = float;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, stored);
    const auto magnitude = hn::And(bits, hn::Set(di, kMagnitudeMask));
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, kSmallest));
    const auto normal = hn::Add(hn::ShiftLeft<kDroppedBits>(magnitude), hn::Set(di, kRebias));
    const auto finite = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kSmallestNormal)),
                                       hn::BitCast(di, subnormal), normal);
    const auto special = hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(di, kLargestFinite)),
                                            hn::Set(di, kFloat32Infinity));
    const auto sign = hn::ShiftLeft<kSignShift>(hn::Xor(bits, magnitude));
    return hn::BitCast(d, hn::Or(hn::Or(finite, special), sign));
  }

  template <class D>
  static HWY_INLINE auto Encode(D d, hn::Vec<D> value) {
    const hn::RebindToSigned<D> di;
    const auto magnitude = hn::BitCast(di, hn::Abs(value));
    // The last place of `anchor` is worth one subnormal step, so the addition does the rounding.
    const auto anchor = hn::Set(d, kSmallest * (1 << 23));
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::Abs(value), anchor)), hn::BitCast(di, anchor));
    const auto normal = ShiftRightRounded<kDroppedBits>(hn::Sub(magnitude, hn::Set(di, kRebias)));
    auto bits = hn::IfThenElse(hn::Lt(normal, hn::Set(di, kSmallestNormal + 1)), subnormal, normal);
    bits = hn::Min(bits, hn::Set(di, kOverflow));
    bits =
        hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, kFloat32Infinity)), hn::Set(di, kNan), bits);
    const auto sign = hn::And(hn::ShiftRight<kSignShift>(hn::BitCast(di, value)),
                              hn::Set(di, kMagnitudeMask + 1));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::Or(bits, sign));
  }

 private:
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kBias = (1 << (kWidth - 2 - kMantissaBits)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kSignShift = 32 - kWidth;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  static constexpr int32_t kFloat32Infinity = 0x7f800000;
  static constexpr float kSmallest = std::bit_cast<float>((128 - kBias - kMantissaBits) << 23);

  // Patterns of this format.
  static constexpr int32_t kMagnitudeMask = (1 << (kWidth - 1)) - 1;
  static constexpr int32_t kSmallestNormal = 1 << kMantissaBits;
  static constexpr int32_t kLargestFinite = kMagnitudeMask - (kHasInfinity ? kSmallestNormal : 1);
  static constexpr int32_t kOverflow = kLargestFinite + (kHasInfinity ? 1 : 0);
  static constexpr int32_t kNan = kHasInfinity ? kOverflow + kSmallestNormal / 2 : kMagnitudeMask;
};

// Only the hardware conversions will do: Highway's emulation mishandles infinity and rounding.
#if HWY_TARGET == HWY_SCALAR
using Float16 = Minifloat<uint16_t, 10, true>;
#else
struct Float16 {
  using Stored = uint16_t;
  using Computed = float;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), stored));
  }
  template <class D>
  static HWY_INLINE auto Encode(D /*d*/, hn::Vec<D> value) {
    return hn::BitCast(hn::Rebind<Stored, D>(),
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value));
  }
};
#endif

// The 8-bit floats widen through float16, which is quicker. This one is the top half of a float16.
struct Float8e5m2 : Minifloat<uint8_t, 2, true> {
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    return Float16::Decode(d, hn::ShiftLeft<8>(hn::PromoteTo(hn::Rebind<uint16_t, D>(), stored)));
  }
};

// With its fields moved to where float16 has them, it reads as 1/256 of its value.
struct Float8e4m3 : Minifloat<uint8_t, 3, false> {
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    const hn::Rebind<uint16_t, D> du;
    const auto bits = hn::ShiftLeft<7>(hn::PromoteTo(du, stored));
    // The sign is now one place too low, and moves up when added to itself.
    const auto half = hn::Add(bits, hn::And(bits, hn::Set(du, 0x4000)));
    const auto nan = hn::Set(du, 0x7f << 7);
    const auto is_nan = hn::VecFromMask(du, hn::Eq(hn::And(bits, nan), nan));
    return hn::Mul(Float16::Decode(d, hn::Or(half, is_nan)), hn::Set(d, 256));
  }
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
