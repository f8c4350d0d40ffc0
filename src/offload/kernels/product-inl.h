// Products of floats. Mantissas are multiplied and exponents added apart, so that only the final
// result can overflow or underflow. Where nothing would have, the bits are those of a plain
// product.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_PRODUCT_INL_H
#undef HCCL_KERNELS_PRODUCT_INL_H
#else
#define HCCL_KERNELS_PRODUCT_INL_H
#endif

#include <limits>

#include "hwy/highway.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

template <class Format>
class FloatProduct {
 public:
  static void Run(const Reduction& given) {
    const Reduction r =
        given;  // The compiler must assume that a store to an output changes `given`.
    constexpr hn::ScalableTag<Computed> kFull;
    size_t index = 0;
    for (; r.count - index >= hn::Lanes(kFull); index += hn::Lanes(kFull)) Vector(kFull, r, index);
    for (; index < r.count; ++index) Vector(hn::CappedTag<Computed, 1>(), r, index);
  }

 private:
  using Stored = typename Format::Stored;
  using Computed = typename Format::Computed;
  using Limits = std::numeric_limits<Computed>;
  static constexpr int kMantissaBits = Limits::digits - 1;
  static constexpr int kBias = Limits::max_exponent - 1;

  template <class D>
  using Exponents = hn::Vec<hn::RebindToSigned<D>>;

  template <class D>
  static HWY_INLINE void Vector(D d, const Reduction& r, size_t index) {
    if (r.partial_inputs != 0 || r.partial_outputs || !TryPlainly(d, r, index)) {
      WithExponents(d, r, index);
    }
  }

  // A plain product is much quicker, and as good unless it goes on from outside the normal range.
  template <class D>
  static HWY_INLINE bool TryPlainly(D d, const Reduction& r, size_t index) {
    auto product = LoadElements<Format>(d, r.inputs[0], index);
    for (int input = 1; input < r.num_inputs; ++input) {
      if (input > 1 &&
          !hn::AllTrue(d, hn::And(hn::IsFinite(product),
                                  hn::Gt(hn::Abs(product), hn::Set(d, Limits::min()))))) {
        return false;
      }
      product = hn::Mul(product, LoadElements<Format>(d, r.inputs[input], index));
    }
    StoreResult(d, r, index, product);
    return true;
  }

  template <class D>
  static HWY_INLINE void WithExponents(D d, const Reduction& r, size_t index) {
    const hn::RebindToSigned<D> di;
    // The last factor is kept apart, so that a subnormal result is rounded only once.
    auto product = hn::Set(d, 1);
    auto last = hn::Set(d, 1);
    auto exponent = hn::Zero(di);
    for (int input = 0; input < r.num_inputs; ++input) {
      product = hn::Mul(product, last);
      if ((r.partial_inputs >> input & 1) != 0) {
        const auto* pairs = reinterpret_cast<const Computed*>(r.inputs[input]) + 2 * index;
        hn::Vec<D> its_exponent;
        hn::LoadInterleaved2(d, pairs, last, its_exponent);
        exponent = hn::Add(exponent, hn::BitCast(di, its_exponent));
      } else {
        last = Split(d, LoadElements<Format>(d, r.inputs[input], index), exponent);
      }
    }
    if (r.partial_outputs) {
      const auto mantissa = Split(d, hn::Mul(product, last), exponent);
      for (int output = 0; output < r.num_outputs; ++output) {
        auto* pairs = reinterpret_cast<Computed*>(r.outputs[output]) + 2 * index;
        hn::StoreInterleaved2(mantissa, hn::BitCast(d, exponent), d, pairs);
      }
      return;
    }
    product = Split(d, product, exponent);
    // Beyond this, the result is zero or infinite anyway.
    const auto limit = hn::Set(di, 2 * (kBias - 1));
    exponent = hn::Max(hn::Min(exponent, limit), hn::Neg(limit));
    const auto half = hn::ShiftRight<1>(exponent);
    StoreResult(d, r, index,
                hn::Mul(hn::Mul(product, PowerOfTwo(d, half)),
                        hn::Mul(last, PowerOfTwo(d, hn::Sub(exponent, half)))));
  }

  template <class D>
  static HWY_INLINE void StoreResult(D d, const Reduction& r, size_t index, hn::Vec<D> result) {
    const auto encoded = Format::Encode(d, Canonical(d, result));
    for (int output = 0; output < r.num_outputs; ++output) {
      hn::StoreU(encoded, hn::Rebind<Stored, D>(),
                 reinterpret_cast<Stored*>(r.outputs[output]) + index);
    }
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> PowerOfTwo(D d, Exponents<D> exponent) {
    const auto field = hn::Add(exponent, hn::Set(hn::RebindToSigned<D>(), kBias));
    return hn::BitCast(d, hn::ShiftLeft<kMantissaBits>(field));
  }

  // Returns a mantissa from 1 to 2, with the sign, and adds the value's exponent to `exponent`.
  // Zero, infinity and NaN are their own mantissas.
  template <class D>
  static HWY_INLINE hn::Vec<D> Split(D d, hn::Vec<D> value, Exponents<D>& exponent) {
    const hn::RebindToSigned<D> di;
    const auto subnormal = hn::Lt(hn::Abs(value), hn::Set(d, Limits::min()));
    const auto lift = hn::IfThenElseZero(hn::RebindMask(di, subnormal), hn::Set(di, kMantissaBits));
    const auto bits = hn::BitCast(di, hn::Mul(value, PowerOfTwo(d, lift)));
    const auto special = hn::Set(di, 2 * kBias + 1);
    const auto field = hn::And(hn::ShiftRight<kMantissaBits>(bits), special);
    const auto own = hn::IfThenZeroElse(hn::Or(hn::Eq(field, hn::Zero(di)), hn::Eq(field, special)),
                                        hn::Sub(field, hn::Set(di, kBias)));
    exponent = hn::Add(exponent, hn::Sub(own, lift));
    return hn::BitCast(d, hn::Sub(bits, hn::ShiftLeft<kMantissaBits>(own)));
  }
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
