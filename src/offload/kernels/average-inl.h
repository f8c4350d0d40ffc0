// Averages of integers. The sum is taken in a wider type, so that it cannot wrap.

// Highway includes this once for each instruction set, for which the compiler vectorises the loops.
#if defined(HCCL_KERNELS_AVERAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCL_KERNELS_AVERAGE_INL_H
#undef HCCL_KERNELS_AVERAGE_INL_H
#else
#define HCCL_KERNELS_AVERAGE_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "hwy/highway.h"
#include "offload/kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace hccl::HWY_NAMESPACE {

template <typename T>
class IntegerAverage {
 public:
  static void Run(const Reduction& r) {
    for (size_t index = 0; index < r.count; index += kBlock) {
      const size_t count = std::min(kBlock, r.count - index);
      Sum sums[kBlock];
      std::fill_n(sums, count, 0);
      for (int input = 0; input < r.num_inputs; ++input) {
        const auto add = (r.partial_inputs >> input & 1) != 0 ? Add<Sum> : Add<T>;
        add(r.inputs[input], index, count, sums);
      }
      if (r.partial_outputs) {
        Store(r, index, count, sums);
        continue;
      }
      T averages[kBlock];
      const uint32_t divisor = r.divisor;
      for (size_t i = 0; i < count; ++i) averages[i] = Divide(sums[i], divisor);
      Store(r, index, count, averages);
    }
  }

 private:
  // As in PartialTypeOf.
  using Sum = std::conditional_t<sizeof(T) == 1, int32_t,
                                 std::conditional_t<sizeof(T) == 8, __int128, int64_t>>;
  static constexpr size_t kBlock = 256;

  // memcpy allows for frames that are aligned to 8 bytes only.
  template <typename Term>
  static void Add(const std::byte* array, size_t index, size_t count, Sum* HWY_RESTRICT sums) {
    for (size_t i = 0; i < count; ++i) {
      Term term;
      std::memcpy(&term, array + (index + i) * sizeof(Term), sizeof(Term));
      sums[i] += term;
    }
  }

  static HWY_INLINE T Divide(Sum sum, uint32_t divisor) {
    if constexpr (sizeof(T) < 8) {
      // Only floats have a vector division. The sum is below 2^52, so a quotient with a remainder
      // is never rounded to a whole number.
      return static_cast<T>(static_cast<double>(sum) / divisor);
    } else {
      // Most sums fit 64 bits, whose division is several times as fast.
      return sum == static_cast<T>(sum) ? static_cast<T>(sum) / T{divisor}
                                        : static_cast<T>(sum / divisor);
    }
  }

  template <typename Value>
  static void Store(const Reduction& r, size_t index, size_t count, const Value* values) {
    for (int output = 0; output < r.num_outputs; ++output) {
      std::memcpy(r.outputs[output] + index * sizeof(Value), values, count * sizeof(Value));
    }
  }
};

}  // namespace hccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
