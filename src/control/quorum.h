// Decides whether some ranks may replace their communicator without the rest.
//
// The rule: the ranks that go on must outnumber those that might go on without them. Those are all
// the other ranks, except any whose end was witnessed (see control/lease.h) and any that has agreed
// to be excluded. Spares do not count. In a tie, the side with the lowest rank wins, unless a rank
// of the other side is known to have given up.
//
// Why two sides cannot both go on: each counts the other in full, since a rank that goes on is
// never witnessed to end by those that it left behind, and has not agreed to be excluded. So each
// would have to be at least as large as the other. If they are equal, neither has counted a third
// rank, so they agree on which is the lowest, and no rank of either has given up.
//
// That assumes that no rank is on both sides, but in a partly broken network a rank may answer two
// leaders. It joins only one of their communicators, and the other cannot start. So until a
// communicator has started, its ranks also need a quorum of the one before it, as in Raft's joint
// consensus.
#pragma once

#include <span>

#include "base/status.h"
#include "control/peers.h"

namespace hccl {

enum class Vote : uint8_t {
  kFor,
  kAgainst,    // It is left out, and might go on with others.
  kAbstained,  // It has ended or is excluded, and cannot have gone on.
};

// `votes` are by rank, and `earlier` is empty if the communicator has started. On success, it
// returns what the next communicator is bound by until it starts. Its `newcomers` are the caller's
// to fill.
StatusOr<JointQuorum> CheckQuorum(std::span<const Vote> votes, bool one_gave_up,
                                  const JointQuorum& earlier);

}  // namespace hccl
