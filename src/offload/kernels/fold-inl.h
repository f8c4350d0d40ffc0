// The loop behind most kernels: it folds all inputs in registers, in one pass over memory.

// Highway includes this once for each instruction set.
#if defined(HCCL_KERNELS_FOLD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_FOLD_INL_H
#undef HCCL_KERNELS_FOLD_INL_H
#else
#define HCCL_KERNELS_FOLD_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/blocks-inl.h"
#include "offload/kernels/divisor-inl.h"
#include "offload/kernels/formats-inl.h"
#include "offload/kernels/overflow-inl.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

enum class Operator : uint8_t { kAdd, kMul, kMin, kMax, kAnd, kOr, kXor };

// Where neither is less, the values are equal or one is a NaN. Merging their bits then prefers -0
// to +0, and keeps a NaN a NaN.
template <class V>
HWY_INLINE V FloatMin(V a, V b) {
  return hn::Or(hn::IfThenZeroElse(hn::Lt(b, a), a), hn::IfThenZeroElse(hn::Lt(a, b), b));
}

// Highway 1.0.3 cannot multiply bytes, so the even and the odd ones go through 16-bit lanes.
template <class V>
HWY_INLINE V Multiply(V a, V b) {
  using D = hn::DFromV<V>;
  if constexpr (sizeof(hn::TFromD<D>) > 1) {
    return hn::Mul(a, b);
  } else if constexpr (hn::MaxLanes(D()) == 1) {
    return hn::Set(D(), static_cast<uint8_t>(hn::GetLane(a) * hn::GetLane(b)));
  } else {
    const hn::Repartition<uint16_t, D> pairs;
    const auto low = hn::Set(pairs, 0xff);
    const auto x = hn::BitCast(pairs, a);
    const auto y = hn::BitCast(pairs, b);
    const auto odd = hn::Mul(hn::ShiftRight<8>(x), hn::AndNot(low, y));
    return hn::BitCast(D(), hn::Or(hn::And(hn::Mul(x, y), low), odd));
  }
}

template <Operator kOperator, class V>
HWY_INLINE V Apply(V a, V b) {
  constexpr bool kFloat = std::is_floating_point_v<hn::TFromV<V>>;
  if constexpr (kOperator == Operator::kAdd) return hn::Add(a, b);
  if constexpr (kOperator == Operator::kMul) return Multiply(a, b);
  if constexpr (kOperator == Operator::kMin && kFloat) return FloatMin(a, b);
  if constexpr (kOperator == Operator::kMin && !kFloat) return hn::Min(a, b);
  if constexpr (kOperator == Operator::kMax && kFloat) {
    return hn::Neg(FloatMin(hn::Neg(a), hn::Neg(b)));
  }
  if constexpr (kOperator == Operator::kMax && !kFloat) return hn::Max(a, b);
  if constexpr (kOperator == Operator::kAnd) return hn::And(a, b);
  if constexpr (kOperator == Operator::kOr) return hn::Or(a, b);
  if constexpr (kOperator == Operator::kXor) return hn::Xor(a, b);
}

// Narrow floats, and integers for an average, are summed in a wider type. Their partial sums are
// stored in it.
template <class Format, Operator kOperator>
inline constexpr bool kHasWidePartials = kOperator == Operator::kAdd &&
                                         sizeof(typename Format::Stored) <
                                             sizeof(typename Format::Computed);

// Whether a sum has two or more inputs, and no wide operand.
template <class Format>
HWY_INLINE bool IsRaw(const Reduction& r) {
  if (kHasWidePartials<Format, Operator::kAdd> && (r.partial_inputs != 0 || r.partial_outputs)) {
    return false;
  }
  return r.num_inputs > 1;
}

// What a loop knows of its operands at compile time, so that the tests on them compile away.
enum class Form : uint8_t {
  kAny,
  kScaled,  // It satisfies IsRaw(). The first two pointers stay in registers.
  kPlain,   // The same, with no scaling.
  kPair,    // The same, with two inputs, one output, and no divisor or streaming.
};

template <class Format, Operator kOperator, Form kForm>
class Fold {
 public:
  // Reduces the elements [index, end). With `stream`, the first output is aligned to a vector at
  // `index`, and the caller fences.
  static HWY_INLINE void Run(const Reduction& r, size_t index, size_t end, bool stream) {
    [[maybe_unused]] const bool whole = Fold(r, stream).Range(index, end);
    if constexpr (kMayOverflow) {
      if (HWY_UNLIKELY(!whole)) OverflowingSum<Format>::Run(r, index, end);
    }
  }

 private:
  using Stored = typename Format::Stored;
  using Computed = typename Format::Computed;
  static constexpr bool kRaw = kForm != Form::kAny;
  static constexpr bool kPair = kForm == Form::kPair;
  static constexpr bool kFloat = std::is_floating_point_v<Computed>;
  static constexpr bool kHasWide = !kRaw && kHasWidePartials<Format, kOperator>;
  // Sums of float16 and of the 8-bit floats are far within the range of float32.
  static constexpr bool kMayOverflow =
      kFloat && kOperator == Operator::kAdd &&
      (std::is_same_v<Stored, Computed> || std::is_same_v<Format, Bfloat16>);
  static constexpr bool kAveragesIntegers = !kFloat && kHasWidePartials<Format, kOperator>;
  static constexpr bool kHasScaling = (kForm == Form::kAny || kForm == Form::kScaled) &&
                                      kOperator == Operator::kAdd && !kAveragesIntegers;
  static constexpr bool kDivides = kAveragesIntegers || (kFloat && kOperator == Operator::kAdd);
  using Divisor =
      std::conditional_t<kAveragesIntegers,
                         IntegerDivisor<Computed, 8 * sizeof(Stored), std::is_signed_v<Stored>>,
                         FloatDivisor>;

