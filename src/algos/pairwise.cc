// Pairwise alltoall: in each round the ranks pair up and swap one block, so no rank is ever sent
// two messages at once.
#include "algos/catalog.h"

namespace hccl {
namespace pairwise {
namespace {

// Positions that add up to the round's number are partners. That pairs any number of ranks.
void AllToAll(Schedule& s, const Collective& /*call*/, const Group& group) {
  for (int round = 0; round < group.size(); ++round) {
    const int partner = group.At(round - group.me);
    if (partner == group.rank()) {
      s.Copy(s.Input(partner), s.Output(partner));
    } else {
      s.Send(partner, s.Input(partner));
      s.Receive(partner, s.Output(partner));
    }
  }
}

}  // namespace
}  // namespace pairwise

std::vector<Algorithm> PairwiseAlgorithms() {
  using namespace pairwise;
  return {{"pairwise", Kind::kAllToAll, AllToAll}, {"pairwise", Kind::kAllToAllV, AllToAll}};
}

}  // namespace hccl
