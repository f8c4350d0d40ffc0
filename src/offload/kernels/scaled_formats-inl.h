// The rules of the wire formats in which a block of values shares a scale. docs/wire.md gives the
// layouts. A format has:
//
//   kBlock, kCodeBits  The values in a block, and the bits of each one's code.
//   Key                What ChooseScales is given the largest of, for each block.
//   ChooseScales       Fills in Scales for a vector of blocks.
//   Encode, Decode     Convert a vector of one block. A code is in the top bits of its lane.
//                      Encode leaves the other bits zero, and Decode ignores them.
//   Write, Read        Convert the scales of one group.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_SCALED_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_SCALED_FORMATS_INL_H
#undef HCCL_KERNELS_SCALED_FORMATS_INL_H
#else
#define HCCL_KERNELS_SCALED_FORMATS_INL_H
#endif

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE::wire {

inline constexpr int kFractionBits = 23;
inline constexpr int kBias = 127;

// The bits of 2^exponent.
constexpr int32_t Power(int exponent) { return (exponent + kBias) << kFractionBits; }

// The reciprocal of a tiny scale would overflow, and a subnormal one would lose bits. So values are
// first multiplied by 2^kBoost where their largest is below kTiny.
inline constexpr int kBoost = 64;
inline constexpr int32_t kTiny = Power(-100);
inline constexpr float kUnboost = std::bit_cast<float>(Power(-kBoost));

// MXFP8 and NVFP4 would round a larger float32 to 2^128 or more. This is 1.875 * 2^127.
inline constexpr int32_t kLargestCoded = 0x7f700000;

// For each block of a tile. A value is multiplied by `boost`, and then by `reciprocal`.
struct Scales {
  static constexpr size_t kMostBlocks = kWireTile / 16;
  HWY_ALIGN float boost[kMostBlocks];
  HWY_ALIGN float reciprocal[kMostBlocks];
  HWY_ALIGN int32_t code[kMostBlocks];
  HWY_ALIGN int32_t group_code[kMostBlocks];
};

template <int kBits>
HWY_INLINE Ints ShiftRightLogical(Ints bits) {
  return hn::BitCast(DI(), hn::ShiftRight<kBits>(hn::BitCast(DU(), bits)));
}

// A sign, kExponentBits and kMantissaBits, with subnormals and no special values.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kLeastExponent = 2 - (1 << (kExponentBits - 1));
  static constexpr int kDropped = kFractionBits - kMantissaBits;
  static constexpr int kSpareBits = 31 - kExponentBits - kMantissaBits;
  static constexpr int32_t kFields = ((1 << (kExponentBits + kMantissaBits)) - 1) << kDropped;

  // The last place of `anchor` is worth one step at this magnitude, so the addition rounds, and
  // leaves the number of steps in the low bits. The anchor's own low bits correct the bias.
  static HWY_INLINE Ints Encode(Floats magnitude, Floats sign) {
    constexpr int32_t kRebias = -(Power(kLeastExponent + kDropped) >> kDropped) & 0xff;
    const Ints binade =
        hn::Max(hn::And(AsInts(magnitude), Int(kInfinity)), Int(Power(kLeastExponent)));
    const Ints anchor = hn::Add(binade, Int((kDropped << kFractionBits) + kRebias));
    const Ints sum = AsInts(hn::Add(magnitude, AsFloats(anchor)));
    const Ints code = hn::Add(sum, hn::ShiftRight<kDropped>(sum));
    return hn::OrAnd(hn::ShiftLeft<kSpareBits>(code), AsInts(sign), Int(kSignBit));
  }

  // The exponent and the mantissa, where a float32 has them.
  static HWY_INLINE Ints Fields(Ints code) {
    return hn::And(hn::ShiftRight<kSpareBits - kDropped>(code), Int(kFields));
  }

  // Gives the value times 2^kShift. It avoids float32's subnormals, which some CPUs are slow at.
  template <int kShift>
  static HWY_INLINE Floats Decode(Ints code) {
    const Floats normal = AsFloats(hn::Add(Fields(code), Int(Power(kLeastExponent - 1 + kShift))));
    const Floats subnormal =
        hn::MulAdd(normal, Float(2), AsFloats(Int(Power(kLeastExponent + kShift) | kSignBit)));
    return AsFloats(hn::OrAnd(hn::Min(AsInts(normal), AsInts(subnormal)), code, Int(kSignBit)));
  }
};
using E4m3 = Minifloat<4, 3>;
using E2m1 = Minifloat<2, 1>;

