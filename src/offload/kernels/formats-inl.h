// How each element type is held in memory and computed on. A format has a `Stored` and a `Computed`
// lane type, and converts vectors of them with Decode and Encode. Both take the tag of the computed
// vector. Encode is given only canonical NaNs. A narrow float also names two of its bit patterns:
// kLargest is the largest magnitude that is not a NaN, and kNan is the canonical NaN.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_FORMATS_INL_H
#undef HCCL_KERNELS_FORMATS_INL_H
#else
#define HCCL_KERNELS_FORMATS_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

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

// An integer in wider lanes, in which the sum for an average cannot wrap.
template <typename T, typename Sum>
struct Widened {
  using Stored = T;
  using Computed = Sum;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    if constexpr (sizeof(Sum) < 8) {
      return hn::PromoteTo(d, stored);
    } else if constexpr (sizeof(T) < 4) {
      return hn::PromoteTo(d, hn::PromoteTo(hn::Rebind<int32_t, D>(), stored));
    } else {
      return hn::BitCast(d, hn::PromoteTo(hn::Rebind<hwy::MakeWide<T>, D>(), stored));
    }
  }
  template <class D>
  static HWY_INLINE auto Encode(D /*d*/, hn::Vec<D> value) {
    const auto bits = hn::BitCast(hn::RebindToUnsigned<D>(), value);
    return hn::BitCast(hn::Rebind<T, D>(),
                       hn::TruncateTo(hn::Rebind<std::make_unsigned_t<T>, D>(), bits));
  }
};

// A narrow float as an integer key with the same order, so that min and max need not widen it. The
// keys are rotated until the NaNs of both signs lie at the end that wins.
template <class Format, bool kIsMin>
struct Ordered {
  using Stored = std::make_signed_t<typename Format::Stored>;
  using Computed = Stored;

  template <class D, class V>
  static HWY_INLINE V Decode(D d, V stored) {
    return hn::Add(FlipNegative(d, stored), hn::Set(d, kRotation));
  }
  template <class D, class V>
  static HWY_INLINE V Encode(D d, V key) {
    const auto nan = kIsMin ? hn::Lt(key, hn::Set(d, Limits::min() + 2 * kNans))
                            : hn::Gt(key, hn::Set(d, Limits::max() - 2 * kNans));
    return hn::IfThenElse(nan, hn::Set(d, Format::kNan),
                          FlipNegative(d, hn::Sub(key, hn::Set(d, kRotation))));
  }

 private:
  using Limits = std::numeric_limits<Stored>;
  static constexpr int kNans = Limits::max() - Format::kLargest;  // Of each sign.
  static constexpr int kRotation = kIsMin ? kNans : -kNans;

  template <class D, class V>
  static HWY_INLINE V FlipNegative(D d, V bits) {
    return hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), hn::Set(d, Limits::max())));
  }
};

// Rounds the bits above the lowest kDropped to nearest, with ties to even.
template <int kDropped, class V>
HWY_INLINE V RoundAbove(V bits) {
  const hn::DFromV<V> d;
  const V odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(d, 1));
  return hn::Add(hn::Add(bits, hn::Set(d, (1 << (kDropped - 1)) - 1)), odd);
}

// The top half of a float32. Highway's own conversion truncates in some versions.
struct Bfloat16 {
  using Stored = int16_t;  // Signed, so that the saturating DemoteTo keeps every pattern.
  using Computed = float;
  static constexpr int kLargest = 0x7f80;
  static constexpr int kNan = 0x7fc0;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToSigned<D>(), stored)));
  }
  template <class D>
  static HWY_INLINE auto Encode(D /*d*/, hn::Vec<D> value) {
    const auto rounded = RoundAbove<16>(hn::BitCast(hn::RebindToSigned<D>(), value));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::ShiftRight<16>(rounded));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Computed = float;
  static constexpr int kLargest = 0x7c00;
  static constexpr int kNan = 0x7e00;

#if HWY_TARGET != HWY_SCALAR
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), stored));
  }
  template <class D>
  static HWY_INLINE auto Encode(D /*d*/, hn::Vec<D> value) {
    return hn::BitCast(hn::Rebind<Stored, D>(),
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value));
  }
