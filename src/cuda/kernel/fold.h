// The peer path's one kernel, as the host sees it. It reads, folds, writes and ends: it never
// waits.
#pragma once

#include <cstdint>

#include "base/data_type.h"

namespace hccl::cuda {

// The kernel's only parameter. It means what a Reduction means, and gives the same bits.
// Its only partial operands are the premultiplied inputs of single ranks.
struct Fold {
  static constexpr int kMostOperands = 16;

  const void* inputs[kMostOperands];
  void* outputs[kMostOperands];
  uint64_t count;
  const void* scalar_address;  // Device memory, or null if `scalar` holds the value.
  uint64_t scalar;
  uint32_t partial_inputs;
  uint32_t scaled_inputs;
  uint32_t divisor;
  uint8_t headroom_bits;  // HeadroomBits of the number of ranks.
  bool partial_outputs;
  uint8_t num_inputs;
  uint8_t num_outputs;
  DataType type;
  ReduceOp op;
};

// Any grid of one dimension covers the elements.
inline constexpr char kFoldKernelName[] = "hccl_fold";
inline constexpr unsigned kFoldThreads = 512;

// What cuModuleLoadData takes. Null if hccl was built without nvcc.
const void* FoldKernelImage();

}  // namespace hccl::cuda
