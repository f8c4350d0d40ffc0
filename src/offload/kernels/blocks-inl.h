// Loads and stores a block of several vectors. Narrow floats convert a block in fewer instructions
// than its vectors one by one, because they can then use all the lanes of a vector of elements.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_BLOCKS_INL_H
#undef HCCL_KERNELS_BLOCKS_INL_H
#else
#define HCCL_KERNELS_BLOCKS_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

// The vectors in a kernel's main block. Four of float32 make one of 8-bit floats.
inline constexpr size_t kUnroll = 4;

// Highway has non-temporal stores only on x86, and only for 16 bytes or more.
template <class D>
inline constexpr bool kCanStream = HWY_ARCH_X86&& hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) >= 16;

// A reduction's outputs. Kernels copy such fields, as the compiler must assume that any store to an
// output changes the Reduction.
struct Outputs {
  HWY_INLINE Outputs(const Reduction& r, int count, bool streaming)
      : first(r.outputs[0]), last(r.outputs[count - 1]), two(count == 2), stream(streaming) {}

  template <class D, size_t kVectors>
  HWY_INLINE void Write(D d, size_t index, const hn::Vec<D> (&values)[kVectors]) const {
    auto* to = reinterpret_cast<hn::TFromD<D>*>(first) + index;
    if (kCanStream<D> && stream) {
      for (size_t k = 0; k < kVectors; ++k) hn::Stream(values[k], d, to + k * hn::Lanes(d));
    } else {
      for (size_t k = 0; k < kVectors; ++k) hn::StoreU(values[k], d, to + k * hn::Lanes(d));
    }
    if (!two) return;
    to = reinterpret_cast<hn::TFromD<D>*>(last) + index;
    for (size_t k = 0; k < kVectors; ++k) hn::StoreU(values[k], d, to + k * hn::Lanes(d));
  }

  // For partial results of two words. `index` counts elements.
  template <class D>
  HWY_INLINE void WritePairs(D d, size_t index, hn::Vec<D> even, hn::Vec<D> odd) const {
    hn::StoreInterleaved2(even, odd, d, reinterpret_cast<hn::TFromD<D>*>(first) + 2 * index);
    if (!two) return;
    hn::StoreInterleaved2(even, odd, d, reinterpret_cast<hn::TFromD<D>*>(last) + 2 * index);
  }

  std::byte* first;
  std::byte* last;
  bool two;
  bool stream;
};

// An infinity or a NaN in any shows in their sum, and one test of that is cheaper than one of each.
// A sum that overflows by itself only sends its block the slower way.
template <class D, size_t kVectors>
HWY_INLINE bool AllFinite(D d, const hn::Vec<D> (&values)[kVectors]) {
  auto sum = values[0];
  for (size_t k = 1; k < kVectors; ++k) sum = hn::Add(sum, values[k]);
  return hn::AllFalse(d, hn::IsNaN(hn::Sub(sum, sum)));
}

// One object loads a block of each input, and then stores the result. This one converts each vector
// by itself.
template <class Format, class D, size_t kVectors>
class BasicBlock {
  using Stored = typename Format::Stored;
  using Values = hn::Vec<D>[kVectors];
  static constexpr size_t kLanes = hn::MaxLanes(D());

 public:
  static constexpr float kUnit = 1;
  static constexpr bool kStoresAnyNan = false;  // Otherwise the caller makes them canonical.

  HWY_INLINE void Load(const std::byte* array, size_t index, Values& values) {
    for (size_t k = 0; k < kVectors; ++k) {
      values[k] = LoadElements<Format>(D(), array, index + k * kLanes);
    }
  }

  // `of_two` says that each value is the sum, the mean or the product of two elements.
  HWY_INLINE void Store(const Outputs& outputs, size_t index, Values& values, bool /*of_two*/) {
    const hn::Rebind<Stored, D> stored;
    hn::Vec<decltype(stored)> encoded[kVectors];
    for (size_t k = 0; k < kVectors; ++k) encoded[k] = Format::Encode(D(), values[k]);
    outputs.Write(stored, index, encoded);
  }
};

// kRaw says that no operand holds partial results. The values then need not match theirs, so the
// lanes may be in any order, and the values are in units of kUnit.
template <class Format, bool kRaw, class D, size_t kVectors>
class Block : public BasicBlock<Format, D, kVectors> {};

