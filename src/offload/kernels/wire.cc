#include "offload/kernels/wire.h"

#include <cstddef>
#include <cstdint>

#include "base/status.h"
#include "offload/kernels/targets.h"
#include "offload/kernels/wire_driver.h"

// Highway compiles this file once for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "offload/kernels/wire.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
//
#include "hwy/highway.h"
#include "offload/kernels/scaled_formats-inl.h"
#include "offload/kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE::wire {
namespace {

// The loops of a format with scales. A group is 4 rows of 16 values, and the codes of each column
// share a word, with the first row's lowest. So vectors of any width pack them without a shuffle.
template <class Format>
class Codec {
  static constexpr size_t kRows = 4;
  static constexpr size_t kColumns = kWireGroup / kRows;
  static constexpr size_t kBlocks = kWireGroup / Format::kBlock;
  static constexpr size_t kWordBytes = kRows * Format::kCodeBits / 8;
  static constexpr size_t kCodeBytes = kColumns * kWordBytes;
  static constexpr size_t kGroupBytes = EncodedBytes(Format::kFormat, kWireGroup);
  static_assert(kLanes <= kColumns);

  static HWY_INLINE Ints LargestKeys(const float* block) {
    Ints largest = Format::Key(hn::LoadU(DF(), block));
    for (size_t i = kLanes; i < Format::kBlock; i += kLanes) {
      largest = hn::Max(largest, Format::Key(hn::LoadU(DF(), block + i)));
    }
    return largest;
  }

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE void FindLargestKeys(const float* values, size_t groups, int32_t* keys) {
    for (size_t block = 0; block < groups * kBlocks; ++block) {
      keys[block] = hn::GetLane(LargestKeys(values + block * Format::kBlock));
    }
  }
#else
  // The larger of each two adjacent lanes.
  static HWY_INLINE Ints Halve(Ints first, Ints second) {
    return hn::Max(hn::ConcatEven(DI(), second, first), hn::ConcatOdd(DI(), second, first));
  }

  // Each group is first reduced to one vector, and all are then halved until a block has one lane.
  static HWY_INLINE void FindLargestKeys(const float* values, size_t groups, int32_t* keys) {
    for (size_t group = 0; group < groups; ++group, values += kWireGroup) {
      Ints largest = Halve(LargestKeys(values), LargestKeys(values + Format::kBlock));
      if constexpr (kBlocks == 4) {
        largest = Halve(largest, Halve(LargestKeys(values + 2 * Format::kBlock),
                                       LargestKeys(values + 3 * Format::kBlock)));
      }
      hn::Store(largest, DI(), keys + group * kLanes);
    }
    size_t vectors = groups;
    for (size_t lanes = kLanes / kBlocks; lanes > 1; lanes /= 2) {
      hn::Store(Int(0), DI(), keys + vectors * kLanes);
      vectors = (vectors + 1) / 2;
      for (size_t i = 0; i < vectors * kLanes; i += kLanes) {
        hn::Store(Halve(hn::Load(DI(), keys + 2 * i), hn::Load(DI(), keys + 2 * i + kLanes)), DI(),
                  keys + i);
      }
    }
  }
#endif

  // In a vector, a word is in the top bits of its lane.
  static HWY_INLINE void StoreWords(Ints words, std::byte* to) {
    if constexpr (kWordBytes == 4) {
      StoreBytes(words, to);
    } else {
      StoreBytes(hn::DemoteTo(hn::Rebind<int16_t, DI>(), hn::ShiftRight<16>(words)), to);
    }
  }

  static HWY_INLINE Ints LoadWords(const std::byte* from) {
    if constexpr (kWordBytes == 4) {
      return LoadBytes(DI(), from);
    } else {
      return hn::ShiftLeft<16>(hn::PromoteTo(DI(), LoadBytes(hn::Rebind<int16_t, DI>(), from)));
    }
  }

