// Broadcast and reduce on a binomial tree: the ranks that have the data double in each round.
#include "algos/catalog.h"
#include "algos/phases.h"
#include "algos/tree.h"

namespace hccl {
namespace binomial {
namespace {

// Counted from the root, a node's parent is the node without its lowest set bit.
TreeNode BinomialTree(const Group& group, int root) {
  const int origin = group.PositionOf(root);
  const int me = group.Wrap(group.me - origin);
  TreeNode node;
  if (me != 0) node.parent = group.At(origin + (me & (me - 1)));
  for (int bit = 1; (me & bit) == 0 && me + bit < group.size(); bit *= 2) {
    node.children.push_back(
        {group.At(origin + me + bit), bit == 1 || me + bit + 1 == group.size()});
  }
  return node;
}

void Broadcast(Schedule& s, const Collective& call, const Group& group) {
  DivideForForwarding(s, group);
  if (group.rank() == call.root) s.Copy(s.Input(), s.Output());
  BroadcastDown(s, BinomialTree(group, call.root), s.Output());
}

void Reduce(Schedule& s, const Collective& call, const Group& group) {
  DivideForForwarding(s, group);
  ReduceUp(s, BinomialTree(group, call.root), s.Input(), s.Output());
}

}  // namespace
}  // namespace binomial

std::vector<Algorithm> BinomialAlgorithms() {
  using namespace binomial;
  return {{"binomial", Kind::kBroadcast, Broadcast}, {"binomial", Kind::kReduce, Reduce}};
}

}  // namespace hccl
