// The kernel gives the CPU's bits. The mock runs its source on the host; a GPU runs the real one.
#include "cuda/kernel/fold.h"

#include <cuda.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <string_view>
#include <vector>

#include "offload/kernels/reduce.h"
#include "support/reference.h"

namespace hccl::cuda {
namespace {

using reference::Bytes;

#define CU(call) ASSERT_EQ(call, CUDA_SUCCESS)

// Operands lie in one arena, which is compared whole, so that a stray write shows too.
class FoldKernel : public testing::Test {
 protected:
  static constexpr size_t kArenaBytes = 8 << 20;

  void SetUp() override {
    CUcontext context = nullptr;
    CUmodule module = nullptr;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, 0));
    CU(cuCtxSetCurrent(context));
    CU(cuModuleLoadData(&module, FoldKernelImage()));
    CU(cuModuleGetFunction(&function_, module, kFoldKernelName));
    CU(cuMemAlloc(&device_, kArenaBytes));
  }

  void TearDown() override { cuDevicePrimaryCtxRelease(0); }

  // Its address on the device, which is `skew` bytes past a multiple of 16.
  std::byte* Place(const Bytes& array, size_t skew = 0) {
    arena_.resize((arena_.size() + 31) / 16 * 16 + skew, std::byte{0x5a});
    const size_t offset = arena_.size();
    arena_.insert(arena_.end(), array.begin(), array.end());
    return reinterpret_cast<std::byte*>(device_ + offset);  // NOLINT(performance-no-int-to-ptr)
  }

  std::byte* OnHost(const void* address) {
    return arena_.data() + (reinterpret_cast<CUdeviceptr>(address) - device_);
  }

  // The CPU's kernels have two outputs at most, so they make one at a time, from the same inputs.
  Bytes Expected(const Fold& fold) {
    std::vector<const std::byte*> inputs;
    for (int i = 0; i < fold.num_inputs; ++i) inputs.push_back(OnHost(fold.inputs[i]));
    Bytes expected = arena_;
    for (int i = 0; i < fold.num_outputs; ++i) {
      std::byte* output = expected.data() + (OnHost(fold.outputs[i]) - arena_.data());
      FindReduceKernel(fold.type,
                       fold.op)({.inputs = inputs.data(),
                                 .outputs = &output,
                                 .count = fold.count,
                                 .num_inputs = fold.num_inputs,
                                 .num_outputs = 1,
                                 .partial_inputs = fold.partial_inputs,
                                 .scaled_inputs = fold.scaled_inputs,
                                 .scalar = fold.scalar_address != nullptr
                                               ? OnHost(fold.scalar_address)
                                               : reinterpret_cast<const std::byte*>(&fold.scalar),
                                 .divisor = fold.divisor,
                                 .ranks = 1U << fold.headroom_bits,
                                 .partial_outputs = fold.partial_outputs});
    }
    return expected;
  }

  void Check(Fold fold, unsigned blocks, unsigned threads) {
    Place({});
    const Bytes expected = Expected(fold);
    void* parameters[] = {&fold};
    CU(cuMemcpyHtoD(device_, arena_.data(), arena_.size()));
    CU(cuLaunchKernel(function_, blocks, 1, 1, threads, 1, 1, 0, nullptr, parameters, nullptr));
    CU(cuMemcpyDtoH(arena_.data(), device_, arena_.size()));
    ASSERT_EQ(std::memcmp(arena_.data(), expected.data(), arena_.size()), 0)
        << Name(fold.type) << " " << Name(fold.op) << " of " << fold.count << " elements, at byte "
        << std::ranges::mismatch(arena_, expected).in1 - arena_.begin();
    arena_.clear();
  }

  uint32_t Below(uint32_t limit) { return random_() % limit; }

  std::byte* RandomOperand(const Fold& fold, uint32_t wide, bool aligned) {
    const DataType type = (wide & 1) != 0 ? DataType::kFloat32 : fold.type;
    const Bytes values = reference::AwkwardValues(type, fold.count, random_());
    return Place((wide & 1) != 0 ? reference::WithoutOverflow(type, values) : values,
                 aligned ? 0 : Below(16 / SizeOf(type)) * SizeOf(type));
  }