#else
  // Highway's emulation of the hardware conversions mishandles infinity and rounding.
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, stored);
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7fff));
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, kSmallest));
    const auto normal = hn::Add(hn::ShiftLeft<kDroppedBits>(magnitude), hn::Set(di, kRebias));
    const auto finite = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kSmallestNormal)),
                                       hn::BitCast(di, subnormal), normal);
    const auto special =
        hn::IfThenZeroElse(hn::Lt(magnitude, hn::Set(di, kLargest)), hn::Set(di, kFloat32Infinity));
    const auto sign = hn::ShiftLeft<16>(hn::Xor(bits, magnitude));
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
    const auto normal = hn::ShiftRight<kDroppedBits>(
        RoundAbove<kDroppedBits>(hn::Sub(magnitude, hn::Set(di, kRebias))));
    auto bits = hn::IfThenElse(hn::Lt(normal, hn::Set(di, kSmallestNormal + 1)), subnormal, normal);
    bits = hn::Min(bits, hn::Set(di, kLargest));
    bits =
        hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, kFloat32Infinity)), hn::Set(di, kNan), bits);
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(di, value)), hn::Set(di, 0x8000));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::Or(bits, sign));
  }

 private:
  static constexpr int kDroppedBits = 13;
  static constexpr int32_t kRebias = (127 - 15) << 23;
  static constexpr int32_t kFloat32Infinity = 0x7f800000;
  static constexpr int32_t kSmallestNormal = 0x400;
  static constexpr float kSmallest = 0x1p-24F;
#endif
};

// The 8-bit floats convert through float16. An e5m2 is the top half of one. An e4m3 whose fields
// are moved to where float16 has them reads as 1/256 of its value. It has no infinity, saturates,
// and has one NaN of each sign.
template <int kExponentBits>
struct Float8 {
  using Stored = uint8_t;
  using Computed = float;
  static constexpr bool kHasInfinity = kExponentBits == 5;
  static constexpr int kLargest = kHasInfinity ? 0x7c : 0x7e;
  static constexpr int kNan = kHasInfinity ? 0x7e : 0x7f;
  static constexpr float kUnit = kHasInfinity ? 1 : 256;  // What a float16 of 1 stands for.

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Decode(D d, V stored) {
    const auto value = Float16::Decode(d, ToFloat16(hn::Rebind<uint16_t, D>(), stored));
    return kHasInfinity ? value : hn::Mul(value, hn::Set(d, kUnit));
  }

  template <class D>
  static HWY_INLINE auto Encode(D d, hn::Vec<D> value) {
    const hn::Rebind<uint16_t, D> dh;
    if constexpr (!kHasInfinity) value = hn::Mul(value, hn::Set(d, 1 / kUnit));
    const auto half = Float16::Encode(d, RoundToOdd(d, value));
    auto bits = RoundAbove<8>(Aligned(dh, half));
    if constexpr (!kHasInfinity) {
      bits = hn::IfThenElse(hn::Eq(half, hn::Set(dh, Float16::kNan)), hn::Set(dh, kNan << 8),
                            hn::Or(bits, hn::And(half, hn::Set(dh, 0x8000))));
    }
    return hn::TruncateTo(hn::Rebind<Stored, D>(), hn::ShiftRight<8>(bits));
  }

  template <class DH, class V>
  static HWY_INLINE hn::Vec<DH> ToFloat16(DH dh, V stored) {
    const auto half = TopByteToFloat16(dh, hn::ShiftLeft<8>(hn::PromoteTo(dh, stored)));
    if constexpr (kHasInfinity) return half;
    // Only a NaN carries into the top bit of the exponent, which makes it a NaN of float16.
    return hn::Or(half, hn::And(hn::Add(half, hn::Set(dh, 0x80)), hn::Set(dh, 0x4000)));
  }

  // This one takes the NaN of e4m3 for a number. For e5m2, the bottom bytes must be zero.
  template <class DH>
  static HWY_INLINE hn::Vec<DH> TopByteToFloat16(DH dh, hn::Vec<DH> bytes) {
    if constexpr (kHasInfinity) return bytes;
    const auto moved = hn::ShiftRight<1>(hn::BitCast(hn::RebindToSigned<DH>(), bytes));
    return hn::And(hn::BitCast(dh, moved), hn::Set(dh, 0xbf80));
  }

  // Moves a float16's fields to where the top byte has them. An e4m3 loses its sign, and saturates.
  template <class DH>
  static HWY_INLINE hn::Vec<DH> Aligned(DH dh, hn::Vec<DH> half) {
    return kHasInfinity ? half : hn::Min(hn::Add(half, half), hn::Set(dh, kLargest << 8));
  }

  // Rounding to float16 first could make a tie of what was none. So this keeps six bits of
  // mantissa, which float16 holds even at the smallest tie, and sets the last if any were dropped.
  template <class D>
  static HWY_INLINE hn::Vec<D> RoundToOdd(D d, hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = hn::BitCast(du, value);
    const auto dropped = hn::Set(du, (1 << (23 - 6)) - 1);
    const auto carry = hn::Add(hn::And(bits, dropped), dropped);
    return hn::BitCast(d, hn::AndNot(dropped, hn::Or(bits, carry)));
  }
};
using Float8e4m3 = Float8<4>;
using Float8e5m2 = Float8<5>;

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
