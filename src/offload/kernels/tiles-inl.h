// The loops between a tile of float32 and an array of a type, and the arithmetic on a tile.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_TILES_INL_H
#undef HCCL_KERNELS_TILES_INL_H
#else
#define HCCL_KERNELS_TILES_INL_H
#endif

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/blocks-inl.h"
#include "offload/kernels/divisor-inl.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/wire_driver.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE::wire {

using DF = hn::ScalableTag<float>;
using DI = hn::ScalableTag<int32_t>;
using DU = hn::ScalableTag<uint32_t>;
using Floats = hn::Vec<DF>;
using Ints = hn::Vec<DI>;

inline constexpr size_t kLanes = hn::MaxLanes(DF());
inline constexpr int32_t kSignBit = INT32_MIN;
inline constexpr int32_t kInfinity = 0x7f800000;
inline constexpr int32_t kQuietNan = 0x7fc00000;
inline constexpr int32_t kLargestBfloat16 = 0x7f7f0000;

HWY_INLINE Ints Int(int32_t value) { return hn::Set(DI(), value); }
HWY_INLINE Floats Float(float value) { return hn::Set(DF(), value); }
HWY_INLINE Ints AsInts(Floats values) { return hn::BitCast(DI(), values); }
HWY_INLINE Floats AsFloats(Ints bits) { return hn::BitCast(DF(), bits); }

// As integers, magnitudes keep their order, and NaNs are the largest.
HWY_INLINE Ints Magnitude(Floats values) { return hn::And(AsInts(values), Int(~kSignBit)); }

// These two need no alignment, not even to an element.
template <class D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const std::byte* from) {
#if HWY_TARGET == HWY_SCALAR
  hn::TFromD<D> lane;
  std::memcpy(&lane, from, sizeof(lane));
  return hn::Set(d, lane);
#else
  return hn::BitCast(
      d, hn::LoadU(hn::Repartition<uint8_t, D>(), reinterpret_cast<const uint8_t*>(from)));
#endif
}

template <class V>
HWY_INLINE void StoreBytes(V lanes, std::byte* to) {
#if HWY_TARGET == HWY_SCALAR
  const auto lane = hn::GetLane(lanes);
  std::memcpy(to, &lane, sizeof(lane));
#else
  const hn::Repartition<uint8_t, hn::DFromV<V> > d;
  hn::StoreU(hn::BitCast(d, lanes), d, reinterpret_cast<uint8_t*>(to));
#endif
}

// The loops take turns, so an operand is read in bursts, between which the hardware stops
// prefetching it. This asks for what the next tile has in place of these bytes.
template <size_t kGroupBytes, size_t kBytes = kGroupBytes>
HWY_INLINE void PrefetchNextTile(const void* address) {
  const auto* next = static_cast<const std::byte*>(address) + kWireTile / kWireGroup * kGroupBytes;
  for (size_t i = 0; i < kBytes; i += 64) __builtin_prefetch(next + i);
}

// Makes NaNs canonical, and limits the finite magnitudes to the one whose bits are `limit`.
HWY_INLINE void Limit(Floats (&values)[kUnroll], int32_t limit) {
  Ints largest = Magnitude(values[0]);
  for (size_t k = 1; k < kUnroll; ++k) largest = hn::Max(largest, Magnitude(values[k]));
  if (HWY_LIKELY(hn::AllFalse(DI(), hn::Gt(largest, Int(limit))))) return;
  for (Floats& value : values) {
    const Floats limited =
        hn::CopySignToAbs(AsFloats(hn::Min(Magnitude(value), Int(limit))), value);
    value = hn::IfThenElse(hn::IsFinite(value), limited, Canonical(DF(), value));
  }
}

HWY_INLINE void LoadBlock(const float* from, Floats (&values)[kUnroll]) {
  for (size_t k = 0; k < kUnroll; ++k) values[k] = hn::LoadU(DF(), from + k * kLanes);
}

HWY_INLINE void StoreBlock(const Floats (&values)[kUnroll], float* to) {
  for (size_t k = 0; k < kUnroll; ++k) hn::StoreU(values[k], DF(), to + k * kLanes);
}

// kLargest has the bits of the type's largest finite value, as a float32.
template <class Format, int32_t kLargest>
class Array {
  using Stored = typename Format::Stored;

