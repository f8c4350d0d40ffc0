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

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/blocks-inl.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

template <class Format>
class FloatProduct {
 public:
  static void Run(const Reduction& r) {
    const bool raw = r.partial_inputs == 0 && !r.partial_outputs;
    for (size_t index = 0; index < r.count;) {
      if (r.count - index >= kBlock)
        index = raw ? Plainly<true>(r, index) : Plainly<false>(r, index);
      const size_t end = std::min(r.count, index + kBlock);
      WithExponents(r, index, end);
      index = end;
    }
  }

 private:
  using Stored = typename Format::Stored;
  using Computed = typename Format::Computed;
  using Limits = std::numeric_limits<Computed>;
  static constexpr int kMantissaBits = Limits::digits - 1;
  static constexpr int kBias = Limits::max_exponent - 1;
  using Full = hn::ScalableTag<Computed>;
  static constexpr size_t kLanes = hn::MaxLanes(Full());
  static constexpr size_t kVectors = kLanes > 1 ? kUnroll : 1;
  using Values = hn::Vec<Full>[kVectors];
  static constexpr size_t kBlock = kVectors * kLanes;

  // A plain product of so many elements needs no test for underflow. It takes six float16 to get
  // below float32's range, and seven more to get back to what does not round to zero. The 8-bit
  // floats take more.
  static constexpr int kSafeFactors =
      std::is_same_v<Stored, Computed> || std::is_same_v<Format, Bfloat16> ? 2 : 12;

  template <class D>
  using Exponents = hn::Vec<hn::RebindToSigned<D>>;

  // A plain product is much quicker, and as good while it stays in the normal range or has a factor
  // of zero. This returns the index of the first block for which that fails, or which is not whole.
  template <bool kRaw>
  static HWY_NOINLINE size_t Plainly(const Reduction& given, size_t index) {
    using Elements = Block<Format, kRaw, Full, kVectors>;
    const Full d;
    const Reduction r = given;  // Any store to an output might change `given`.
    const Outputs outputs(r, r.num_outputs, /*streaming=*/false);
    const uint32_t partial_inputs = kRaw ? 0 : r.partial_inputs;
    const bool partial_outputs = !kRaw && r.partial_outputs;
    const bool of_two = kRaw && r.num_inputs == 2;
    const bool may_underflow = partial_outputs || r.num_inputs > (kRaw ? kSafeFactors : 2);
    for (; r.count - index >= kBlock; index += kBlock) {
      Elements block;
      Values products;
      if (!may_underflow) {
        Multiply<false>(block, r, partial_inputs, index, products);
      } else if (!Multiply<true>(block, r, partial_inputs, index, products)) {
        break;
      }
      // Two factors cannot overflow on the way, so only a NaN would need more care.
      if (!(Elements::kStoresAnyNan && of_two) && !AllFinite(d, products)) break;
      if (!partial_outputs) {
        block.Store(outputs, index, products, of_two);
        continue;
      }
      for (size_t k = 0; k < kVectors; ++k) {
        auto exponent = hn::Zero(hn::RebindToSigned<Full>());
        const auto mantissa =
            SplitNormal(d, products[k], hn::Eq(products[k], hn::Zero(d)), exponent);
        outputs.WritePairs(d, index + k * kLanes, mantissa, hn::BitCast(d, exponent));
      }
    }
    return index;
  }

  // With kTests, it returns whether every product stayed above the subnormals or has a zero factor.
  template <bool kTests, class Elements>
  static HWY_INLINE bool Multiply(Elements& block, const Reduction& r, uint32_t partial_inputs,
                                  size_t index, Values& products) {
    const Full d;
    const hn::RebindToSigned<Full> di;
    // A zero factor sets every bit of this. That is the least as an integer, and a NaN as a float.
    const auto magnitude = [&](hn::Vec<Full> product, hn::Vec<Full> factor) HWY_ATTR {
      const auto zero = hn::VecFromMask(d, hn::Eq(factor, hn::Zero(d)));
      return hn::BitCast(di, hn::Or(hn::Abs(product), zero));
    };
    hn::Vec<decltype(di)> least[kVectors];
    Load(block, r.inputs[0], (partial_inputs & 1) != 0, index, products);
    for (size_t k = 0; k < kVectors; ++k) least[k] = magnitude(products[k], products[k]);
    for (int input = 1; input < r.num_inputs; ++input) {
      Values factors;
      Load(block, r.inputs[input], (partial_inputs >> input & 1) != 0, index, factors);
      for (size_t k = 0; k < kVectors; ++k) {
        if constexpr (Elements::kUnit != 1)
          factors[k] = hn::Mul(factors[k], hn::Set(d, Elements::kUnit));
        products[k] = hn::Mul(products[k], factors[k]);
        if constexpr (kTests) least[k] = hn::Min(least[k], magnitude(products[k], factors[k]));
      }
    }
    if constexpr (!kTests) return true;
    const auto tiny = [&](size_t k) HWY_ATTR {
      return hn::Le(hn::BitCast(d, least[k]), hn::Set(d, Limits::min()));
    };
    auto any = tiny(0);
    for (size_t k = 1; k < kVectors; ++k) any = hn::Or(any, tiny(k));
    return hn::AllFalse(d, any);
  }

