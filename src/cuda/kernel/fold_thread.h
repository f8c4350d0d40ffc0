// What one thread of the kernel does. nvcc compiles it for GPUs, and tests compile it for the host.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/kernel/element_thread.h"
#include "cuda/kernel/fold.h"
#include "cuda/kernel/formats.h"

// A pack stays in registers only when the loops over its lanes are unrolled.
#ifdef __CUDACC__
#define HCCL_UNROLL _Pragma("unroll")
#define HCCL_NO_UNROLL _Pragma("unroll 1")
#else
#define HCCL_UNROLL
#define HCCL_NO_UNROLL
#endif

namespace hccl::cuda {

// The threads take turns at packs, which are 16 bytes of the stored type. A thread reads a pack of
// all inputs before it writes that of any output.
template <class Format>
class FoldThread {
 public:
  HCCL_KERNEL_CODE FoldThread(const Fold& fold, ReduceOp op, bool is_signed)
      : fold_(fold), op_(op), sign_(is_signed || kFloat ? kTopBit : 0) {}

  HCCL_KERNEL_CODE void Run(uint64_t thread, uint64_t threads) {
    if (fold_.scaled_inputs != 0) scalar_ = Format::Decode(Scalar());
    // The first pack is short by this much, which aligns the others in the first input.
    const uint64_t lead = reinterpret_cast<uintptr_t>(fold_.inputs[0]) /
                          (IsWide(0) ? sizeof(Computed) : sizeof(Stored)) % kLanes;
    const uint64_t limit = fold_.count + lead;
    HCCL_NO_UNROLL
    for (uint64_t start = thread * kLanes; start < limit; start += threads * kLanes) {
      index_ = start == 0 ? 0 : start - lead;
      lanes_ = static_cast<int>((start + kLanes < limit ? start + kLanes : limit) - lead - index_);
      FoldPack();
    }
  }

 private:
  using Stored = typename Format::Stored;
  using Computed = typename Format::Computed;
  static constexpr bool kFloat = std::is_floating_point_v<Computed>;
  using Bits =
      std::conditional_t<kFloat, std::conditional_t<sizeof(Computed) == 4, uint32_t, uint64_t>,
                         Computed>;
  // Narrower integers would be promoted to int, which overflows.
  using Promoted = std::conditional_t<sizeof(Computed) < 4, uint32_t, Computed>;
  static constexpr Bits kTopBit = Bits{1} << (8 * sizeof(Bits) - 1);
  static constexpr bool kIsNarrow = sizeof(Stored) < sizeof(Computed);
  static constexpr int kLanes = 16 / sizeof(Stored);

  template <typename T>
  struct Pack {
    T lanes[kLanes];
  };

  struct alignas(16) [[gnu::may_alias]] Vector {
    uint32_t words[4];
  };

  HCCL_KERNEL_CODE bool IsWide(int input) const {
    return kIsNarrow && (fold_.partial_inputs >> input & 1) != 0;
  }

  HCCL_KERNEL_CODE Stored Scalar() const {
    if (fold_.scalar_address != nullptr) return *static_cast<const Stored*>(fold_.scalar_address);
    Stored scalar;
    memcpy(&scalar, &fold_.scalar, sizeof(scalar));
    return scalar;
  }

  HCCL_KERNEL_CODE void FoldPack() const {
    Pack<Computed> totals = {};
    HCCL_NO_UNROLL
    for (int input = 0; input < fold_.num_inputs; ++input) {
      const Pack<Computed> values = Input(input);
      if (input == 0) {
        totals = values;
      } else {
        Accumulate(totals, values);
      }
    }
    if constexpr (kFloat) {
      if (fold_.divisor != 1)
        Update(totals, totals, [&](Computed a, Computed) { return Divided(a); });
      if (op_ != ReduceOp::kMin && op_ != ReduceOp::kMax) SumAgainIfNotFinite(totals);
      Update(totals, totals, [](Computed a, Computed) { return format::Canonical(a); });
    }

    Pack<Stored> encoded;
    HCCL_UNROLL
    for (int i = 0; i < kLanes; ++i) encoded.lanes[i] = Format::Encode(totals.lanes[i]);
    HCCL_NO_UNROLL
    for (int output = 0; output < fold_.num_outputs; ++output) {
      if (kIsNarrow && fold_.partial_outputs) {
        Store(fold_.outputs[output], totals);
      } else {
        Store(fold_.outputs[output], encoded);
      }
    }
  }