  static HWY_INLINE void Prefetch(const std::byte* block) {
    PrefetchNextTile<kWireGroup * sizeof(Stored), kUnroll * kLanes * sizeof(Stored)>(block);
  }
  static HWY_INLINE void Prefetch(const float* block) {
    PrefetchNextTile<kWireGroup * sizeof(float), kUnroll * kLanes * sizeof(float)>(block);
  }

  static HWY_INLINE Floats Load(const std::byte* from, size_t index) {
    return Format::Decode(DF(), LoadBytes(hn::Rebind<Stored, DF>(), from + index * sizeof(Stored)));
  }

  static void Decode(const std::byte* from, size_t count, float* values) {
    for (size_t i = 0; i < count; i += kUnroll * kLanes) {
      Prefetch(from + i * sizeof(Stored));
      Floats block[kUnroll];
      for (size_t k = 0; k < kUnroll; ++k) block[k] = Load(from, i + k * kLanes);
      StoreBlock(block, values + i);
    }
  }

  static void DecodeAndAdd(const std::byte* from, size_t count, const float* terms, float* sums) {
    for (size_t i = 0; i < count; i += kUnroll * kLanes) {
      Prefetch(from + i * sizeof(Stored));
      Prefetch(terms + i);
      Floats block[kUnroll];
      LoadBlock(terms + i, block);
      for (size_t k = 0; k < kUnroll; ++k) block[k] = hn::Add(block[k], Load(from, i + k * kLanes));
      StoreBlock(block, sums + i);
    }
  }

  static HWY_INLINE void Narrow(const Floats (&block)[kUnroll], std::byte* to) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (std::is_same_v<Format, Bfloat16>) {
      for (size_t k = 0; k < kUnroll; k += 2) {
        StoreBytes(
            RoundedTopHalves<false>(hn::BitCast(DU(), block[k]), hn::BitCast(DU(), block[k + 1])),
            to + k * kLanes * sizeof(Stored));
      }
      return;
    }
#endif
    for (size_t k = 0; k < kUnroll; ++k) {
      StoreBytes(Format::Encode(DF(), block[k]), to + k * kLanes * sizeof(Stored));
    }
  }

  static HWY_NOINLINE void StoreLimited(const float* values, size_t count, std::byte* to,
                                        int32_t limit) {
    for (size_t i = 0; i < count; i += kUnroll * kLanes) {
      Floats block[kUnroll];
      LoadBlock(values + i, block);
      Limit(block, limit);
      Prefetch(values + i);
      Prefetch(to + i * sizeof(Stored));
      Narrow(block, to + i * sizeof(Stored));
    }
  }

  static void Encode(const float* values, size_t count, std::byte* to) {
    StoreLimited(values, count, to, kLargest);
  }

  static void Store(const float* values, size_t count, std::byte* to) {
    StoreLimited(values, count, to, kInfinity);
  }

  static void Round(const float* values, size_t count, float* rounded) {
    for (size_t i = 0; i < count; i += kLanes) {
      const Floats value = Canonical(DF(), hn::LoadU(DF(), values + i));
      if constexpr (std::is_same_v<Format, Bfloat16>) {
        const Ints bits = hn::AndNot(Int(0xffff), RoundAbove<16>(AsInts(value)));
        hn::StoreU(AsFloats(bits), DF(), rounded + i);
      } else {
        hn::StoreU(Format::Decode(DF(), Format::Encode(DF(), value)), DF(), rounded + i);
      }
    }
  }

 public:
  static constexpr TypeLoops kLoops = {
      {kWireGroup * sizeof(Stored), Encode, Decode, DecodeAndAdd}, Store, Round};
};

using Float32Array = Array<Native<float>, kInfinity - 1>;
using Bfloat16Array = Array<Bfloat16, kLargestBfloat16>;
using Float16Array = Array<Float16, std::bit_cast<int32_t>(65504.0F)>;

inline void Multiply(const float* values, size_t count, float factor, float* products) {
  for (size_t i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(DF(), values + i), Float(factor)), DF(), products + i);
  }
}

inline void Divide(const float* values, size_t count, uint32_t divisor, float* quotients) {
  for (size_t i = 0; i < count; i += kUnroll * kLanes) {
    Floats block[kUnroll];
    LoadBlock(values + i, block);
    FloatDivisor(divisor).Divide(DF(), block);
    StoreBlock(block, quotients + i);
  }
}

}  // namespace hccl::HWY_NAMESPACE::wire
HWY_AFTER_NAMESPACE();

#endif
