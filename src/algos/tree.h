// One rank's place in a tree, and the two things that can be done on any tree.
#pragma once

#include <vector>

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

}  // namespace hccl