  static void Encode(const float* values, size_t count, std::byte* to) {
    const size_t groups = count / kWireGroup;
    HWY_ALIGN int32_t keys[(kWireTile / kWireGroup + 1) * HWY_MAX(kLanes, kBlocks)];
    FindLargestKeys(values, groups, keys);
    Scales scales;
    for (size_t block = 0; block < groups * kBlocks; block += kLanes) {
      Format::ChooseScales(keys, block, scales);
    }
    for (size_t group = 0; group < groups; ++group, values += kWireGroup, to += kGroupBytes) {
      PrefetchNextTile<kWireGroup * sizeof(float)>(values);
      PrefetchNextTile<kGroupBytes>(to);
      for (size_t column = 0; column < kColumns; column += kLanes) {
        Ints words = Int(0);
        HWY_UNROLL(4)
        for (size_t row = 0; row < kRows; ++row) {
          const Ints codes = Format::Encode(hn::LoadU(DF(), values + row * kColumns + column),
                                            scales, group * kBlocks + row * kBlocks / kRows);
          words = hn::Or(ShiftRightLogical<Format::kCodeBits>(words), codes);
        }
        StoreWords(words, to + column * kWordBytes);
      }
      Format::Write(scales, group * kBlocks, to + kCodeBytes);
    }
  }

  template <bool kAdds>
  static void DecodeOnto(const std::byte* from, size_t count, const float* terms, float* sums) {
    for (size_t index = 0; index < count; index += kWireGroup, from += kGroupBytes) {
      PrefetchNextTile<kGroupBytes>(from);
      PrefetchNextTile<kWireGroup * sizeof(float)>((kAdds ? terms : sums) + index);
      float scales[kBlocks];
      Format::Read(from + kCodeBytes, scales);
      for (size_t column = 0; column < kColumns; column += kLanes) {
        Ints words = LoadWords(from + column * kWordBytes);
        Floats rows[kRows];
        HWY_UNROLL(4)
        for (size_t row = kRows; row > 0; --row) {
          rows[row - 1] = Format::Decode(words, scales[(row - 1) * kBlocks / kRows]);
          words = hn::ShiftLeft<Format::kCodeBits>(words);
        }
        HWY_UNROLL(4)
        for (size_t row = 0; row < kRows; ++row) {
          const size_t at = index + row * kColumns + column;
          if constexpr (kAdds) rows[row] = hn::Add(hn::LoadU(DF(), terms + at), rows[row]);
          hn::StoreU(rows[row], DF(), sums + at);
        }
      }
    }
  }

  static void Decode(const std::byte* from, size_t count, float* values) {
    DecodeOnto<false>(from, count, nullptr, values);
  }

 public:
  static constexpr TileLoops kLoops = {kGroupBytes, Encode, Decode, DecodeOnto<true>};
};

template <class Format, class Type>
void Kernel(const Reduction& r) {
  static constexpr WireLoops kLoops = {Format::kLoops, Type::kLoops, Float32Array::kLoops, Multiply,
                                       Divide};
  RunWireReduction(kLoops, static_cast<const WireReduction&>(r));
}

template <class Format>
WireKernel FindForType(DataType type) {
  if (type == DataType::kBfloat16) return Kernel<Format, Bfloat16Array>;
  if (type == DataType::kFloat16) return Kernel<Format, Float16Array>;
  return Kernel<Format, Float32Array>;
}

}  // namespace
}  // namespace hccl::HWY_NAMESPACE::wire

namespace hccl::HWY_NAMESPACE {
namespace {

WireKernel FindKernel(WireFormat format, DataType type) {
  using wire::Codec, wire::FindForType;
  if (format == WireFormat::kInt8) return FindForType<Codec<wire::Int8>>(type);
  if (format == WireFormat::kMxfp8) return FindForType<Codec<wire::Mxfp8>>(type);
  if (format == WireFormat::kNvfp4) return FindForType<Codec<wire::Nvfp4>>(type);
  return FindForType<wire::Bfloat16Array>(type);
}

}  // namespace
}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hccl {

HWY_EXPORT(FindKernel);

WireKernel FindWireKernel(WireFormat format, DataType type) {
  HCCL_CHECK(format != WireFormat::kExact);
  HCCL_CHECK(HasWireFormats(type));
  return HWY_DYNAMIC_DISPATCH(FindKernel)(format, type);
}

}  // namespace hccl
#endif
