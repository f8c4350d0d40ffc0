// Sums of floats that leave the range on the way, such as an average of values near the largest.
// The ordinary loop hands over to this one when it meets a total that is not finite.
//
// Each such element is summed again with its terms scaled down by 2^HeadroomBits(ranks), which
// cannot overflow. A partial sum that is too large for its type is then NaN-boxed: its excess over
// the range is stored in the payload of a quiet NaN. That costs it up to six bits of mantissa, and
// costs ordinary sums neither bytes nor bits. Real NaNs are stored with an empty payload.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_OVERFLOW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_OVERFLOW_INL_H
#undef HCCL_KERNELS_OVERFLOW_INL_H
#else
#define HCCL_KERNELS_OVERFLOW_INL_H
#endif

#include <bit>
#include <limits>

#include "base/partial_type.h"
#include "hwy/highway.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

template <class Format>
class OverflowingSum {
 public:
  // Reduces the elements [index, end).
  static HWY_NOINLINE void Run(const Reduction& r, size_t index, size_t end) {
    const OverflowingSum sum(r);
    constexpr hn::ScalableTag<Computed> kFull;
    for (; end - index >= hn::Lanes(kFull); index += hn::Lanes(kFull)) sum.Vector(kFull, index);
    for (; index < end; ++index) sum.Vector(hn::CappedTag<Computed, 1>(), index);
  }

 private:
  using Stored = typename Format::Stored;
  using Computed = typename Format::Computed;
  using Bits = hwy::MakeSigned<Computed>;
  using Limits = std::numeric_limits<Computed>;
  static constexpr Bits kFirstBox = std::bit_cast<Bits>(Limits::quiet_NaN()) + 1;

  explicit OverflowingSum(const Reduction& r)
      : r_(r),
        up_(static_cast<Computed>(uint64_t{1} << HeadroomBits(r.ranks))),
        down_(1 / up_),
        first_excess_(std::bit_cast<Bits>(Limits::max() * down_) + 1),
        dropped_bits_(std::bit_width(static_cast<unsigned>(HeadroomBits(r.ranks))) + 1) {}

  template <class D>
  HWY_INLINE void Vector(D d, size_t index) const {
    // Adding to -0 keeps the sign of a zero.
    auto plain = hn::Neg(hn::Zero(d));
    auto scaled = plain;
    for (int input = 0; input < r_.num_inputs; ++input) {
      if ((r_.partial_inputs >> input & 1) != 0) {
        const auto term = hn::LoadU(d, reinterpret_cast<const Computed*>(r_.inputs[input]) + index);
        plain = hn::Add(plain, term);
        scaled = hn::Add(scaled, Unbox(d, term));
        continue;
      }
      auto term = LoadElements<Format>(d, r_.inputs[input], index);
      if ((r_.scaled_inputs >> input & 1) != 0) {
        const hn::CappedTag<Computed, 1> one;
        term = hn::Mul(term, hn::Set(d, hn::GetLane(LoadElements<Format>(one, r_.scalar, 0))));
      }
      plain = hn::Add(plain, term);
      scaled = hn::Add(scaled, hn::Mul(term, hn::Set(d, down_)));
    }

    // Scaling loses the last bits of tiny terms, so the plain sum stands wherever it is finite.
    const auto divisor = hn::Set(d, static_cast<Computed>(r_.divisor));
    const auto rescaled = hn::Mul(hn::Div(scaled, divisor), hn::Set(d, up_));
    const auto total =
        Canonical(d, hn::IfThenElse(hn::IsFinite(plain), hn::Div(plain, divisor), rescaled));
    for (int output = 0; output < r_.num_outputs; ++output) {
      if (r_.partial_outputs) {
        const auto too_large = hn::And(hn::IsFinite(scaled), hn::IsInf(total));
        hn::StoreU(hn::IfThenElse(too_large, Box(d, scaled), total), d,
                   reinterpret_cast<Computed*>(r_.outputs[output]) + index);
      } else {
        hn::StoreU(Format::Encode(d, total), hn::Rebind<Stored, D>(),
                   reinterpret_cast<Stored*>(r_.outputs[output]) + index);
      }
    }
  }

  // It rounds toward zero, so that an average of finite values stays finite.
  template <class D>
  HWY_INLINE hn::Vec<D> Box(D d, hn::Vec<D> scaled) const {
    const hn::RebindToSigned<D> di;
    const auto excess = hn::Sub(hn::BitCast(di, hn::Abs(scaled)), hn::Set(di, first_excess_));
    const auto box = hn::Add(hn::ShiftRightSame(excess, dropped_bits_), hn::Set(di, kFirstBox));
    return hn::CopySign(hn::BitCast(d, box), scaled);
  }

  // The value of a partial sum, scaled down.
  template <class D>
  HWY_INLINE hn::Vec<D> Unbox(D d, hn::Vec<D> partial) const {
    const hn::RebindToSigned<D> di;
    const auto payload = hn::Sub(hn::BitCast(di, hn::Abs(partial)), hn::Set(di, kFirstBox));
    const auto bits =
        hn::Add(hn::ShiftLeftSame(payload, dropped_bits_), hn::Set(di, first_excess_));
    return hn::IfThenElse(hn::RebindMask(d, hn::Lt(payload, hn::Zero(di))),
                          hn::Mul(partial, hn::Set(d, down_)),
                          hn::CopySign(hn::BitCast(d, bits), partial));
  }

  const Reduction r_;
  const Computed up_;
  const Computed down_;
  const Bits first_excess_;  // The pattern of the least scaled sum that is out of range.
  const int dropped_bits_;
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
