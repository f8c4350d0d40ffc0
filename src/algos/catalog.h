// Each family of algorithms lives in one file, and lists itself through a function named here.
#pragma once

#include <vector>

#include "algos/algorithm.h"

namespace hccl {

// Among algorithms of equal cost, the selector takes the first.
#define HCCL_ALGORITHM_FAMILIES(X) \
  X(DirectAlgorithms)              \
  X(OneShotAlgorithms)             \
  X(RingAlgorithms)                \
  X(DoublingAlgorithms)            \
  X(TreeAlgorithms)                \
  X(BinomialAlgorithms)            \
  X(BruckAlgorithms)               \
  X(PairwiseAlgorithms)            \
  X(HierarchicalAlgorithms)        \
  X(HierarchicalBlockAlgorithms)   \
  X(TorusAlgorithms)

#define HCCL_DECLARE_FAMILY(family) std::vector<Algorithm> family();
HCCL_ALGORITHM_FAMILIES(HCCL_DECLARE_FAMILY)
#undef HCCL_DECLARE_FAMILY

// For Algorithm::folds_in_rank_order.
inline constexpr bool kFoldsInRankOrder = true;

}  // namespace hccl