// For the formats that have a code for a value that is not finite, and leave it out of the scale.
struct BlocksOf32 {
  static constexpr size_t kBlock = 32;
  static constexpr int kCodeBits = 8;

  // Those that are not finite become negative.
  static HWY_INLINE Ints Key(Floats values) {
    return hn::Add(Magnitude(values), Int(1 << kFractionBits));
  }

  static HWY_INLINE Ints LargestFinite(const int32_t* keys) {
    const Ints zero = Int(1 << kFractionBits);
    return hn::Sub(hn::Max(hn::Load(DI(), keys), zero), zero);
  }

  static HWY_INLINE Ints IfFinite(Floats values, Ints code, int32_t otherwise) {
    return hn::IfThenElse(hn::Lt(Magnitude(values), Int(kInfinity)), code, Int(otherwise));
  }

  static HWY_INLINE Floats NanIfEqual(Ints a, int32_t b, Floats values) {
    return AsFloats(hn::IfThenElse(hn::Eq(a, Int(b)), Int(kQuietNan), AsInts(values)));
  }
};

// The scale is within 2^-8 of the largest magnitude, whose code is therefore always 127. That
// decodes to the scale itself, so quantizing again chooses the same one.
struct Int8 : BlocksOf32 {
  static constexpr WireFormat kFormat = WireFormat::kInt8;
  static constexpr int32_t kBoosted = 0x8000;  // The scale has no other use for its sign.

  static HWY_INLINE void ChooseScales(const int32_t* keys, size_t block, Scales& scales) {
    const Ints largest = LargestFinite(keys + block);
    const auto tiny = hn::And(hn::Lt(largest, Int(kTiny)), hn::Gt(largest, Int(0)));
    const Floats boost = AsFloats(hn::IfThenElse(tiny, Int(Power(kBoost)), Int(Power(0))));
    const Ints boosted = hn::Min(AsInts(hn::Mul(AsFloats(largest), boost)), Int(kLargestBfloat16));
    const Ints scale = hn::AndNot(Int(0xffff), RoundAbove<16>(boosted));
    hn::Store(boost, DF(), scales.boost + block);
    hn::Store(hn::Div(Float(127), AsFloats(hn::Max(scale, Int(kTiny)))), DF(),
              scales.reciprocal + block);
    hn::Store(hn::Or(hn::ShiftRight<16>(scale), hn::IfThenElseZero(tiny, Int(kBoosted))), DI(),
              scales.code + block);
  }

  static HWY_INLINE Ints Encode(Floats values, const Scales& scales, size_t block) {
    const Floats scaled =
        hn::Mul(hn::Mul(values, Float(scales.boost[block])), Float(scales.reciprocal[block]));
    // The addition rounds, and leaves the integer in the low bits.
    const Ints code = AsInts(hn::Add(scaled, Float(0x1.8p23F)));
    return IfFinite(values, hn::ShiftLeft<24>(code), kSignBit);
  }

  static HWY_INLINE Floats Decode(Ints code, float scale) {
    const Ints integer = hn::ShiftRight<24>(code);
    const Floats fraction = hn::Mul(hn::ConvertTo(DF(), integer), Float(1.0F / 127));
    return NanIfEqual(integer, -128, hn::Mul(fraction, Float(scale)));
  }

  static HWY_INLINE void Write(const Scales& scales, size_t block, std::byte* to) {
    const uint32_t both = scales.code[block] | static_cast<uint32_t>(scales.code[block + 1]) << 16;
    std::memcpy(to, &both, sizeof(both));
  }

