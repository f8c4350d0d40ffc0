// Bruck's alltoall and allgather: a logarithmic number of messages, each of many blocks. They count
// in ranks and not in positions, so that runs of blocks stay contiguous.
#include "algos/catalog.h"

namespace hccl {
namespace bruck {
namespace {

// The block for the rank `distance` ahead makes one hop for each set bit of the distance.
void AllToAll(Schedule& s, const Collective& /*call*/, const Group& group) {
  const int n = group.size();
  const int me = group.rank();
  s.Divide(1, n / 2);
  std::vector<Chunks> held(n);
  for (int distance = 0; distance < n; ++distance) held[distance] = s.Input((me + distance) % n);

  for (int hop = 1; hop < n; hop *= 2) {
    std::vector<int> moving;
    for (int distance = hop; distance < n; distance = (distance + 1) | hop) {
      moving.push_back(distance);
    }
    const int count = static_cast<int>(moving.size());
    const Chunks parcel = s.Temporary(s.Input().Blocks(0, count));
    for (int i = 0; i < count; ++i) s.Copy(held[moving[i]], parcel.Blocks(i));
    s.Send((me + hop) % n, parcel);
    const Chunks arrived = s.Receive((me - hop + n) % n, s.Temporary(parcel));
    for (int i = 0; i < count; ++i) held[moving[i]] = arrived.Blocks(i);
  }
  for (int distance = 0; distance < n; ++distance) {
    s.Copy(held[distance], s.Output((me - distance + n) % n));
  }
}

// The run of blocks that a rank knows, from its own onwards, doubles in each round.
void AllGather(Schedule& s, const Collective& /*call*/, const Group& group) {
  const int n = group.size();
  const int me = group.rank();
  s.Divide(1, n / 2);
  const Chunks run = s.Temporary(s.Output().Blocks(0, n));
  s.Copy(s.Input(), run.Blocks(0));
  for (int known = 1; known < n; known *= 2) {
    const int count = std::min(known, n - known);
    s.Send((me - known + n) % n, run.Blocks(0, count));
    s.Receive((me + known) % n, run.Blocks(known, count));
  }
  s.Copy(run.Blocks(0, n - me), s.Output().Blocks(me, n - me));
  if (me > 0) s.Copy(run.Blocks(n - me, me), s.Output().Blocks(0, me));
}

// How many distances below n have the bit `hop` set.
int64_t BlocksMaking(int64_t hop, int64_t n) {
  return n / (2 * hop) * hop + std::max<int64_t>(n % (2 * hop) - hop, 0);
}

int64_t BlockHops(int64_t n) {
  int64_t hops = 0;
  for (int64_t hop = 1; hop < n; hop *= 2) hops += BlocksMaking(hop, n);
  return hops;
}

Cost AllToAllCost(int64_t n, int64_t bytes) {
  return {CeilLog2(n), CeilLog2(n), BlockHops(n) * bytes, 0, 0, (BlockHops(n) + n - 1) * bytes,
          n / 2};
}

Cost AllGatherCost(int64_t n, int64_t bytes) {
  return {CeilLog2(n), CeilLog2(n), (n - 1) * bytes, 0, 0, n * bytes, n / 2};
}

template <Kind kKind>
Traffic BruckTraffic(Meter& meter) {
  const int n = meter.ranks();
  std::vector<Phase> rounds;
  for (int hop = 1; hop < n; hop *= 2) {
    const int64_t blocks =
        kKind == Kind::kAllGather ? std::min(hop, n - hop) : BlocksMaking(hop, n);
    for (int rank = 0; rank < n; ++rank) meter.Add(rank, (rank + hop) % n, blocks);
    rounds.push_back(meter.Take());
    rounds.back().unfused = true;
  }
  return {.division = {1, n / 2}, .strands = {rounds}};
}

}  // namespace
}  // namespace bruck

std::vector<Algorithm> BruckAlgorithms() {
  using namespace bruck;
  return {{"bruck", Kind::kAllToAll, AllToAll, AllToAllCost, BruckTraffic<Kind::kAllToAll>},
          {"bruck", Kind::kAllGather, AllGather, AllGatherCost, BruckTraffic<Kind::kAllGather>}};
}

}  // namespace hccl
