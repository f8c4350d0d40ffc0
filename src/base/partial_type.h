// How a reduction holds a partial result: one that does not yet include every rank. The inputs and
// the result may be in range when a partial result is not, so the call's own type often will not
// do.
#pragma once

#include <bit>

#include "base/data_type.h"

namespace hccl {

struct PartialType {
  const char* name;
  size_t size;
};

// Whether a partial result can be held in the call's own type with no loss. Integer sums and
// products can, because they wrap back into range by the end.
constexpr bool HasExactPartials(DataType type, ReduceOp op) {
  return IsFloat(type) ? op == ReduceOp::kMin || op == ReduceOp::kMax : op != ReduceOp::kAvg;
}

constexpr PartialType PartialTypeOf(DataType type, ReduceOp op) {
  if (HasExactPartials(type, op)) return {Name(type), SizeOf(type)};
  if (!IsFloat(type)) {
    // Each has room for the sum of 2^19 ranks.
    if (SizeOf(type) == 1) return {"int32", 4};
    return SizeOf(type) == 8 ? PartialType{"int128", 16} : PartialType{"int64", 8};
  }
  // A product's exponent can grow with every rank, so it is held in an integer of its own.
  if (op == ReduceOp::kProd) {
    return SizeOf(type) == 8 ? PartialType{"float64+exponent", 16}
                             : PartialType{"float32+exponent", 8};
  }
  // A sum that is too large even for these is held in a NaN's payload: see kernels/overflow-inl.h.
  return SizeOf(type) == 8 ? PartialType{"float64", 8} : PartialType{"float32", 4};
}

// A sum over `ranks` is at most 2 to this power times its largest term.
constexpr int HeadroomBits(uint32_t ranks) { return std::bit_width(ranks - 1); }

}  // namespace hccl
