#include "offload/kernels/reduce.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "base/status.h"
#include "offload/kernels/float_mode.h"
#include "offload/kernels/targets.h"

// Highway compiles this file once for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "offload/kernels/reduce.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
//
#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "offload/kernels/average-inl.h"
#include "offload/kernels/fold-inl.h"
#include "offload/kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {
namespace {

constexpr size_t kCacheLine = 64;

size_t BytesToCacheLine(const std::byte* address) {
  return -reinterpret_cast<uintptr_t>(address) % kCacheLine;
}

HWY_NOINLINE void RunInDefaultFloatMode(ReduceKernel kernel, const Reduction& r) {
  const uint64_t mode = GetFloatMode();
  SetFloatMode(kDefaultFloatMode);
  kernel(r);
  SetFloatMode(mode);
}

template <ReduceKernel kKernel>
void WithDefaultFloatMode(const Reduction& r) {
  InDefaultFloatMode() ? kKernel(r) : RunInDefaultFloatMode(kKernel, r);
}

using FoldRange = void (*)(const Reduction&, size_t index, size_t end, bool stream);

HWY_NOINLINE void RunStreaming(FoldRange fold, const Reduction& r, size_t output_size) {
  const size_t head = std::min(r.count, BytesToCacheLine(r.outputs[0]) / output_size);
  fold(r, 0, head, false);
  fold(r, head, r.count, true);
  hwy::FlushStream();
}

template <class Format, Operator kOperator, Form kForm>
HWY_NOINLINE void RunFold(const Reduction& r, size_t index, size_t end, bool stream) {
  Fold<Format, kOperator, kForm>::Run(r, index, end, stream);
}

// This is the commonest reduction of all: a rank adds its own data to a frame.
template <class Format>
void SumOfPair(const Reduction& r) {
  if (HWY_UNLIKELY(!InDefaultFloatMode())) return RunInDefaultFloatMode(SumOfPair<Format>, r);
  Fold<Format, Operator::kAdd, Form::kPair>::Run(r, 0, r.count, /*stream=*/false);
}

// This spares a small sum the tests of Kernel(), which its form has already settled.
template <class Format>
void PlainSum(const Reduction& r) {
  if (HWY_UNLIKELY(!InDefaultFloatMode())) return RunInDefaultFloatMode(PlainSum<Format>, r);
  RunFold<Format, Operator::kAdd, Form::kPlain>(r, 0, r.count, /*stream=*/false);
}

// Only the commonest reductions earn further copies of the loop. The one for plain sums computes
// in `Plain`.
template <class Format, Operator kOperator, class Plain = Format>
void Kernel(const Reduction& r) {
  using Computed = typename Format::Computed;
  constexpr bool kFloat = std::is_floating_point_v<Computed>;
  FoldRange fold = RunFold<Format, kOperator, Form::kAny>;
  if constexpr (kFloat || kHasWidePartials<Format, kOperator>) {
    if (HWY_UNLIKELY(!InDefaultFloatMode())) {
      return RunInDefaultFloatMode(Kernel<Format, kOperator, Plain>, r);
    }
    if constexpr (kOperator == Operator::kAdd) {
      if (r.scaled_inputs == 0 && IsRaw<Format>(r)) {
        fold = RunFold<Plain, kOperator, Form::kPlain>;
      } else if constexpr (HWY_TARGET != HWY_SCALAR && kFloat &&
                           kHasWidePartials<Format, kOperator>) {
        if (IsRaw<Format>(r)) fold = RunFold<Format, kOperator, Form::kScaled>;
      }
    }
  }
  if (!r.stream) return fold(r, 0, r.count, false);
  const bool wide = kHasWidePartials<Format, kOperator> && r.partial_outputs;
  RunStreaming(fold, r, wide ? sizeof(Computed) : sizeof(typename Format::Stored));
}

// Bitwise operations do not care where elements end.
template <size_t kSize, Operator kOperator>
void BitwiseKernel(const Reduction& r) {
  Reduction bytes = r;
  bytes.count *= kSize;
  Kernel<Native<uint8_t>, kOperator>(bytes);
}

template <typename T>
ReduceKernel FindIntegerAverage() {
  if constexpr (sizeof(T) == 8) {
    return WithDefaultFloatMode<Average64<std::is_signed_v<T>>::Run>;
  } else {
    // The first is as in PartialTypeOf. The second holds the sum of one call's own inputs.
    using Partial = std::conditional_t<sizeof(T) == 1, int32_t, int64_t>;
    using Twice = hwy::MakeWide<std::make_signed_t<T>>;
    return Kernel<Widened<T, Partial>, Operator::kAdd, Widened<T, Twice>>;
  }
}

template <typename T>
ReduceKernel FindIntegerKernel(ReduceOp op) {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kPreMulSum:
      return Kernel<Wrapping, Operator::kAdd>;
    case ReduceOp::kAvg:
      return FindIntegerAverage<T>();
    case ReduceOp::kProd:
      return Kernel<Wrapping, Operator::kMul>;
    case ReduceOp::kMin:
      return Kernel<Native<T>, Operator::kMin>;
    case ReduceOp::kMax:
      return Kernel<Native<T>, Operator::kMax>;
    case ReduceOp::kBand:
      return BitwiseKernel<sizeof(T), Operator::kAnd>;
    case ReduceOp::kBor:
      return BitwiseKernel<sizeof(T), Operator::kOr>;
    case ReduceOp::kBxor:
      return BitwiseKernel<sizeof(T), Operator::kXor>;
  }
  return nullptr;
}