  // As in the CPU's OverflowingSum, the terms are then scaled down so that they cannot overflow.
  HCCL_KERNEL_CODE void SumAgainIfNotFinite(Pack<Computed>& totals) const {
    bool all_finite = true;
    HCCL_UNROLL
    for (int i = 0; i < kLanes; ++i) all_finite &= IsFinite(totals.lanes[i]);
    if (all_finite) return;
    const auto up = static_cast<Computed>(1U << fold_.headroom_bits);
    const Computed down = 1 / up;
    Pack<Computed> scaled = {};
    HCCL_NO_UNROLL
    for (int input = 0; input < fold_.num_inputs; ++input) {
      Update(scaled, Input(input), [&](Computed a, Computed b) { return a + b * down; });
    }
    Update(totals, scaled,
           [&](Computed a, Computed b) { return IsFinite(a) ? a : Divided(b) * up; });
  }

  static HCCL_KERNEL_CODE bool IsFinite(Computed value) { return value * 0 == 0; }

  HCCL_KERNEL_CODE Pack<Computed> Input(int input) const {
    Pack<Computed> values;
    if (IsWide(input)) {
      values = Load<Computed>(fold_.inputs[input]);
    } else {
      const Pack<Stored> stored = Load<Stored>(fold_.inputs[input]);
      HCCL_UNROLL
      for (int i = 0; i < kLanes; ++i) values.lanes[i] = Format::Decode(stored.lanes[i]);
    }
    if ((fold_.scaled_inputs >> input & 1) != 0) {
      Update(values, values, [&](Promoted a, Promoted) { return a * scalar_; });
    }
    return values;
  }

  template <class Function>
  static HCCL_KERNEL_CODE void Update(Pack<Computed>& a, const Pack<Computed>& b,
                                      Function function) {
    HCCL_UNROLL
    for (int i = 0; i < kLanes; ++i) a.lanes[i] = function(a.lanes[i], b.lanes[i]);
  }

  HCCL_KERNEL_CODE void Accumulate(Pack<Computed>& totals, const Pack<Computed>& values) const {
    if (op_ == ReduceOp::kMin || op_ == ReduceOp::kMax) {
      return Update(totals, values, [&](Computed a, Computed b) { return Extreme(a, b); });
    }
    if constexpr (!kFloat) {
      if (op_ == ReduceOp::kProd)
        return Update(totals, values, [](Promoted a, Promoted b) { return a * b; });
      if (op_ == ReduceOp::kBand)
        return Update(totals, values, [](Bits a, Bits b) { return a & b; });
      if (op_ == ReduceOp::kBor)
        return Update(totals, values, [](Bits a, Bits b) { return a | b; });
      if (op_ == ReduceOp::kBxor)
        return Update(totals, values, [](Bits a, Bits b) { return a ^ b; });
    }
    Update(totals, values, [](Promoted a, Promoted b) { return a + b; });
  }

  // The maximum is the minimum in the reverse order.
  HCCL_KERNEL_CODE Computed Extreme(Computed a, Computed b) const {
    const bool reversed = op_ == ReduceOp::kMax;
    if constexpr (kFloat) {
      if (a < b || b < a) return (a < b) != reversed ? a : b;
      // They are equal or one is a NaN. Merged bits prefer -0 to +0, and keep a NaN a NaN.
      const Bits flip = reversed ? kTopBit : 0;
      return format::BitCast<Computed>(
          ((format::BitCast<Bits>(a) ^ flip) | (format::BitCast<Bits>(b) ^ flip)) ^ flip);
    } else {
      return ((a ^ sign_) < (b ^ sign_)) != reversed ? a : b;
    }
  }