  static HWY_INLINE void Read(const std::byte* from, float (&scales)[2]) {
    for (size_t block = 0; block < 2; ++block) {
      uint16_t code = 0;
      std::memcpy(&code, from + block * sizeof(code), sizeof(code));
      scales[block] = std::bit_cast<float>(uint32_t{code} << 16);
      if (HWY_UNLIKELY(code >= kBoosted)) scales[block] *= -kUnboost;
    }
  }
};

// Quantizing again may halve the scale, and then doubles each element exactly.
struct Mxfp8 : BlocksOf32 {
  static constexpr WireFormat kFormat = WireFormat::kMxfp8;

  static HWY_INLINE void ChooseScales(const int32_t* keys, size_t block, Scales& scales) {
    // 448 is 1.75 * 2^8, and a fraction above 0.75 carries into the exponent.
    const Ints rounded = hn::Add(LargestFinite(keys + block), Int((1 << (kFractionBits - 2)) - 1));
    const Ints code = hn::Max(hn::Sub(hn::ShiftRight<kFractionBits>(rounded), Int(8)), Int(0));
    hn::Store(AsFloats(hn::ShiftLeft<kFractionBits>(hn::Sub(Int(2 * kBias), code))), DF(),
              scales.reciprocal + block);
    hn::Store(code, DI(), scales.code + block);
  }

  static HWY_INLINE Ints Encode(Floats values, const Scales& scales, size_t block) {
    const Floats magnitude = AsFloats(hn::Min(Magnitude(values), Int(kLargestCoded)));
    const Ints code = E4m3::Encode(hn::Mul(magnitude, Float(scales.reciprocal[block])), values);
    return IfFinite(values, code, Float8e4m3::kNan << 24);
  }

  // The least scale is subnormal, so these two double it and halve the elements.
  static HWY_INLINE Floats Decode(Ints code, float scale) {
    return NanIfEqual(E4m3::Fields(code), E4m3::kFields,
                      hn::Mul(E4m3::Decode<-1>(code), Float(scale)));
  }

  static HWY_INLINE void Read(const std::byte* from, float (&scales)[2]) {
    for (size_t block = 0; block < 2; ++block) {
      scales[block] =
          std::bit_cast<float>((static_cast<uint32_t>(from[block]) + 1) << kFractionBits);
    }
  }

  static HWY_INLINE void Write(const Scales& scales, size_t block, std::byte* to) {
    for (size_t i = 0; i < 2; ++i) to[i] = static_cast<std::byte>(scales.code[block + i]);
  }
};

// Unless a block's scale is the least, its largest value becomes 6 times that scale. So quantizing
// again chooses the same scales, and from the largest of them the same power of two.
struct Nvfp4 {
  static constexpr WireFormat kFormat = WireFormat::kNvfp4;
  static constexpr size_t kBlock = 16;
  static constexpr int kCodeBits = 4;
  // The largest float32 needs 2^118, which this makes the last value of a byte.
  static constexpr int kGroupBias = 137;
  static constexpr int kTopExponent = 7;  // Of a group's largest scale.
  static constexpr int kScaleBias = 1 - E4m3::kLeastExponent;

  static HWY_INLINE Ints Key(Floats values) { return Magnitude(values); }

  // A block that is not finite is lost, so it must have no say in its group's power of two.
  static HWY_INLINE Ints Largest(const int32_t* keys) {
    const Ints key = hn::Load(DI(), keys);
    return hn::IfThenElseZero(hn::Lt(key, Int(kInfinity)), hn::Min(key, Int(kLargestCoded)));
  }

  static HWY_INLINE Ints LargestOfGroup(const int32_t* keys, size_t block) {
#if HWY_TARGET == HWY_SCALAR
    Ints largest = Int(0);
    for (size_t i = 0; i < 4; ++i) largest = hn::Max(largest, Largest(keys + block / 4 * 4 + i));
    return largest;
#else
    const Ints largest = Largest(keys + block);
    const Ints of_pair = hn::Max(largest, hn::Shuffle2301(largest));
    return hn::Max(of_pair, hn::Shuffle1032(of_pair));
#endif
  }

