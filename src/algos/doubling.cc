// Recursive doubling and halving-doubling: partners at distances 1, 2, 4, ... in a hypercube.
// Ranks beyond a power of two hand their input to a neighbour, and get the result back from it.
#include <bit>

#include "algos/catalog.h"
#include "algos/phases.h"

namespace hccl {
namespace doubling {
namespace {

// A power of two of a group's ranks. Its first `pairs` members stand for two ranks each.
struct Cube {
  const Group& group;
  int me = 0;
  int pairs = 0;

  int size() const { return group.size() - pairs; }
  int At(int member) const { return group.At(member + std::min(member, pairs)); }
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

int CubeSize(int ranks) { return static_cast<int>(std::bit_floor<unsigned>(ranks)); }

// The first positions pair up, and only the even one of each pair joins the cube.
void OnAnySize(Schedule& s, const Group& group, CubeAllReduce all_reduce) {
  const int paired = 2 * (group.size() - CubeSize(group.size()));
  const int neighbour = group.At(group.me ^ 1);
  if (group.me < paired && group.me % 2 == 1) {
    s.Send(neighbour, s.Input());
    s.Receive(neighbour, s.Output());
    return;
  }
  if (group.me < paired) {
    const Chunks sum = ReduceWithPartner(s, {group, group.me}, 1, s.Input(), s.Partial(s.Input()));
    all_reduce(s, {group, group.me / 2, paired / 2}, sum);
    s.Send(neighbour, s.Output());
  } else {
    all_reduce(s, {group, group.me - paired / 2, paired / 2}, s.Input());
  }
}

void DoublingAllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide({.repeats_reductions = true, .sends_results = CubeSize(group.size()) < group.size()});
  OnAnySize(s, group, Doubling);
}

// In chunks. A rank outside the cube sends all of them.
int WidestMessage(int ranks) { return CubeSize(ranks) / (ranks == CubeSize(ranks) ? 2 : 1); }

void HalvingDoublingAllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide(CubeSize(group.size()), WidestMessage(group.size()));
  OnAnySize(s, group, HalvingDoubling);
}

}  // namespace
}  // namespace doubling

std::vector<Algorithm> DoublingAlgorithms() {
  using namespace doubling;
  return {{"recursive-doubling", Kind::kAllReduce, DoublingAllReduce},
          {"recursive-doubling", Kind::kBarrier, DoublingAllReduce},
          {"halving-doubling", Kind::kAllReduce, HalvingDoublingAllReduce}};
}

}  // namespace hccl
