// Vectorised reductions, chosen for the CPU at run time. All instruction sets give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/copy_method.h"
#include "base/data_type.h"

namespace hccl {

// outputs[j][i] = ((inputs[0][i] op inputs[1][i]) op inputs[2][i]) ... / divisor.
//
// Pointers are aligned to their element. An output may be the very same array as an input or lie
// apart from all; it never overlaps one in part. Masks have a bit for each input.
//
// Results do not depend on the thread's floating-point mode. They round to nearest even, and every
// NaN comes out as the type's positive quiet NaN. float8e4m3 has no infinity, and saturates.
struct Reduction {
  const std::byte* const* inputs = nullptr;
  std::byte* const* outputs = nullptr;
  size_t count = 0;
  int num_inputs = 0;   // 1 to 16.
  int num_outputs = 0;  // 1 or 2.
  // These hold PartialTypeOf(type, op) in place of the type, as do the outputs if the flag is set.
  uint32_t partial_inputs = 0;
  // For kPreMulSum: these are first multiplied by `*scalar`, which has the kernel's type.
  uint32_t scaled_inputs = 0;
  const std::byte* scalar = nullptr;
  // For the final result of kAvg, and otherwise 1. Integers truncate toward zero.
  uint32_t divisor = 1;
  // Terms in the whole reduction, which bounds how large a partial sum can be.
  uint32_t ranks = 16;
  bool partial_outputs = false;
  // The first output may bypass the cache. It is still ordered before later stores.
  bool stream = false;
};

using ReduceKernel = void (*)(const Reduction&);

// The type and the operation must satisfy Supports(). The kernel serves the reductions that differ
// from `form` only in their addresses and count. Without a form, it serves all.
ReduceKernel FindReduceKernel(DataType type, ReduceOp op, const Reduction& form = {});

// Its stores are ordered before later ones, by every method.
void Copy(CopyMethod method, std::byte* destination, const std::byte* source, size_t bytes);

// The instruction set in use, such as "AVX2".
std::string KernelInstructionSet();

}  // namespace hccl