#if HWY_TARGET != HWY_SCALAR

// These gather one half of each lane of two vectors into one vector. The halves from `first` come
// first, or with kInterleaved go to the even lanes, which needs no costly shuffle.
template <bool kInterleaved, class V>
HWY_INLINE auto TopHalves(V first, V second) {
  const hn::RepartitionToNarrow<hn::DFromV<V>> d;
  if constexpr (kInterleaved) {
    return hn::OddEven(hn::BitCast(d, second),
                       hn::BitCast(d, hn::ShiftRight<4 * sizeof(hn::TFromV<V>)>(first)));
  } else {
    return hn::ConcatOdd(d, hn::BitCast(d, second), hn::BitCast(d, first));
  }
}
template <bool kInterleaved, class V>
HWY_INLINE auto BottomHalves(V first, V second) {
  const hn::RepartitionToNarrow<hn::DFromV<V>> d;
  if constexpr (kInterleaved) {
    return hn::OddEven(hn::BitCast(d, hn::ShiftLeft<4 * sizeof(hn::TFromV<V>)>(second)),
                       hn::BitCast(d, first));
  } else {
    return hn::ConcatEven(d, hn::BitCast(d, second), hn::BitCast(d, first));
  }
}

// The top halves, rounded to nearest with ties to even. They are gathered first, so that one
// rounding serves both vectors.
template <bool kInterleaved, class V>
HWY_INLINE auto RoundedTopHalves(V first, V second) {
  const auto kept = TopHalves<kInterleaved>(first, second);
  const hn::DFromV<decltype(kept)> d;
  const hn::RebindToSigned<decltype(d)> di;
  // This is above a half if what is dropped is, or if that is a half while `kept` is odd.
  const auto excess =
      hn::Or(BottomHalves<kInterleaved>(first, second), hn::And(kept, hn::Set(d, 1)));
  const auto up = hn::BroadcastSignBit(hn::BitCast(di, hn::SaturatedSub(excess, hn::Set(d, 1))));
  return hn::Sub(kept, hn::BitCast(d, up));
}

template <typename T, typename Sum, bool kRaw, class D>
class Block<Widened<T, Sum>, kRaw, D, kUnroll> : public BasicBlock<Widened<T, Sum>, D, kUnroll> {
 public:
  HWY_INLINE void Store(const Outputs& outputs, size_t index, hn::Vec<D> (&values)[kUnroll],
                        bool /*of_two*/) {
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<std::make_unsigned_t<T>, D> stored;
    const auto first = BottomHalves<false>(hn::BitCast(du, values[0]), hn::BitCast(du, values[1]));
    const auto second = BottomHalves<false>(hn::BitCast(du, values[2]), hn::BitCast(du, values[3]));
    if constexpr (sizeof(Sum) == 2 * sizeof(T)) {
      outputs.Write(stored, index, {first, second});
    } else {
      outputs.Write(stored, index, {BottomHalves<false>(first, second)});
    }
  }
};

template <bool kRaw, class D>
class Block<Bfloat16, kRaw, D, kUnroll> : public BasicBlock<Bfloat16, D, kUnroll> {
  using Values = hn::Vec<D>[kUnroll];
  using Words = hn::RebindToUnsigned<D>;
  using Elements = hn::Repartition<uint16_t, D>;

 public:
  HWY_INLINE void Load(const std::byte* array, size_t index, Values& values) {
    if constexpr (!kRaw) return BasicBlock<Bfloat16, D, kUnroll>::Load(array, index, values);
    const auto* from = reinterpret_cast<const uint16_t*>(array) + index;
    for (size_t k = 0; k < kUnroll; k += 2) {
      const auto pairs = hn::BitCast(Words(), hn::LoadU(Elements(), from + k * hn::Lanes(D())));
      values[k] = hn::BitCast(D(), hn::ShiftLeft<16>(pairs));
      values[k + 1] = hn::BitCast(D(), hn::And(pairs, hn::Set(Words(), 0xffff0000)));
    }
  }

  HWY_INLINE void Store(const Outputs& outputs, size_t index, Values& values, bool /*of_two*/) {
    hn::Vec<Elements> encoded[kUnroll / 2];
    for (size_t k = 0; k < kUnroll; k += 2) {
      encoded[k / 2] = RoundedTopHalves<kRaw>(hn::BitCast(Words(), values[k]),
                                              hn::BitCast(Words(), values[k + 1]));
    }
    outputs.Write(Elements(), index, encoded);
  }
};

