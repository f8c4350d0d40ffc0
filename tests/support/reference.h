// What reductions must yield, in plain scalar code that shares nothing with the kernels, and seeded
// data to try them on. It assumes the default floating-point mode.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/data_type.h"

namespace hccl::reference {

// An array of elements.
using Bytes = std::vector<std::byte>;

// Exact, but for 64-bit integers beyond 2^53.
double Decode(DataType type, const std::byte* element);
std::vector<double> Decode(DataType type, const Bytes& array);

// Floats round to nearest even; float8e4m3 saturates, and any NaN becomes the canonical one.
// Integers truncate and wrap, from a value that fits 64 bits.
void Encode(DataType type, double value, std::byte* element);
Bytes Encode(DataType type, const std::vector<double>& values);

// Random bits, mixed with zeros, subnormals, extremes, infinities, NaNs and values near 1.
Bytes AwkwardValues(DataType type, size_t count, uint64_t seed);

// The same values, with NaNs made canonical and the largest scaled down, so that no sum of 64
// overflows. A partial sum that does is stored with fewer bits, which Reduce does not model.
Bytes WithoutOverflow(DataType type, Bytes array);

// An array of small whole numbers for each rank. In any order, every partial result of `op` is
// exact in `type` itself. For kPreMulSum that needs one power of two as the scalar of all ranks.
std::vector<Bytes> ExactInputs(DataType type, ReduceOp op, int ranks, size_t count, uint64_t seed);

struct Scaling {
  // For kPreMulSum: one element for each rank. An empty one leaves that rank's input as it is.
  std::vector<Bytes> scalars;
  // For kAvg. 0 stands for the number of ranks.
  uint32_t divisor = 0;
};

// ((inputs[0] op inputs[1]) op inputs[2]) ..., with narrow floats in float32 and rounded once. Only
// the final result of an average, or of floats, can leave the range.
Bytes Reduce(DataType type, ReduceOp op, const std::vector<Bytes>& inputs,
             const Scaling& scaling = {});

}  // namespace hccl::reference