  static HWY_INLINE Ints RoundedScale(Ints largest, Floats boost) {
    const Ints exact = AsInts(hn::Div(hn::Mul(AsFloats(largest), boost), Float(6)));
    return hn::AndNot(Int((1 << E4m3::kDropped) - 1), RoundAbove<E4m3::kDropped>(exact));
  }

  static HWY_INLINE void ChooseScales(const int32_t* keys, size_t block, Scales& scales) {
    // A group of zeros gets ordinary scales, since tiny ones are slower to decode.
    Ints top = LargestOfGroup(keys, block);
    top = hn::IfThenElse(hn::Eq(top, Int(0)),
                         Int(std::bit_cast<int32_t>(6.0F * (1 << kTopExponent))), top);
    const Ints shift = hn::IfThenElseZero(hn::Lt(top, Int(kTiny)), Int(kBoost));
    const Floats boost = AsFloats(hn::ShiftLeft<kFractionBits>(hn::Add(shift, Int(kBias))));

    // A code, plus `offset`, is the biased exponent of the boosted power of two.
    const Ints offset = hn::Add(shift, Int(kBias - kGroupBias));
    const Ints exponent =
        hn::Max(hn::Sub(hn::ShiftRight<kFractionBits>(RoundedScale(top, boost)), Int(kTopExponent)),
                offset);
    const Ints origin = hn::ShiftLeft<kFractionBits>(hn::Sub(exponent, Int(kScaleBias)));
    const Ints scale = hn::Max(RoundedScale(Largest(keys + block), boost),
                               hn::Add(origin, Int(1 << kFractionBits)));
    const auto finite = hn::Lt(hn::Load(DI(), keys + block), Int(kInfinity));
    hn::Store(boost, DF(), scales.boost + block);
    hn::Store(hn::Div(Float(1), AsFloats(scale)), DF(), scales.reciprocal + block);
    hn::Store(hn::IfThenElse(finite, hn::ShiftRight<E4m3::kDropped>(hn::Sub(scale, origin)),
                             Int(Float8e4m3::kNan)),
              DI(), scales.code + block);
    hn::Store(hn::Sub(exponent, offset), DI(), scales.group_code + block);
  }

  static HWY_INLINE Ints Encode(Floats values, const Scales& scales, size_t block) {
    // The sign of a NaN depends on the instruction set, and must not reach the codes.
    if (HWY_UNLIKELY(scales.code[block] == Float8e4m3::kNan)) return Int(0);
    const Floats scaled = hn::Mul(hn::Mul(hn::Abs(values), Float(scales.boost[block])),
                                  Float(scales.reciprocal[block]));
    return E2m1::Encode(AsFloats(hn::Min(AsInts(scaled), AsInts(Float(6)))), values);
  }

  static HWY_INLINE Floats Decode(Ints code, float scale) {
    return hn::Mul(E2m1::Decode<0>(code), Float(scale));
  }

  static HWY_INLINE void Write(const Scales& scales, size_t block, std::byte* to) {
    for (size_t i = 0; i < 4; ++i) to[i] = static_cast<std::byte>(scales.code[block + i]);
    to[4] = static_cast<std::byte>(scales.group_code[block]);
  }

  // Each product of a scale and the power of two is exact in float32.
  static HWY_INLINE void Read(const std::byte* from, float (&scales)[4]) {
    const int origin = static_cast<int>(from[4]) - kGroupBias - kScaleBias;
    for (size_t block = 0; block < 4; ++block) {
      const auto code = static_cast<uint32_t>(from[block]);
      const uint32_t fields = code << E4m3::kDropped;
      if (HWY_UNLIKELY(code == Float8e4m3::kNan)) {
        scales[block] = std::bit_cast<float>(kQuietNan);
      } else if (HWY_UNLIKELY(origin < -kBias)) {
        scales[block] = std::bit_cast<float>(fields + Power(origin + kBoost)) * kUnboost;
      } else {
        scales[block] = std::bit_cast<float>(fields + Power(origin));
      }
    }
  }
};

}  // namespace hccl::HWY_NAMESPACE::wire
HWY_AFTER_NAMESPACE();

#endif