template <int kExponentBits, bool kRaw, class D>
class Block<Float8<kExponentBits>, kRaw, D, kUnroll> {
  using Format = Float8<kExponentBits>;
  using Values = hn::Vec<D>[kUnroll];
  using Halves = hn::Repartition<uint16_t, D>;
  using Bytes = hn::Repartition<uint8_t, D>;
  static constexpr size_t kLanes = hn::MaxLanes(D());
  // It is cheaper to compute with e4m3's NaN as a number, and to remember where it was.
  static constexpr bool kTracksNans = kRaw && !Format::kHasInfinity;

 public:
  static constexpr float kUnit = kRaw ? Format::kUnit : 1;
  static constexpr bool kStoresAnyNan = true;

  HWY_INLINE Block() : largest_(hn::Zero(Bytes())) {}

  HWY_INLINE void Load(const std::byte* array, size_t index, Values& values) {
    const Halves dh;
    const auto* from = reinterpret_cast<const uint8_t*>(array) + index;
    HWY_ALIGN uint16_t halves[kUnroll * kLanes];
    if constexpr (kRaw) {
      const auto bytes = hn::LoadU(Bytes(), from);
      if constexpr (kTracksNans) largest_ = hn::Max(largest_, hn::Add(bytes, bytes));
      const auto pairs = hn::BitCast(dh, bytes);
      hn::Store(Format::TopByteToFloat16(dh, hn::ShiftLeft<8>(pairs)), dh, halves);
      const auto odd = Format::kHasInfinity ? hn::And(pairs, hn::Set(dh, 0xff00)) : pairs;
      hn::Store(Format::TopByteToFloat16(dh, odd), dh, halves + 2 * kLanes);
    } else {
      for (size_t i = 0; i < kUnroll * kLanes; i += 2 * kLanes) {
        const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Halves>(), from + i);
        hn::Store(Format::ToFloat16(dh, bytes), dh, halves + i);
      }
    }
    // On x86, a conversion from a register needs a shuffle, and one from memory does not. This
    // keeps the compiler from bypassing the array.
    asm("" : "+m"(halves));
    for (size_t k = 0; k < kUnroll; ++k) {
      values[k] = LoadElements<Float16>(D(), reinterpret_cast<std::byte*>(halves), k * kLanes);
      if constexpr (Format::kUnit != kUnit)
        values[k] = hn::Mul(values[k], hn::Set(D(), Format::kUnit));
    }
  }

  // With `of_two`, rounding to float16 first changes no result, as the tests show for every pair.
  HWY_INLINE void Store(const Outputs& outputs, size_t index, Values& values, bool of_two) {
    const Bytes d;
    if constexpr (Format::kUnit != kUnit) {
      for (auto& value : values) value = hn::Mul(value, hn::Set(D(), 1 / Format::kUnit));
    }
    if (!of_two) {
      for (auto& value : values) value = Format::RoundToOdd(D(), value);
    }
    const auto first = Narrow(values[0], values[1]);
    const auto second = Narrow(values[2], values[3]);
    auto bits =
        RoundedTopHalves<kRaw>(Format::Aligned(Halves(), first), Format::Aligned(Halves(), second));
    const auto top = TopHalves<kRaw>(first, second);
    if constexpr (!Format::kHasInfinity) bits = hn::OrAnd(bits, top, hn::Set(d, 0x80));
    // The conversion made every NaN quiet, so these six bits of its top byte are set.
    auto nan = hn::Eq(hn::AndNot(top, hn::Set(d, Float16::kNan >> 8)), hn::Zero(d));
    if constexpr (kTracksNans) nan = hn::Or(nan, hn::Eq(largest_, hn::Set(d, 2 * Format::kNan)));
    outputs.Write(d, index, {hn::IfThenElse(nan, hn::Set(d, Format::kNan), bits)});
  }

 private:
  static HWY_INLINE hn::Vec<Halves> Narrow(hn::Vec<D> lower, hn::Vec<D> upper) {
    return hn::Combine(Halves(), Float16::Encode(D(), upper), Float16::Encode(D(), lower));
  }

  hn::Vec<Bytes> largest_;  // Twice the largest magnitude loaded into each lane.
};

#endif

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
