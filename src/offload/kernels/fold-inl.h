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

// Highway has non-temporal stores only on x86, and only for 16 bytes or more.
template <class D>
inline constexpr bool kCanStream = HWY_ARCH_X86&& hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) >= 16;

// Narrow floats are summed in float32, and their partial sums are stored in it.
template <class Format, Operator kOperator>
inline constexpr bool kHasWidePartials = kOperator == Operator::kAdd &&
                                         sizeof(typename Format::Stored) <
                                             sizeof(typename Format::Computed);

// Whether no operand of a sum is wide or scaled.
template <class Format>
HWY_INLINE bool IsPlain(const Reduction& r) {
  if (kHasWidePartials<Format, Operator::kAdd> && (r.partial_inputs != 0 || r.partial_outputs)) {
    return false;
  }
  return r.scaled_inputs == 0;
}

// What a loop knows of its operands at compile time, so that the tests on them compile away.
enum class Form : uint8_t {
  kAny,
  kPlain,  // Two or more inputs that satisfy IsPlain(). The first two pointers stay in registers.
  kPair,   // Exactly two such inputs, into one output, with no divisor and no streaming.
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
  static constexpr bool kPlain = kForm != Form::kAny;
  static constexpr bool kPair = kForm == Form::kPair;
  static constexpr bool kFloat = std::is_floating_point_v<Computed>;
  static constexpr bool kHasWide = !kPlain && kHasWidePartials<Format, kOperator>;
  // Sums of float16 and of the 8-bit floats are far within the range of float32.
  static constexpr bool kMayOverflow =
      kFloat && kOperator == Operator::kAdd &&
      (std::is_same_v<Stored, Computed> || std::is_same_v<Format, Bfloat16>);
  static constexpr bool kHasScaling = !kPlain && kOperator == Operator::kAdd;
  // The 8-bit floats are bound by their conversions, and would gain only code.
  static constexpr size_t kUnroll = kFloat && sizeof(Stored) == 1 ? 2 : 4;
  // Splitting pairs reorders the lanes, which wide operands would not match.
  template <size_t kVectors>
  static constexpr bool kSplitsPairs = kPlain&& std::is_same_v<Format, Bfloat16>&& kVectors > 1;

