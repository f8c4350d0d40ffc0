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

}  // namespace
}  // namespace bruck

std::vector<Algorithm> BruckAlgorithms() {
  using namespace bruck;
  return {{"bruck", Kind::kAllToAll, AllToAll}, {"bruck", Kind::kAllGather, AllGather}};
}

}  // namespace hccl
