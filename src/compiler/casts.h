// Counts how often an algorithm quantizes a value. A cast is a quantization that can change it, so
// forwarding a value that has been quantized already is none.
#pragma once

#include <cstdint>

#include "algos/algorithm.h"

namespace hccl {

// Along the ways that the terms of a result take from their inputs.
struct Casts {
  static constexpr int64_t kOne = 64;

  int64_t most = 0;
  // In units of 1 / kOne. For independent terms of like size, the square of a sum's relative error
  // is that of one cast, times this.
  int64_t mean = 0;
};

// The call's options are resolved. Small networks have all their ways followed, and large ones a
// sample that is the same on all ranks. If a way is too long to follow, each rank counts as a cast.
Casts CountCasts(const Algorithm& algorithm, const Collective& call, const Fabric& fabric);

// The largest Casts::mean of an algorithm that the selector may choose.
int64_t AllowedCasts(WireFormat format, int ranks);

}  // namespace hccl