  // A partial product outside the normal range loads as NaN, which rules the plain product out.
  template <class Elements>
  static HWY_INLINE void Load(Elements& block, const std::byte* array, bool partial, size_t index,
                              Values& factors) {
    if (!partial) return block.Load(array, index, factors);
    const Full d;
    const hn::RebindToSigned<Full> di;
    for (size_t k = 0; k < kVectors; ++k) {
      Exponents<Full> exponent;
      const auto mantissa = LoadPartial(d, array, index + k * kLanes, exponent);
      const auto outside =
          hn::Or(hn::Lt(exponent, hn::Set(di, 1 - kBias)), hn::Gt(exponent, hn::Set(di, kBias)));
      factors[k] = hn::Or(hn::Mul(mantissa, PowerOfTwo(d, exponent)),
                          hn::BitCast(d, hn::VecFromMask(di, outside)));
    }
  }

  static HWY_NOINLINE void WithExponents(const Reduction& given, size_t index, size_t end) {
    const Reduction r = given;
    const Outputs outputs(r, r.num_outputs, /*streaming=*/false);
    for (; end - index >= kLanes; index += kLanes) WithExponents(Full(), r, outputs, index);
    for (; index < end; ++index) WithExponents(hn::CappedTag<Computed, 1>(), r, outputs, index);
  }

  template <class D>
  static HWY_INLINE void WithExponents(D d, const Reduction& r, const Outputs& outputs,
                                       size_t index) {
    const hn::RebindToSigned<D> di;
    // The last factor is kept apart, so that a subnormal result is rounded only once.
    auto product = hn::Set(d, 1);
    auto last = hn::Set(d, 1);
    auto exponent = hn::Zero(di);
    for (int input = 0; input < r.num_inputs; ++input) {
      product = hn::Mul(product, last);
      if ((r.partial_inputs >> input & 1) != 0) {
        Exponents<D> its_exponent;
        last = LoadPartial(d, r.inputs[input], index, its_exponent);
        exponent = hn::Add(exponent, its_exponent);
      } else {
        last = Split(d, LoadElements<Format>(d, r.inputs[input], index), exponent);
      }
    }
    if (r.partial_outputs) {
      const auto mantissa = Split(d, hn::Mul(product, last), exponent);
      // Zero is stored with an exponent of zero, so that the next step can take it plainly.
      const auto zero = hn::Eq(mantissa, hn::Zero(d));
      return outputs.WritePairs(d, index, mantissa,
                                hn::IfThenZeroElse(zero, hn::BitCast(d, exponent)));
    }
    product = Split(d, product, exponent);
    // Beyond this, the result is zero or infinite anyway.
    const auto limit = hn::Set(di, 2 * (kBias - 1));
    exponent = hn::Max(hn::Min(exponent, limit), hn::Neg(limit));
    const auto half = hn::ShiftRight<1>(exponent);
    product = hn::Mul(hn::Mul(product, PowerOfTwo(d, half)),
                      hn::Mul(last, PowerOfTwo(d, hn::Sub(exponent, half))));
    outputs.Write(hn::Rebind<Stored, D>(), index, {Format::Encode(d, Canonical(d, product))});
  }

  // Returns the mantissas.
  template <class D>
  static HWY_INLINE hn::Vec<D> LoadPartial(D d, const std::byte* array, size_t index,
                                           Exponents<D>& exponent) {
    hn::Vec<D> mantissa;
    hn::Vec<D> bits;
    hn::LoadInterleaved2(d, reinterpret_cast<const Computed*>(array) + 2 * index, mantissa, bits);
    exponent = hn::BitCast(hn::RebindToSigned<D>(), bits);
    return mantissa;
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
    exponent = hn::Sub(exponent, lift);
    const auto special = hn::Or(hn::Eq(value, hn::Zero(d)), hn::IsNaN(hn::Sub(value, value)));
    return SplitNormal(d, hn::Mul(value, PowerOfTwo(d, lift)), special, exponent);
  }

  // The same for normal numbers. It leaves the `special` lanes as they are.
  template <class D>
  static HWY_INLINE hn::Vec<D> SplitNormal(D d, hn::Vec<D> value, hn::Mask<D> special,
                                           Exponents<D>& exponent) {
    const hn::RebindToSigned<D> di;
    const auto magnitude = hn::BitCast(hn::RebindToUnsigned<D>(), hn::Abs(value));
    const auto field = hn::BitCast(di, hn::ShiftRight<kMantissaBits>(magnitude));
    const auto own =
        hn::IfThenZeroElse(hn::RebindMask(di, special), hn::Sub(field, hn::Set(di, kBias)));
    exponent = hn::Add(exponent, own);
    return hn::BitCast(d, hn::Sub(hn::BitCast(di, value), hn::ShiftLeft<kMantissaBits>(own)));
  }
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
