// Runs a kernel on each instruction set that the CPU has, and compares it with the reference.
#pragma once

#include <algorithm>
#include <array>
#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <vector>

#include "base/partial_type.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "offload/kernels/float_mode.h"
#include "offload/kernels/instruction_sets.h"
#include "offload/kernels/reduce.h"
#include "support/reference.h"

namespace hccl::kernel_test {

using reference::Bytes;

inline constexpr size_t kCacheLine = 64;

// A copy of an array that starts `offset` bytes into a cache line. Guard bytes surround it, except
// that under ASan it ends with its allocation, which exposes stray reads as well.
class Placed {
 public:
  Placed(const Bytes& array, size_t offset)
      : start_(kCacheLine + offset),
        size_(array.size()),
        memory_(static_cast<std::byte*>(operator new(start_ + size_ + kTrailer, kAlignment))) {
    std::memset(memory_.get(), 0xa5, start_ + size_ + kTrailer);
    std::copy(array.begin(), array.end(), data());
  }

  std::byte* data() const { return memory_.get() + start_; }

  testing::AssertionResult Holds(const Bytes& array) const {
    static const Bytes guard(kGuard, std::byte{0xa5});
    if (std::memcmp(memory_.get(), guard.data(), start_) != 0 ||
        std::memcmp(data() + size_, guard.data(), kTrailer) != 0) {
      return testing::AssertionFailure() << "a guard byte changed";
    }
    if (size_ == 0 || std::memcmp(data(), array.data(), size_) == 0) {
      return testing::AssertionSuccess();
    }
    const auto [expected, actual] = std::mismatch(array.begin(), array.end(), data());
    return testing::AssertionFailure()
           << "byte " << actual - data() << " is " << static_cast<int>(*actual) << ", not "
           << static_cast<int>(*expected);
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  static constexpr size_t kGuard = 4 * kCacheLine;
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kTrailer = 0;
#else
  static constexpr size_t kTrailer = kGuard;
#endif
  struct Delete {
    void operator()(std::byte* memory) const { operator delete(memory, kAlignment); }
  };

  size_t start_;
  size_t size_;
  std::unique_ptr<std::byte, Delete> memory_;
};

inline bool Has(uint32_t mask, size_t bit) { return (mask >> bit & 1) != 0; }

inline Bytes Convert(DataType from, DataType to, const Bytes& array) {
  return from == to || array.empty() ? array
                                     : reference::Encode(to, reference::Decode(from, array));
}

inline std::vector<uint64_t> OtherFloatModes() {
#if defined(__x86_64__)
  // Flush to zero, denormals are zero, and every exception trapping.
  std::vector<uint64_t> modes = {kDefaultFloatMode | 0x8000, kDefaultFloatMode | 0x40, 0};
#else
  // Flush to zero, and the alternative half-precision format.
  std::vector<uint64_t> modes = {1 << 24, 1 << 26};
#endif
  for (int rounding : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    EXPECT_EQ(std::fesetround(rounding), 0);
    modes.push_back(GetFloatMode());
    std::fesetround(FE_TONEAREST);
  }
  return modes;
}

// One call of a kernel.
struct Case {
  DataType InputType(size_t input) const {
    return Has(shape.partial_inputs, input) ? DataType::kFloat32 : type;
  }
  DataType OutputType() const { return shape.partial_outputs ? DataType::kFloat32 : type; }

