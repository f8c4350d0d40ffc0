// Rings: each rank talks to its two neighbours only, and sends the least possible bytes.
// "biring" runs half of the data each way around.
#include "algos/catalog.h"
#include "algos/phases.h"

namespace hccl {

void RingReduceScatter(Schedule& s, const Group& ring, ChunksOf input, const Chunks& result) {
  const int next = ring.At(ring.me + 1);
  const int previous = ring.At(ring.me - 1);
  Chunks sum = input(previous);
  for (int step = 2; step <= ring.size(); ++step) {
    s.Send(next, sum);
    const Chunks mine = input(ring.At(ring.me - step));
    const Chunks theirs = s.Receive(previous, step == 2 ? s.Temporary(mine) : s.Partial(mine));
    sum = s.Reduce(theirs, mine, step == ring.size() ? result : s.Partial(mine));
  }
  s.Copy(sum, result);
}

void RingAllGather(Schedule& s, const Group& ring, const Chunks& mine, ChunksOf output) {
  Chunks latest = s.Copy(mine, output(ring.rank()));
  for (int step = 1; step < ring.size(); ++step) {
    s.Send(ring.At(ring.me + 1), latest);
    latest = s.Receive(ring.At(ring.me - 1), output(ring.At(ring.me - step)));
  }
}

namespace ring {
namespace {

// Calls run(ring, way) in a subgraph of its own for each way around.
void EachWay(Schedule& s, const Group& group, int ways,
             absl::FunctionRef<void(const Group&, int)> run) {
  run(group, 0);
  if (ways == 1) return;
  const std::vector<int> reversed(group.ranks.rbegin(), group.ranks.rend());
  s.BeginSubgraph(1);
  run({reversed, group.size() - 1 - group.me}, 1);
}

template <int kWays>
void AllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide(kWays * group.size());
  EachWay(s, group, kWays, [&](const Group& ring, int way) {
    const auto input = [&](int rank) { return s.Input().Parts(way * ring.size() + rank); };
    const auto output = [&](int rank) { return s.Output().Parts(way * ring.size() + rank); };
    RingReduceScatter(s, ring, input, output(ring.rank()));
    RingAllGather(s, ring, output(ring.rank()), output);
  });
}

template <int kWays>
void ReduceScatter(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide(kWays);
  EachWay(s, group, kWays, [&](const Group& ring, int way) {
    const auto input = [&](int rank) { return s.Input(rank).Parts(way); };
    RingReduceScatter(s, ring, input, s.Output().Parts(way));
  });
}

template <int kWays>
void AllGather(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide(kWays);
  EachWay(s, group, kWays, [&](const Group& ring, int way) {
    const auto output = [&](int rank) { return s.Output(rank).Parts(way); };
    RingAllGather(s, ring, s.Input().Parts(way), output);
  });
}

// A chain that starts at the root.
void Broadcast(Schedule& s, const Collective& call, const Group& ring) {
  DivideForForwarding(s, ring);
  const Chunks data = ring.rank() == call.root ? s.Copy(s.Input(), s.Output())
                                               : s.Receive(ring.At(ring.me - 1), s.Output());
  if (ring.At(ring.me + 1) != call.root) s.Send(ring.At(ring.me + 1), data);
}

// A chain that ends at the root.
void Reduce(Schedule& s, const Collective& call, const Group& ring) {
  DivideForForwarding(s, ring);
  const bool is_root = ring.rank() == call.root;
  Chunks sum = s.Input();
  if (const int earlier = ring.Wrap(ring.me - ring.PositionOf(call.root) - 1); earlier > 0) {
    const Chunks theirs = s.Receive(ring.At(ring.me - 1), s.Reduction(sum, earlier));
    sum = s.Reduce(theirs, sum, is_root ? s.Output() : s.Partial(sum));
  }
  if (is_root) {
    s.Copy(sum, s.Output());
  } else {
    s.Send(ring.At(ring.me + 1), sum);
  }
}

}  // namespace
}  // namespace ring

std::vector<Algorithm> RingAlgorithms() {
  using namespace ring;
  return {{"ring", Kind::kAllReduce, AllReduce<1>},
          {"ring", Kind::kReduceScatter, ReduceScatter<1>},
          {"ring", Kind::kAllGather, AllGather<1>},
          {"ring", Kind::kBroadcast, Broadcast},
          {"ring", Kind::kReduce, Reduce},
          {"biring", Kind::kAllReduce, AllReduce<2>},
          {"biring", Kind::kReduceScatter, ReduceScatter<2>},
          {"biring", Kind::kAllGather, AllGather<2>}};
}

}  // namespace hccl
