// Recursive doubling and halving-doubling: partners at distances 1, 2, 4, ... in a hypercube.
// Ranks beyond a power of two hand their input to a neighbour, and get the result back from it.
#include "algos/catalog.h"
#include "algos/phases.h"

namespace hccl {
namespace doubling {
namespace {

// A group whose size is a power of two. Its first `pairs` members stand for two ranks each.
struct Cube : Group {
  int pairs = 0;
};

// Reduces `mine` over a cube, into the output.
using CubeAllReduce = void (*)(Schedule& s, const Cube& cube, Chunks mine);

// The lower position goes first, so that both partners compute the same expression.
Chunks ReduceWithPartner(Schedule& s, const Cube& cube, int distance, const Chunks& mine,
                         const Chunks& into) {
  const int partner = cube.me ^ distance;
  const int ranks = partner < cube.pairs ? 2 * distance : distance;
  const Chunks theirs = s.Receive(cube.At(partner), s.Reduction(mine, ranks));
  return (cube.me & distance) == 0 ? s.Reduce(mine, theirs, into) : s.Reduce(theirs, mine, into);
}

void Doubling(Schedule& s, const Cube& cube, Chunks sum) {
  for (int distance = 1; distance < cube.size(); distance *= 2) {
    s.Send(cube.At(cube.me ^ distance), sum);
    const bool last = 2 * distance == cube.size();
    sum = ReduceWithPartner(s, cube, distance, sum, last ? s.Output() : s.Partial(sum));
  }
  s.Copy(sum, s.Output());
}

// The largest messages go to the nearest partner.
void HalvingDoubling(Schedule& s, const Cube& cube, Chunks sum) {
  for (int distance = 1; distance < cube.size(); distance *= 2) {
    const int half = sum.parts / 2;
    const int kept_from = (cube.me & distance) == 0 ? 0 : half;
    const Chunks kept = sum.Parts(kept_from, half);
    s.Send(cube.At(cube.me ^ distance), sum.Parts(half - kept_from, half));
    sum = ReduceWithPartner(s, cube, distance, kept,
                            half == 1 ? s.Output().Parts(kept.part) : s.Partial(kept));
  }
  Chunks known = s.Copy(sum, s.Output().Parts(sum.part));
  for (int distance = cube.size() / 2; distance >= 1; distance /= 2) {
    const int partner = cube.At(cube.me ^ distance);
    s.Send(partner, known);
    s.Receive(partner, s.Output().Parts(known.part ^ known.parts, known.parts));
    known = s.Output().Parts(known.part & ~known.parts, 2 * known.parts);
  }
}

int CubeSize(int64_t ranks) { return 1 << FloorLog2(ranks); }

// The first positions pair up, and only the even one of each pair joins the cube.
void OnAnySize(Schedule& s, const Group& group, CubeAllReduce all_reduce) {
  const int paired = 2 * (group.size() - CubeSize(group.size()));
  const int neighbour = group.At(group.me ^ 1);
  if (group.me < paired && group.me % 2 == 1) {
    s.Send(neighbour, s.Input());
    s.Receive(neighbour, s.Output());
    return;
  }
  std::vector<int> members;
  for (int i = 0; i < group.size(); i += i < paired ? 2 : 1) members.push_back(group.At(i));
  if (group.me < paired) {
    const Chunks sum = ReduceWithPartner(s, {group}, 1, s.Input(), s.Partial(s.Input()));
    all_reduce(s, {{members, group.me / 2}, paired / 2}, sum);
    s.Send(neighbour, s.Output());
  } else {
    all_reduce(s, {{members, group.me - paired / 2}, paired / 2}, s.Input());
  }
}

void DoublingAllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  OnAnySize(s, group, Doubling);
}

// In chunks. A rank outside the cube sends all of them.
int WidestMessage(int64_t ranks) { return CubeSize(ranks) / (ranks == CubeSize(ranks) ? 2 : 1); }

void HalvingDoublingAllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide(CubeSize(group.size()), WidestMessage(group.size()));
  OnAnySize(s, group, HalvingDoubling);
}

// A member that stands for a pair sends partial results from the start.
Cost WithPairs(int64_t n, int64_t bytes, const Cost& cube) {
  if (n == CubeSize(n)) return cube;
  return {cube.rounds + 2, cube.messages + 1, cube.bytes + bytes, cube.reduced_bytes + bytes,
          cube.reduced_bytes};
}

Cost DoublingCost(int64_t n, int64_t bytes) {
  const int64_t rounds = FloorLog2(n);
  return WithPairs(n, bytes,
                   {rounds, rounds, rounds * bytes, rounds * bytes, (rounds - 1) * bytes});
}

Cost HalvingDoublingCost(int64_t n, int64_t bytes) {
  const int64_t halved = bytes - bytes / CubeSize(n);
  Cost cost = WithPairs(
      n, bytes, {2 * FloorLog2(n), 2 * FloorLog2(n), 2 * halved, halved, halved - bytes / 2});
  cost.widest = WidestMessage(n);
  return cost;
}

template <bool kHalves>
Traffic CubeTraffic(Meter& meter) {
  const std::span<const int> order = meter.order();
  const int cube = CubeSize(meter.ranks());
  const int pairs = meter.ranks() - cube;
  const int parts = kHalves ? cube : 1;
  const auto member = [&](int i) { return order[i + std::min(i, pairs)]; };
  std::vector<Phase> phases;
  for (int i = 0; i < pairs; ++i) meter.Add(order[2 * i + 1], member(i), parts);
  if (pairs > 0) phases.push_back(meter.Take());
  for (int distance = 1; distance < cube; distance *= 2) {
    for (int i = 0; i < cube; ++i) {
      meter.Add(member(i), member(i ^ distance), kHalves ? cube / distance / 2 : 1);
    }
    phases.push_back(phases.empty() ? meter.Take() : meter.Take().Of(kAllPartials));
    phases.back().unfused = kHalves;
  }
  const std::vector<Phase> back = ResultsBack(phases);
  phases.insert(phases.end(), kHalves ? back.begin() : back.end() - (pairs > 0 ? 1 : 0),
                back.end());
  return {.division = {parts, kHalves ? WidestMessage(meter.ranks()) : 1}, .strands = {phases}};
}

}  // namespace
}  // namespace doubling

std::vector<Algorithm> DoublingAlgorithms() {
  using namespace doubling;
  return {
      {"recursive-doubling", Kind::kAllReduce, DoublingAllReduce, DoublingCost, CubeTraffic<false>},
      {"recursive-doubling", Kind::kBarrier, DoublingAllReduce, DoublingCost, CubeTraffic<false>},
      {"halving-doubling", Kind::kAllReduce, HalvingDoublingAllReduce, HalvingDoublingCost,
       CubeTraffic<true>}};
}

}  // namespace hccl