template <class Format>
ReduceKernel FindFloatKernel(ReduceOp op, const Reduction& form) {
  if (op == ReduceOp::kProd) return WithDefaultFloatMode<FloatProduct<Format>::Run>;
  constexpr bool kNarrow = sizeof(typename Format::Stored) < 4;
  if (op == ReduceOp::kMin) {
    return Kernel<std::conditional_t<kNarrow, Ordered<Format, true>, Format>, Operator::kMin>;
  }
  if (op == ReduceOp::kMax) {
    return Kernel<std::conditional_t<kNarrow, Ordered<Format, false>, Format>, Operator::kMax>;
  }
  if (form.scaled_inputs != 0 || form.stream || !IsRaw<Format>(form)) {
    return Kernel<Format, Operator::kAdd>;
  }
  const bool pair = form.num_inputs == 2 && form.num_outputs == 1 && form.divisor == 1;
  return pair ? SumOfPair<Format> : PlainSum<Format>;
}

ReduceKernel FindBoolKernel(ReduceOp op) {
  if (op == ReduceOp::kBxor) return Kernel<Bool, Operator::kXor>;
  if (op == ReduceOp::kProd || op == ReduceOp::kMin || op == ReduceOp::kBand) {
    return Kernel<Bool, Operator::kAnd>;
  }
  return Kernel<Bool, Operator::kOr>;
}

ReduceKernel FindKernel(DataType type, ReduceOp op, const Reduction& form) {
  switch (type) {
    case DataType::kInt8:
      return FindIntegerKernel<int8_t>(op);
    case DataType::kUint8:
      return FindIntegerKernel<uint8_t>(op);
    case DataType::kInt16:
      return FindIntegerKernel<int16_t>(op);
    case DataType::kUint16:
      return FindIntegerKernel<uint16_t>(op);
    case DataType::kInt32:
      return FindIntegerKernel<int32_t>(op);
    case DataType::kUint32:
      return FindIntegerKernel<uint32_t>(op);
    case DataType::kInt64:
      return FindIntegerKernel<int64_t>(op);
    case DataType::kUint64:
      return FindIntegerKernel<uint64_t>(op);
    case DataType::kFloat8e4m3:
      return FindFloatKernel<Float8e4m3>(op, form);
    case DataType::kFloat8e5m2:
      return FindFloatKernel<Float8e5m2>(op, form);
    case DataType::kFloat16:
      return FindFloatKernel<Float16>(op, form);
    case DataType::kBfloat16:
      return FindFloatKernel<Bfloat16>(op, form);
    case DataType::kFloat32:
      return FindFloatKernel<Native<float>>(op, form);
    case DataType::kFloat64:
      return FindFloatKernel<Native<double>>(op, form);
    case DataType::kBool:
      return FindBoolKernel(op);
  }
  return nullptr;
}

