// One rank's place in a tree, and the two things that can be done on any tree.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "algos/algorithm.h"

namespace hccl {

struct TreeNode {
  struct Child {
    int rank;
    bool is_leaf;
  };

  int parent = kNoRank;
  std::vector<Child> children;  // The smallest subtree first.
};

// At the root, `result` becomes the reduction of everyone's `mine`.
void ReduceUp(Schedule& s, const TreeNode& node, const Chunks& mine, const Chunks& result);
// Everyone's `data` becomes the root's.
void BroadcastDown(Schedule& s, const TreeNode& node, const Chunks& data);

// One chunk from the root to all the leaves, or the other way. The meter keeps its load, so that of
// several trees adds up.
Phase AlongTree(Meter& meter, absl::FunctionRef<int(const Group& group)> parent_of,
                bool upwards = false);

}  // namespace hccl