  HWY_INLINE Fold(const Reduction& r, bool stream)
      : inputs_(r.inputs),
        first_input_(r.inputs[0]),
        second_input_(kRaw ? r.inputs[1] : nullptr),
        outputs_(r, kPair ? 1 : r.num_outputs, stream),
        num_inputs_(kPair ? 2 : r.num_inputs),
        wide_inputs_(kHasWide ? r.partial_inputs : 0),
        scaled_inputs_(kHasScaling ? r.scaled_inputs : 0),
        divides_(kDivides && !kPair && r.divisor != 1),
        wide_outputs_(kHasWide && r.partial_outputs),
        of_two_(kPair || (kRaw && num_inputs_ == 2 && scaled_inputs_ == 0 && r.divisor <= 2)),
        divisor_(r.divisor) {
    if (scaled_inputs_ != 0) {
      const hn::CappedTag<Computed, 1> d;
      scalar_ = hn::GetLane(LoadElements<Format>(d, r.scalar, 0));
    }
  }

  // These advance `index`. They return false before storing a block whose sum may have overflowed.
  HWY_INLINE bool Range(size_t& index, size_t end) const {
    constexpr hn::ScalableTag<Computed> kFull;
    if constexpr (hn::MaxLanes(kFull) > 1) {
      if (end - index >= hn::Lanes(kFull) &&
          !(Blocks<kUnroll>(kFull, index, end) && Blocks<1>(kFull, index, end))) {
        return false;
      }
    }
    constexpr hn::CappedTag<Computed, 8 / sizeof(Stored)> kWord;
    if constexpr (hn::MaxLanes(kWord) > 1 && hn::MaxLanes(kWord) < hn::MaxLanes(kFull)) {
      if (!Blocks<1>(kWord, index, end)) return false;
    }
    return Blocks<1>(hn::CappedTag<Computed, 1>(), index, end);
  }

  // Reduces whole blocks of kVectors vectors.
  template <size_t kVectors, class D>
  HWY_INLINE bool Blocks(D d, size_t& index, size_t end) const {
    constexpr size_t kBlock = kVectors * hn::MaxLanes(D());
    for (; end - index >= kBlock; index += kBlock) {
      Block<Format, kRaw, D, kVectors> block;
      hn::Vec<D> totals[kVectors];
      Load(d, block, 0, first_input_, index, totals);
      if constexpr (kRaw) Accumulate(d, block, 1, second_input_, index, totals);
      for (int input = kRaw ? 2 : 1; input < num_inputs_; ++input) {
        Accumulate(d, block, input, inputs_[input], index, totals);
      }
      const bool wide = kHasWide && wide_outputs_;
      if constexpr (kFloat) {
        if ((wide || !block.kStoresAnyNan) && HWY_UNLIKELY(!AllFinite(d, totals))) {
          if constexpr (kMayOverflow) return false;
          for (auto& total : totals) total = Canonical(d, total);
        }
      }
      if constexpr (kDivides) {
        if (divides_) divisor_.Divide(d, totals);
      }
      if (wide) {
        outputs_.Write(d, index, totals);
      } else {
        block.Store(outputs_, index, totals, of_two_);
      }
    }
    return true;
  }

  template <class D, class B, size_t kVectors>
  HWY_INLINE void Load(D d, B& block, int input, const std::byte* array, size_t index,
                       hn::Vec<D> (&values)[kVectors]) const {
    if (kHasWide && (wide_inputs_ >> input & 1) != 0) {
      const Computed* from = reinterpret_cast<const Computed*>(array) + index;
      for (size_t k = 0; k < kVectors; ++k) values[k] = hn::LoadU(d, from + k * hn::Lanes(d));
    } else {
      block.Load(array, index, values);
    }
    if constexpr (kHasScaling) {
      if (!__builtin_expect(scaled_inputs_ >> input & 1, kForm == Form::kScaled)) return;
      for (auto& value : values) value = Multiply(value, hn::Set(d, scalar_));
    }
  }

  template <class D, class B, size_t kVectors>
  HWY_INLINE void Accumulate(D d, B& block, int input, const std::byte* array, size_t index,
                             hn::Vec<D> (&totals)[kVectors]) const {
    hn::Vec<D> values[kVectors];
    Load(d, block, input, array, index, values);
    for (size_t k = 0; k < kVectors; ++k) totals[k] = Apply<kOperator>(totals[k], values[k]);
  }

  const std::byte* const* inputs_;
  const std::byte* first_input_;
  const std::byte* second_input_;
  Outputs outputs_;
  int num_inputs_;
  uint32_t wide_inputs_;
  uint32_t scaled_inputs_;
  bool divides_;
  bool wide_outputs_;
  bool of_two_;  // As in Block::Store().
  Divisor divisor_;
  Computed scalar_ = 1;
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
