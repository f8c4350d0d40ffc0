// Runs a WireReduction as a few simple loops over each tile of float32, which stays in the L1
// cache. The loops are compiled for each instruction set, and the driver only once.
#pragma once

#include <cstddef>
#include <cstdint>

#include "offload/kernels/wire.h"

namespace hccl {

// The most values that a loop is given. Their number is always a multiple of kWireGroup.
inline constexpr size_t kWireTile = 1024;

// The loops for one way to hold values in memory: a wire format, or an array of a type.
struct TileLoops {
  size_t group_bytes;
  // A finite value stays finite.
  void (*encode)(const float* values, size_t count, std::byte* to);
  void (*decode)(const std::byte* from, size_t count, float* values);
  // `sums` may be `terms`.
  void (*decode_and_add)(const std::byte* from, size_t count, const float* terms, float* sums);
};

struct TypeLoops : TileLoops {
  // In these, a value that is too large for the type becomes infinite.
  void (*store)(const float* values, size_t count, std::byte* to);
  void (*round)(const float* values, size_t count, float* rounded);
};

struct WireLoops {
  const TileLoops& format;
  const TypeLoops& type;
  const TypeLoops& float32;
  void (*multiply)(const float* values, size_t count, float factor, float* products);
  void (*divide)(const float* values, size_t count, uint32_t divisor, float* quotients);
};

void RunWireReduction(const WireLoops& loops, const WireReduction& r);

}  // namespace hccl
