// Divides vectors of sums by an average's divisor, with a multiplication wherever that is exact.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_DIVISOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_DIVISOR_INL_H
#undef HCCL_KERNELS_DIVISOR_INL_H
#else
#define HCCL_KERNELS_DIVISOR_INL_H
#endif

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

class FloatDivisor {
 public:
  HWY_INLINE explicit FloatDivisor(uint32_t divisor) : divisor_(divisor) {}

  template <class D, size_t kVectors>
  HWY_INLINE void Divide(D d, hn::Vec<D> (&sums)[kVectors]) const {
    const auto divisor = hn::Set(d, static_cast<hn::TFromD<D>>(divisor_));
    if (kVectors > 1 && std::has_single_bit(divisor_)) {
      // Negating the exponent of a power of two gives its exact reciprocal.
      const hn::RebindToSigned<D> di;
      const auto one = hn::BitCast(di, hn::Set(d, 1));
      const auto reciprocal = hn::BitCast(d, hn::Sub(hn::Add(one, one), hn::BitCast(di, divisor)));
      for (auto& sum : sums) sum = hn::Mul(sum, reciprocal);
    } else {
      for (auto& sum : sums) sum = hn::Div(sum, divisor);
    }
  }

 private:
  uint32_t divisor_;
};

// Truncates toward zero. The divisor is 2 or more, and each quotient is below 2^kBits in magnitude.
// If that is half of a lane or less, the caller drops the higher bits, and they may be anything.
template <typename Sum, int kBits, bool kSigned>
class IntegerDivisor {
 public:
  HWY_INLINE explicit IntegerDivisor(uint32_t divisor)
      : divisor_(divisor), shift_(std::has_single_bit(divisor) ? std::countr_zero(divisor) : 0) {
    if constexpr (sizeof(Sum) == 2) {
      reciprocal_ = 0xffff / divisor + 1;
    } else {
      reciprocal_ =
          std::bit_cast<Reciprocal>(std::bit_cast<Sum>(1 / static_cast<Reciprocal>(divisor)) + 1);
    }
  }

  template <class D, size_t kVectors>
  HWY_INLINE void Divide(D d, hn::Vec<D> (&sums)[kVectors]) const {
    if (HWY_LIKELY(divisor_ <= kLargestDivisor)) {
      if (kDropsHighBits && shift_ != 0) {
        for (auto& sum : sums) sum = Shifted(d, sum);
      } else {
        for (auto& sum : sums) sum = TimesReciprocal(d, sum);
      }
      return;
    }
    constexpr size_t kLanes = hn::MaxLanes(D());
    Sum lanes[kVectors * kLanes];
    for (size_t k = 0; k < kVectors; ++k) hn::StoreU(sums[k], d, lanes + k * kLanes);
    DivideEach(lanes, kVectors * kLanes, divisor_);
    for (size_t k = 0; k < kVectors; ++k) sums[k] = hn::LoadU(d, lanes + k * kLanes);
  }

 private:
  using Reciprocal = std::conditional_t<sizeof(Sum) == 2, uint16_t,
                                        std::conditional_t<sizeof(Sum) == 4, float, double>>;
  static constexpr int kDigits = std::numeric_limits<Reciprocal>::digits;
  static constexpr bool kDropsHighBits = kBits <= 4 * sizeof(Sum);

  // The reciprocal is rounded up, so that a whole quotient is reached. Up to this divisor, the
  // product is less than 1/divisor too large, and so stays below the next whole number.
  static constexpr uint64_t kLargestDivisor =
      uint64_t{1} << (sizeof(Sum) == 2 ? (kDigits - kBits) / 2 : kDigits - 2 - kBits);

  template <class D>
  HWY_INLINE hn::Vec<D> Shifted(D d, hn::Vec<D> sum) const {
    if constexpr (kSigned) {
      sum = hn::Add(sum, hn::And(hn::BroadcastSignBit(sum), hn::Set(d, divisor_ - 1)));
    }
    return hn::BitCast(d, hn::ShiftRightSame(hn::BitCast(hn::RebindToUnsigned<D>(), sum), shift_));
  }

  template <class D>
  HWY_INLINE hn::Vec<D> TimesReciprocal(D d, hn::Vec<D> sum) const {
    const hn::Rebind<Reciprocal, D> dr;
    const auto reciprocal = hn::Set(dr, reciprocal_);
    if constexpr (sizeof(Sum) == 2) {
      const auto magnitude = hn::BitCast(dr, kSigned ? hn::Abs(sum) : sum);
      const auto quotient = hn::BitCast(d, hn::MulHigh(magnitude, reciprocal));
      const auto sign = hn::BroadcastSignBit(sum);
      return kSigned ? hn::Sub(hn::Xor(quotient, sign), sign) : quotient;
    } else {
      // A small integer can be added to this number both as an integer and as a float, with the
      // same result. AVX2 has no other conversion for 64 bits, and Highway's for 32 tests the
      // range.
      const auto anchor = hn::Set(dr, uint64_t{3} << (kDigits - 2));
      const auto value =
          sizeof(Sum) == 4 ? hn::ConvertTo(dr, sum)
                           : hn::Sub(hn::BitCast(dr, hn::Add(sum, hn::BitCast(d, anchor))), anchor);
      const auto quotient = hn::Trunc(hn::Mul(value, reciprocal));
      const auto anchored = hn::BitCast(d, hn::Add(quotient, anchor));
      return kDropsHighBits ? anchored : hn::Sub(anchored, hn::BitCast(d, anchor));
    }
  }

  static HWY_NOINLINE void DivideEach(Sum* sums, size_t count, int64_t divisor) {
    for (size_t i = 0; i < count; ++i) sums[i] = static_cast<Sum>(sums[i] / divisor);
  }

  uint32_t divisor_;
  int shift_;  // Zero unless the divisor is a power of two.
  Reciprocal reciprocal_;
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