void CopyPastCache(std::byte* destination, const std::byte* source, size_t bytes) {
  using D = hn::ScalableTag<uint8_t>;
  if (bytes == 0) return;  // memcpy forbids null pointers even then.
  size_t done = 0;
  if constexpr (kCanStream<D>) {
    done = std::min(bytes, BytesToCacheLine(destination));
    std::memcpy(destination, source, done);
    for (; bytes - done >= kCacheLine; done += kCacheLine) {
      for (size_t i = 0; i < kCacheLine; i += hn::Lanes(D())) {
        hn::Stream(hn::LoadU(D(), reinterpret_cast<const uint8_t*>(source + done + i)), D(),
                   reinterpret_cast<uint8_t*>(destination + done + i));
      }
    }
    hwy::FlushStream();
  }
  std::memcpy(destination + done, source + done, bytes - done);
}

void CopyThroughCache(std::byte* destination, const std::byte* source, size_t bytes) {
  if (bytes == 0) return;
  const hn::ScalableTag<uint8_t> d;
  const size_t lanes = hn::Lanes(d);
  const auto* from = reinterpret_cast<const uint8_t*>(source);
  auto* to = reinterpret_cast<uint8_t*>(destination);
  size_t done = std::min(bytes, BytesToCacheLine(destination));
  std::memcpy(to, from, done);
  for (; bytes - done >= 4 * lanes; done += 4 * lanes) {
    const auto v0 = hn::LoadU(d, from + done);
    const auto v1 = hn::LoadU(d, from + done + lanes);
    const auto v2 = hn::LoadU(d, from + done + 2 * lanes);
    const auto v3 = hn::LoadU(d, from + done + 3 * lanes);
    hn::StoreU(v0, d, to + done);
    hn::StoreU(v1, d, to + done + lanes);
    hn::StoreU(v2, d, to + done + 2 * lanes);
    hn::StoreU(v3, d, to + done + 3 * lanes);
  }
  std::memcpy(to + done, from + done, bytes - done);
}

int64_t Target() { return HWY_TARGET; }

}  // namespace
}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hccl {

HWY_EXPORT(FindKernel);
HWY_EXPORT(CopyPastCache);
HWY_EXPORT(CopyThroughCache);
HWY_EXPORT(Target);

ReduceKernel FindReduceKernel(DataType type, ReduceOp op, const Reduction& form) {
  HCCL_CHECK(Supports(type, op));
  return HWY_DYNAMIC_DISPATCH(FindKernel)(type, op, form);
}

void Copy(CopyMethod method, std::byte* destination, const std::byte* source, size_t bytes) {
  if (method == CopyMethod::kStreaming) {
    return HWY_DYNAMIC_DISPATCH(CopyPastCache)(destination, source, bytes);
  }
#if defined(__x86_64__)
  // On AMD's Zen, `rep movsb` crawls if the destination is a few bytes ahead of the source in its
  // page, as two buffers from malloc often are. glibc's memcpy would use it even then.
  const uintptr_t ahead =
      (reinterpret_cast<uintptr_t>(destination) - reinterpret_cast<uintptr_t>(source)) % 4096;
  if (method == CopyMethod::kString && (ahead == 0 || ahead >= 64)) {
    asm volatile("rep movsb" : "+D"(destination), "+S"(source), "+c"(bytes) : : "memory");
    return;
  }
#endif
  HWY_DYNAMIC_DISPATCH(CopyThroughCache)(destination, source, bytes);
}

std::string KernelInstructionSet() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(Target)()); }

}  // namespace hccl
#endif