  HCCL_KERNEL_CODE Computed Divided(Computed total) const {
    return total / static_cast<Computed>(fold_.divisor);
  }

  HCCL_KERNEL_CODE bool FitsVectors(const void* start) const {
    return lanes_ == kLanes && reinterpret_cast<uintptr_t>(start) % sizeof(Vector) == 0;
  }

  template <typename T>
  HCCL_KERNEL_CODE Pack<T> Load(const void* array) const {
    const T* start = static_cast<const T*>(array) + index_;
    Pack<T> pack;
    if (FitsVectors(start)) {
      HCCL_UNROLL
      for (size_t i = 0; i < sizeof(pack) / sizeof(Vector); ++i) {
        const Vector vector = reinterpret_cast<const Vector*>(start)[i];
        memcpy(&pack.lanes[i * sizeof(Vector) / sizeof(T)], &vector, sizeof(vector));
      }
    } else {
      HCCL_UNROLL
      for (int i = 0; i < kLanes; ++i) pack.lanes[i] = i < lanes_ ? start[i] : 0;
    }
    return pack;
  }

  template <typename T>
  HCCL_KERNEL_CODE void Store(void* array, const Pack<T>& pack) const {
    T* start = static_cast<T*>(array) + index_;
    if (FitsVectors(start)) {
      HCCL_UNROLL
      for (size_t i = 0; i < sizeof(pack) / sizeof(Vector); ++i) {
        Vector vector;
        memcpy(&vector, &pack.lanes[i * sizeof(Vector) / sizeof(T)], sizeof(vector));
        reinterpret_cast<Vector*>(start)[i] = vector;
      }
    } else {
      HCCL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < lanes_) start[i] = pack.lanes[i];
      }
    }
  }

  const Fold& fold_;
  const ReduceOp op_;
  const Bits sign_;  // Zero for an unsigned type.
  Computed scalar_ = 1;
  // The pack in hand.
  uint64_t index_ = 0;
  int lanes_ = 0;
};

HCCL_KERNEL_CODE void RunFoldThread(const Fold& fold, uint64_t thread, uint64_t threads) {
  const DataType type = fold.type;
  const bool is_signed = type == DataType::kInt8 || type == DataType::kInt16 ||
                         type == DataType::kInt32 || type == DataType::kInt64;
  const auto run = [&](auto format, ReduceOp op) {
    using Format = decltype(format);
    constexpr bool kFloat = std::is_floating_point_v<typename Format::Computed>;
    if (op == (kFloat ? ReduceOp::kProd : ReduceOp::kAvg)) {
      return RunElementThread<Format>(fold, is_signed, thread, threads);
    }
    FoldThread<Format>(fold, op, is_signed).Run(thread, threads);
  };
  switch (type) {
    case DataType::kInt8:
    case DataType::kUint8:
      return run(format::Native<uint8_t>(), fold.op);
    case DataType::kInt16:
    case DataType::kUint16:
      return run(format::Native<uint16_t>(), fold.op);
    case DataType::kInt32:
    case DataType::kUint32:
      return run(format::Native<uint32_t>(), fold.op);
    case DataType::kInt64:
    case DataType::kUint64:
      return run(format::Native<uint64_t>(), fold.op);
    case DataType::kFloat8e4m3:
      return run(format::Float8e4m3(), fold.op);
    case DataType::kFloat8e5m2:
      return run(format::Float8e5m2(), fold.op);
    case DataType::kFloat16:
      return run(format::Float16(), fold.op);
    case DataType::kBfloat16:
      return run(format::Bfloat16(), fold.op);
    case DataType::kFloat32:
      return run(format::Native<float>(), fold.op);
    case DataType::kFloat64:
      return run(format::Native<double>(), fold.op);
    case DataType::kBool:
      // On 0 and 1 the sum alone has to become another operation.
      return run(format::Bool(), fold.op == ReduceOp::kSum ? ReduceOp::kBor : fold.op);
  }
}

}  // namespace hccl::cuda