  Fold RandomFold(DataType type, ReduceOp op, int trial) {
    constexpr uint8_t kOperands[] = {1, 2, 2, 3, 4, Fold::kMostOperands};
    Fold fold = {.count = Below(trial % 4 == 0 ? 20 : 300),
                 .divisor = 1,
                 .headroom_bits = 4,
                 .num_inputs = kOperands[trial % 6],
                 .num_outputs = kOperands[Below(6)],
                 .type = type,
                 .op = op};
    if (IsNarrowFloat(type) && op == ReduceOp::kPreMulSum) {
      fold.partial_inputs = Below(1 << fold.num_inputs);
      fold.partial_outputs = fold.num_inputs == 1;
    }
    const bool aligned = Below(2) == 0;
    for (int i = 0; i < fold.num_inputs; ++i) {
      fold.inputs[i] = RandomOperand(fold, fold.partial_inputs >> i, aligned);
    }
    for (int i = 0; i < fold.num_outputs; ++i) {
      fold.outputs[i] = RandomOperand(fold, fold.partial_outputs, aligned);
    }
    const uint32_t shared = Below(fold.num_inputs);
    if (Below(2) == 0 && ((fold.partial_inputs >> shared & 1) != 0) == fold.partial_outputs) {
      fold.outputs[0] = const_cast<void*>(fold.inputs[shared]);
    }
    if (op == ReduceOp::kAvg) fold.divisor = fold.num_inputs + Below(3);
    if (op == ReduceOp::kPreMulSum) {
      const Bytes scalar = reference::AwkwardValues(type, 1, random_());
      fold.scaled_inputs = Below(1 << fold.num_inputs) & ~fold.partial_inputs;
      if (Below(2) == 0) {
        fold.scalar_address = Place(scalar);
      } else {
        std::memcpy(&fold.scalar, scalar.data(), scalar.size());
      }
    }
    return fold;
  }

  CUfunction function_ = nullptr;
  CUdeviceptr device_ = 0;
  Bytes arena_;
  std::mt19937 random_;
};

TEST_F(FoldKernel, MatchesTheCpuForEveryTypeAndOperation) {
  for (size_t t = 0; t < kDataTypeNames.size(); ++t) {
    for (size_t o = 0; o < kReduceOpNames.size(); ++o) {
      const auto type = static_cast<DataType>(t);
      const auto op = static_cast<ReduceOp>(o);
      for (int trial = 0; trial < 12 && Supports(type, op); ++trial) {
        const Fold fold = RandomFold(type, op, trial);
        ASSERT_NO_FATAL_FAILURE(
            Check(fold, 1 + Below(3), trial == 1 ? kFoldThreads : 1 + Below(8)));
      }
    }
  }
}

TEST_F(FoldKernel, ConvertsEveryNarrowFloatAndEveryTie) {
  std::vector<uint16_t> patterns(1 << 16);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = i;
  // Each high half of a float32, with low halves on and beside the ties of float16 and bfloat16.
  std::vector<uint32_t> floats;
  for (const uint32_t high : patterns) {
    for (const uint32_t low : {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x8000, 0xffff}) {
      const uint32_t bits = high << 16 | low;
      floats.push_back(std::isnan(std::bit_cast<float>(bits)) ? 0x7fc00000 : bits);
    }
  }
  const auto place = [&](const auto& array) {
    const auto* bytes = reinterpret_cast<const std::byte*>(array.data());
    return Place(Bytes(bytes, bytes + array.size() * sizeof(array[0])));
  };
  for (const DataType type :
       {DataType::kFloat16, DataType::kBfloat16, DataType::kFloat8e4m3, DataType::kFloat8e5m2}) {
    for (const bool widen : {true, false}) {
      Fold fold = {.count = widen ? patterns.size() : floats.size(),
                   .partial_inputs = !widen,
                   .divisor = 1,
                   .partial_outputs = widen,
                   .num_inputs = 1,
                   .num_outputs = 1,
                   .type = type};
      fold.inputs[0] = widen ? place(patterns) : place(floats);
      fold.outputs[0] = Place(Bytes(fold.count * (widen ? 4 : SizeOf(type))));
      ASSERT_NO_FATAL_FAILURE(Check(fold, 2, kFoldThreads));
    }
  }
}

// What the mock cannot show. An operation with no rounding mode may be fused by the driver.
TEST(FoldImage, RoundsEachOperationAndKeepsSubnormals) {
  const std::string_view ptx = static_cast<const char*>(FoldKernelImage());
  for (const char* wanted : {".entry hccl_fold(", "mul.rn.f32", "div.rn.f32", "ld.global.v4"}) {
    EXPECT_NE(ptx.find(wanted), ptx.npos) << wanted;
  }
  for (const char* unwanted : {"fma.", "mul.f", "add.f", ".ftz", ".approx", "div.full", ".local"}) {
    EXPECT_EQ(ptx.find(unwanted), ptx.npos) << unwanted;
  }
}

}  // namespace
}  // namespace hccl::cuda
