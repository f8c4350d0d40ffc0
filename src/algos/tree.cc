// Double binary tree allreduce. Each tree carries half of the data, and the leaves of one are the
// inner nodes of the other, so depth is logarithmic and no rank sends more than twice the data.
#include "algos/tree.h"

#include "algos/catalog.h"
#include "algos/phases.h"

namespace hccl {

void DivideForForwarding(Schedule& s, const Group& group, int parts) {
  const Fabric* fabric = group.fabric;
  const bool one_host = fabric == nullptr || (fabric->tiers()[0].is_host &&
                                              fabric->GroupAround(0, 0).size == group.size());
  s.Divide({.parts = parts, .pipelined = !one_host});
}

void ReduceUp(Schedule& s, const TreeNode& node, const Chunks& mine, const Chunks& result) {
  std::vector<Chunks> terms = {mine};
  for (const auto& [child, is_leaf] : node.children) {
    terms.push_back(s.Receive(child, is_leaf ? s.Temporary(mine) : s.Partial(mine)));
  }
  if (node.parent == kNoRank) {
    s.Reduce(terms, result);
  } else {
    s.Send(node.parent, node.children.empty() ? mine : s.Reduce(terms, s.Partial(mine)));
  }
}

void BroadcastDown(Schedule& s, const TreeNode& node, const Chunks& data) {
  if (node.parent != kNoRank) s.Receive(node.parent, data);
  for (auto child = node.children.rbegin(); child != node.children.rend(); ++child) {
    s.Send(child->rank, data);
  }
}

namespace tree {
namespace {

// Nodes are numbered 1 to n in order, and a node's height is its count of trailing zeros. So odd
// nodes are leaves, and turning the numbering by one place swaps leaves and inner nodes.
TreeNode InOrderTree(const Group& group, int turn) {
  const int n = group.size();
  const int me = group.Wrap(group.me - turn) + 1;
  const auto rank_of = [&](int node) { return group.At(node - 1 + turn); };
  const int bit = me & -me;

  TreeNode node;
  // The root is the largest power of two.
  if (me != bit || 2 * me <= n) {
    const bool is_left_child = (me & 2 * bit) == 0 && me + bit <= n;
    node.parent = rank_of(is_left_child ? me + bit : me - bit);
  }
  int right = bit / 2;
  while (me + right > n) right /= 2;
  if (right > 0) node.children.push_back({rank_of(me + right), right == 1});
  if (bit > 1) node.children.push_back({rank_of(me - bit / 2), bit == 2});
  return node;
}

// Up and down are separate subgraphs, so that later slices climb while earlier ones descend.
void AllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  DivideForForwarding(s, group, 2);
  for (int half = 0; half < 2; ++half) {
    const TreeNode node = InOrderTree(group, half);
    s.BeginSubgraph(half);
    ReduceUp(s, node, s.Input().Parts(half), s.Output().Parts(half));
    if (node.parent != kNoRank) s.BeginSubgraph(half);
    BroadcastDown(s, node, s.Output().Parts(half));
  }
}

}  // namespace
}  // namespace tree

std::vector<Algorithm> TreeAlgorithms() {
  using namespace tree;
  return {{"tree", Kind::kAllReduce, AllReduce}};
}

}  // namespace hccl
