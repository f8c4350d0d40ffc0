// What an algorithm is, and the list of all of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "algos/names.h"
#include "ir/collective.h"
#include "ir/schedule.h"
#include "topology/fabric.h"

namespace hccl {

// Ranks in an order that keeps neighbours close, and this rank's position among them.
struct Group {
  std::span<const int> ranks;
  int me = 0;
  // The network, if the group is a whole communicator in its fabric's order. Algorithms that follow
  // a network take one switch without it.
  const Fabric* fabric = nullptr;

  int size() const { return static_cast<int>(ranks.size()); }
  int rank() const { return ranks[me]; }
  // A position, wrapped around.
  int Wrap(int position) const {
    return position >= 0 && position < size() ? position : (position % size() + size()) % size();
  }
  int At(int position) const { return ranks[Wrap(position)]; }
  int PositionOf(int rank) const {
    return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  }
};

// The networks on which an algorithm is worth considering. It is right on any.
enum class Suits : uint8_t { kAny, kTiers, kGrids };

// Its cost is derived from the schedules that it builds.
struct Algorithm {
  const char* name;
  Kind kind;
  void (*build)(Schedule& schedule, const Collective& call, const Group& group);
  // Each element is reduced on one rank, from the raw inputs in rank order. So it is reproducible,
  // and no partial results are sent.
  bool folds_in_rank_order = false;
  Suits suits = Suits::kAny;
};

bool IsSuited(const Algorithm& algorithm, const Fabric& fabric);

// Every pair of algorithm and collective.
const std::vector<Algorithm>& Algorithms();

}  // namespace hccl