  DataType type;
  ReduceOp op;
  std::vector<Bytes> inputs;
  Reduction shape = {.num_outputs = 1};  // Check() fills in the pointers and the other counts.
  Bytes scalar;
  std::array<int, 2> overwrites = {-1, -1};  // The input that each output is, if any.
  uint64_t placement_seed = 0;
  uint64_t float_mode = kDefaultFloatMode;
};

inline Bytes ExpectedOutput(const Case& c) {
  const DataType folded =
      c.shape.partial_inputs != 0 || c.shape.partial_outputs ? DataType::kFloat32 : c.type;
  std::vector<Bytes> inputs;
  reference::Scaling scaling{.divisor = c.shape.divisor};
  for (size_t i = 0; i < c.inputs.size(); ++i) {
    inputs.push_back(Convert(c.InputType(i), folded, c.inputs[i]));
    scaling.scalars.push_back(Has(c.shape.scaled_inputs, i) ? Convert(c.type, folded, c.scalar)
                                                            : Bytes());
  }
  return Convert(folded, c.OutputType(), reference::Reduce(folded, c.op, inputs, scaling));
}

inline void CheckOnCurrentSet(const Case& c, const Bytes& expected) {
  std::minstd_rand random(c.placement_seed);
  std::vector<Placed> arrays;
  const auto place = [&](DataType type, const Bytes& array) {
    return arrays.emplace_back(array, random() * SizeOf(type) % kCacheLine).data();
  };
  std::vector<const std::byte*> inputs(c.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = place(c.InputType(i), c.inputs[i]);

  // What each array must hold afterwards.
  std::vector<const Bytes*> contents(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) contents[i] = &c.inputs[i];
  std::vector<std::byte*> outputs(c.shape.num_outputs);
  for (int j = 0; j < c.shape.num_outputs; ++j) {
    if (c.overwrites[j] >= 0) {
      outputs[j] = arrays[c.overwrites[j]].data();
      contents[c.overwrites[j]] = &expected;
    } else {
      outputs[j] = place(c.OutputType(), Bytes(expected.size(), std::byte{0x5a}));
      contents.push_back(&expected);
    }
  }

  Reduction r = c.shape;
  r.inputs = inputs.data();
  r.outputs = outputs.data();
  r.num_inputs = static_cast<int>(inputs.size());
  r.ranks = r.num_inputs;
  r.count = c.inputs[0].size() / SizeOf(c.InputType(0));
  r.scalar = c.scalar.data();
  const ReduceKernel kernel = FindReduceKernel(c.type, c.op, r);
  SetFloatMode(c.float_mode);
  const uint64_t mode_before = GetFloatMode();
  kernel(r);
  const uint64_t mode_after = GetFloatMode();
  SetFloatMode(kDefaultFloatMode);

  ASSERT_EQ(mode_after & ~kFloatStatusBits, mode_before & ~kFloatStatusBits);
  for (size_t i = 0; i < arrays.size(); ++i) {
    ASSERT_TRUE(arrays[i].Holds(*contents[i]))
        << "array " << i << ", " << KernelInstructionSet() << " " << Name(c.type) << " "
        << Name(c.op) << ", " << r.num_inputs << " inputs of " << r.count << ", seed "
        << c.placement_seed;
  }
}

inline void Check(const Case& c) {
  if (testing::Test::HasFailure()) return;  // One broken kernel would fill the log.
  const Bytes expected = ExpectedOutput(c);
  for (const auto& [name, targets] : InstructionSets()) {
    hwy::SetSupportedTargetsForTest(targets);
    CheckOnCurrentSet(c, expected);
  }
}

// The patterns 0 to 0xffff, each shifted right and cut to the type's size.
inline Bytes Counting(DataType type, int shift = 0) {
  Bytes array(0x10000 * SizeOf(type));
  for (size_t i = 0; i <= 0xffff; ++i) {
    const size_t bits = i >> shift;
    std::memcpy(&array[i * SizeOf(type)], &bits, SizeOf(type));
  }
  return array;
}

// Adds one input at a time to a stored partial result, as a ring does. inputs[i % size] is rank
// i's.
inline Bytes ReduceInAChain(DataType type, ReduceOp op, const std::vector<Bytes>& inputs,
                            uint32_t ranks) {
  const size_t count = inputs[0].size() / SizeOf(type);
  const Placed partial(Bytes(count * PartialTypeOf(type, op).size), 8);
  Bytes result(inputs[0].size());
  for (uint32_t rank = 1; rank < ranks; ++rank) {
    const bool last = rank + 1 == ranks;
    const std::array<const std::byte*, 2> operands = {rank == 1 ? inputs[0].data() : partial.data(),
                                                      inputs[rank % inputs.size()].data()};
    std::byte* output = last ? result.data() : partial.data();
    FindReduceKernel(type, op)({.inputs = operands.data(),
                                .outputs = &output,
                                .count = count,
                                .num_inputs = 2,
                                .num_outputs = 1,
                                .partial_inputs = rank > 1,
                                .divisor = last && op == ReduceOp::kAvg ? ranks : 1,
                                .ranks = ranks,
                                .partial_outputs = !last});
  }
  return result;
}

}  // namespace hccl::kernel_test