  // Copies the fields, as the compiler must assume that any store to an output changes `r`.
  HWY_INLINE Fold(const Reduction& r, bool stream)
      : inputs_(r.inputs),
        first_input_(r.inputs[0]),
        second_input_(kPlain ? r.inputs[1] : nullptr),
        first_output_(r.outputs[0]),
        last_output_(r.outputs[kPair ? 0 : r.num_outputs - 1]),
        num_inputs_(kPair ? 2 : r.num_inputs),
        wide_inputs_(kHasWide ? r.partial_inputs : 0),
        scaled_inputs_(kHasScaling ? r.scaled_inputs : 0),
        divisor_(kPair ? 1 : r.divisor),
        two_outputs_(!kPair && r.num_outputs == 2),
        wide_outputs_(kHasWide && r.partial_outputs),
        stream_(stream) {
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
      hn::Vec<D> totals[kVectors];
      Load(d, 0, first_input_, index, totals);
      if constexpr (kPlain) Accumulate(d, 1, second_input_, index, totals);
      for (int input = kPlain ? 2 : 1; input < num_inputs_; ++input) {
        Accumulate(d, input, inputs_[input], index, totals);
      }
      if constexpr (kFloat) {
        if (HWY_UNLIKELY(!AllFinite(d, totals))) {
          if constexpr (kMayOverflow) return false;
          for (auto& total : totals) total = Canonical(d, total);
        }
        Divide(d, totals);
      }
      Store(d, index, totals);
    }
    return true;
  }

  template <class D, size_t kVectors>
  HWY_INLINE void Load(D d, int input, const std::byte* array, size_t index,
                       hn::Vec<D> (&values)[kVectors]) const {
    if constexpr (kSplitsPairs<kVectors>) {
      const Stored* from = reinterpret_cast<const Stored*>(array) + index;
      for (size_t k = 0; k < kVectors; k += 2) {
        const auto pairs = hn::LoadU(hn::Repartition<Stored, D>(), from + k * hn::Lanes(d));
        Format::DecodePairs(d, pairs, values[k], values[k + 1]);
      }
    } else if (kHasWide && (wide_inputs_ >> input & 1) != 0) {
      const Computed* from = reinterpret_cast<const Computed*>(array) + index;
      for (size_t k = 0; k < kVectors; ++k) values[k] = hn::LoadU(d, from + k * hn::Lanes(d));
    } else {
      for (size_t k = 0; k < kVectors; ++k) {
        values[k] = LoadElements<Format>(d, array, index + k * hn::Lanes(d));
      }
    }
    if constexpr (kHasScaling) {
      if ((scaled_inputs_ >> input & 1) == 0) return;
      for (auto& value : values) value = Multiply(value, hn::Set(d, scalar_));
    }
  }

  template <class D, size_t kVectors>
  HWY_INLINE void Accumulate(D d, int input, const std::byte* array, size_t index,
                             hn::Vec<D> (&totals)[kVectors]) const {
    hn::Vec<D> values[kVectors];
    Load(d, input, array, index, values);
    for (size_t k = 0; k < kVectors; ++k) totals[k] = Apply<kOperator>(totals[k], values[k]);
  }

  // An infinity or a NaN in any shows in their sum, and one test of that is cheaper than one of
  // each. A sum that overflows by itself only sends its block the slower way.
  template <class D, size_t kVectors>
  static HWY_INLINE bool AllFinite(D d, const hn::Vec<D> (&totals)[kVectors]) {
    auto sum = totals[0];
    for (size_t k = 1; k < kVectors; ++k) sum = hn::Add(sum, totals[k]);
    return hn::AllFalse(d, hn::IsNaN(hn::Sub(sum, sum)));
  }

  template <class D, size_t kVectors>
  HWY_INLINE void Divide(D d, hn::Vec<D> (&totals)[kVectors]) const {
    if (kOperator != Operator::kAdd || divisor_ == 1) return;
    for (auto& total : totals) total = hn::Div(total, hn::Set(d, static_cast<Computed>(divisor_)));
  }

  template <class D, size_t kVectors>
  HWY_INLINE void Store(D d, size_t index, const hn::Vec<D> (&totals)[kVectors]) const {
    if constexpr (kSplitsPairs<kVectors>) {
      const hn::Repartition<Stored, D> stored;
      hn::Vec<decltype(stored)> pairs[kVectors / 2];
      for (size_t k = 0; k < kVectors; k += 2) {
        pairs[k / 2] = Format::EncodePairs(d, totals[k], totals[k + 1]);
      }
      return Write(stored, index, pairs);
    }
    if (kHasWide && wide_outputs_) return Write(d, index, totals);
    const hn::Rebind<Stored, D> stored;
    hn::Vec<decltype(stored)> encoded[kVectors];
    for (size_t k = 0; k < kVectors; ++k) encoded[k] = Format::Encode(d, totals[k]);
    Write(stored, index, encoded);
  }

  template <class D, size_t kVectors>
  HWY_INLINE void Write(D d, size_t index, const hn::Vec<D> (&values)[kVectors]) const {
    auto* to = reinterpret_cast<hn::TFromD<D>*>(first_output_) + index;
    if (kCanStream<D> && stream_) {
      for (size_t k = 0; k < kVectors; ++k) hn::Stream(values[k], d, to + k * hn::Lanes(d));
    } else {
      for (size_t k = 0; k < kVectors; ++k) hn::StoreU(values[k], d, to + k * hn::Lanes(d));
    }
    if (!two_outputs_) return;
    to = reinterpret_cast<hn::TFromD<D>*>(last_output_) + index;
    for (size_t k = 0; k < kVectors; ++k) hn::StoreU(values[k], d, to + k * hn::Lanes(d));
  }

  const std::byte* const* inputs_;
  const std::byte* first_input_;
  const std::byte* second_input_;
  std::byte* first_output_;
  std::byte* last_output_;
  int num_inputs_;
  uint32_t wide_inputs_;
  uint32_t scaled_inputs_;
  uint32_t divisor_;
  bool two_outputs_;
  bool wide_outputs_;
  bool stream_;
  Computed scalar_ = 1;
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
