// Averages of 64-bit integers, whose sums fit no lane. Each is held as its low 64 bits, and as the
// sum of its terms' bits from the 32nd up. The second lacks only the carries out of the low 32.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_AVERAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_AVERAGE_INL_H
#undef HCCL_KERNELS_AVERAGE_INL_H
#else
#define HCCL_KERNELS_AVERAGE_INL_H
#endif

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/blocks-inl.h"
#include "offload/kernels/divisor-inl.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

template <bool kSigned>
class Average64 {
 public:
  static void Run(const Reduction& r) {
    const Average64 average(r);
    const size_t count = r.count;
    constexpr hn::ScalableTag<uint64_t> kFull;
    constexpr size_t kBlock = kVectorsInBlock * hn::MaxLanes(kFull);
    size_t index = 0;
    for (; count - index >= kBlock; index += kBlock) average.Reduce<kVectorsInBlock>(kFull, index);
    for (; index < count; ++index) average.Reduce<1>(hn::CappedTag<uint64_t, 1>(), index);
  }

 private:
  static constexpr size_t kVectorsInBlock = 4;
  // Highway shifts signed lanes slowly on AVX2. So this makes a raw term unsigned, and `high`
  // starts at what makes up for that.
  static constexpr uint64_t kOffset = kSigned ? uint64_t{1} << 63 : 0;

  HWY_INLINE explicit Average64(const Reduction& r)
      : inputs_(r.inputs),
        outputs_(r, r.num_outputs, /*streaming=*/false),
        num_inputs_(r.num_inputs),
        partial_inputs_(r.partial_inputs),
        partial_outputs_(r.partial_outputs),
        first_high_(-(kOffset >> 32) * (r.num_inputs - std::popcount(r.partial_inputs))),
        divisor_(r.divisor),
        by_divisor_(r.divisor) {}

  template <size_t kVectors, class D>
  HWY_INLINE void Reduce(D d, size_t index) const {
    constexpr size_t kLanes = hn::MaxLanes(D());
    hn::Vec<D> low[kVectors];
    hn::Vec<D> high[kVectors];
    for (size_t k = 0; k < kVectors; ++k) {
      low[k] = hn::Zero(d);
      high[k] = hn::Set(d, first_high_);
    }
    for (int input = 0; input < num_inputs_; ++input) {
      const auto* words = reinterpret_cast<const uint64_t*>(inputs_[input]);
      if ((partial_inputs_ >> input & 1) != 0) {
        for (size_t k = 0; k < kVectors; ++k) {
          hn::Vec<D> bottom;
          hn::Vec<D> top;
          hn::LoadInterleaved2(d, words + 2 * (index + k * kLanes), bottom, top);
          low[k] = hn::Add(low[k], bottom);
          high[k] = hn::Add(high[k], hn::Or(hn::ShiftLeft<32>(top), hn::ShiftRight<32>(bottom)));
        }
        continue;
      }
      for (size_t k = 0; k < kVectors; ++k) {
        const auto term = hn::LoadU(d, words + index + k * kLanes);
        low[k] = hn::Add(low[k], term);
        high[k] = hn::Add(high[k], hn::ShiftRight<32>(hn::Xor(term, hn::Set(d, kOffset))));
      }
    }
    if (!partial_outputs_) {
      std::has_single_bit(divisor_) ? Shift(d, low, high) : Divide(d, low, high);
      return outputs_.Write(d, index, low);
    }
    for (size_t k = 0; k < kVectors; ++k) {
      const auto carries = hn::ShiftRight<32>(hn::Sub(low[k], hn::ShiftLeft<32>(high[k])));
      const auto exact = hn::BitCast(hn::RebindToSigned<D>(), hn::Add(high[k], carries));
      outputs_.WritePairs(d, index + k * kLanes, low[k], hn::BitCast(d, hn::ShiftRight<32>(exact)));
    }
  }

  // Divides by a power of two, and leaves the quotients in `low`.
  template <class D, size_t kVectors>
  HWY_INLINE void Shift(D d, hn::Vec<D> (&low)[kVectors],
                        const hn::Vec<D> (&high)[kVectors]) const {
    const int bits = std::countr_zero(divisor_);
    for (size_t k = 0; k < kVectors; ++k) {
      auto rest = hn::Sub(low[k], hn::ShiftLeft<32>(high[k]));
      if constexpr (kSigned) {
        const auto exact = hn::Add(high[k], hn::ShiftRight<32>(rest));
        const auto sign = hn::BroadcastSignBit(hn::BitCast(hn::RebindToSigned<D>(), exact));
        rest = hn::Add(rest, hn::And(hn::BitCast(d, sign), hn::Set(d, divisor_ - 1)));
      }
      low[k] = hn::Add(hn::ShiftLeftSame(high[k], 32 - bits), hn::ShiftRightSame(rest, bits));
    }
  }

  // Long division in two digits of 32 bits, which leaves the quotients in `low`. The first digit
  // errs toward zero, so that the remainder has the sum's sign, and the second makes up for it.
  template <class D, size_t kVectors>
  HWY_INLINE void Divide(D d, hn::Vec<D> (&low)[kVectors],
                         const hn::Vec<D> (&high)[kVectors]) const {
    const hn::RebindToSigned<D> di;
    hn::Vec<decltype(di)> first[kVectors];
    hn::Vec<decltype(di)> second[kVectors];
    for (size_t k = 0; k < kVectors; ++k) {
      first[k] = hn::BitCast(di, high[k]);
      if constexpr (kSigned) {
        // The carries are fewer than the inputs, and so than the divisor.
        first[k] =
            hn::Add(first[k], hn::And(hn::BroadcastSignBit(first[k]), hn::Set(di, num_inputs_)));
      }
    }
    by_divisor_.Divide(di, first);
    for (size_t k = 0; k < kVectors; ++k) {
      second[k] = hn::BitCast(di, hn::Sub(low[k], TimesDivisor(d, hn::BitCast(d, first[k]))));
    }
    by_divisor_.Divide(di, second);
    for (size_t k = 0; k < kVectors; ++k) {
      low[k] = hn::Add(hn::ShiftLeft<32>(hn::BitCast(d, first[k])), hn::BitCast(d, second[k]));
    }
  }

  // The low 64 bits of digit * 2^32 * divisor.
  template <class D>
  HWY_INLINE hn::Vec<D> TimesDivisor(D d, hn::Vec<D> digit) const {
    if constexpr (hn::MaxLanes(D()) == 1) {
      return hn::Set(d, hn::GetLane(digit) * divisor_ << 32);
    } else {
      const hn::Repartition<uint32_t, D> halves;
      return hn::ShiftLeft<32>(hn::MulEven(hn::BitCast(halves, digit), hn::Set(halves, divisor_)));
    }
  }

  const std::byte* const* inputs_;
  Outputs outputs_;
  int num_inputs_;
  uint32_t partial_inputs_;
  bool partial_outputs_;
  uint64_t first_high_;
  uint32_t divisor_;
  // The second digit is below 2^32 * (divisor + inputs) / divisor.
  IntegerDivisor<int64_t, 33, kSigned> by_divisor_;
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
