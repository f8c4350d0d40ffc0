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

// The root's children that are no leaves: those at 2, 4, 8 and so on, with a rank behind them.
int64_t InnerChildren(int64_t n) { return n < 4 ? 0 : FloorLog2(n - 2); }

Cost BinomialCost(int64_t n, int64_t bytes) {
  return {FloorLog2(n), CeilLog2(n), CeilLog2(n) * bytes, CeilLog2(n) * bytes,
          InnerChildren(n) * bytes};
}

Traffic BinomialTraffic(Meter& meter) {
  const int root = meter.order()[0];
  const auto parent_of = [&](const Group& group) { return BinomialTree(group, root).parent; };
  const int64_t inner = InnerChildren(meter.ranks());
  const Phase phase = AlongTree(meter, parent_of).Of({CeilLog2(meter.ranks()) - inner, inner, 0});
  return {.division = {.pipelined = true}, .strands = {{phase}}, .flow = Flow::kForward};
}

}  // namespace
}  // namespace binomial

std::vector<Algorithm> BinomialAlgorithms() {
  using namespace binomial;
  return {{"binomial", Kind::kBroadcast, Broadcast, BinomialCost, BinomialTraffic},
          {"binomial", Kind::kReduce, Reduce, BinomialCost, BinomialTraffic}};
}

}  // namespace hccl
