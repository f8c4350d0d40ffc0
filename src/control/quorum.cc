#include "control/quorum.h"

#include <algorithm>

namespace hccl {

StatusOr<JointQuorum> CheckQuorum(std::span<const Vote> votes, bool one_gave_up,
                                  const JointQuorum& earlier) {
  int in_favour = 0;
  int against = earlier.absent;
  for (int rank = 0; rank < std::ssize(votes); ++rank) {
    in_favour += votes[rank] == Vote::kFor && !earlier.IsNewcomer(rank) ? 1 : 0;
    against += votes[rank] == Vote::kAgainst ? 1 : 0;
  }
  const auto lowest =
      std::find_if(votes.begin(), votes.end(), [](Vote vote) { return vote != Vote::kAbstained; });
  const bool wins_ties =
      !earlier.loses_ties && (one_gave_up || (lowest != votes.end() && *lowest == Vote::kFor));
  // Former spares need no quorum of their own if no other rank can still be running.
  const bool unopposed = against == 0 && lowest != votes.end();
  if (unopposed || in_favour > against || (in_favour == against && wins_ties)) {
    return JointQuorum{.absent = against, .loses_ties = against > 0 && !wins_ties};
  }
  return Error(hcclRemoteError,
               "there is no quorum: %d of the ranks could go on here, but %d %s silent, or %s, and "
               "may have gone on beyond a broken network%s; end this process, and restart the job "
               "if no other part of it goes on",
               in_favour, against, against == 1 ? "is" : "are", against == 1 ? "was" : "were",
               in_favour == against ? ", and they win the tie" : "");
}

}  // namespace hccl
