#include "control/quorum.h"

#include <gtest/gtest.h>

namespace hccl {
namespace {

// Each rank is on side 0 or 1, or has died, which either side, both or neither have witnessed.
constexpr int kFates = 6;

std::vector<Vote> VotesOn(int side, int ranks, int fates) {
  std::vector<Vote> votes;
  for (int rank = 0; rank < ranks; ++rank, fates /= kFates) {
    const int end_reason = fates % kFates;
    const bool witnessed = end_reason >= 2 && ((end_reason - 2) >> side & 1) != 0;
    votes.push_back(end_reason == side ? Vote::kFor
                    : witnessed        ? Vote::kAbstained
                                       : Vote::kAgainst);
  }
  return votes;
}

TEST(Quorum, IsNeverOnBothSidesAndOnOneIfTheyKnowOfTheSameDeaths) {
  for (int ranks = 1, cases = kFates; ranks <= 6; ++ranks, cases *= kFates) {
    for (int fates = 0; fates < cases; ++fates) {
      const std::vector<Vote> near = VotesOn(0, ranks, fates);
      const std::vector<Vote> far = VotesOn(1, ranks, fates);
      const auto count = [](const std::vector<Vote>& votes, Vote vote) {
        return std::count(votes.begin(), votes.end(), vote);
      };
      const int going_on = static_cast<int>(CheckQuorum(near, false, {}).ok()) +
                           static_cast<int>(CheckQuorum(far, false, {}).ok());
      const bool all_deaths_are_witnessed = count(near, Vote::kAgainst) == count(far, Vote::kFor) &&
                                            count(far, Vote::kAgainst) == count(near, Vote::kFor);
      ASSERT_LE(going_on, 1) << ranks << " ranks, case " << fates;
      if (all_deaths_are_witnessed && count(near, Vote::kAbstained) < ranks) {
        ASSERT_EQ(going_on, 1) << ranks << " ranks, case " << fates;
      }
    }
  }
}

// Of five ranks, rank 2 has answered the leaders of both sides, and then joined the other.
TEST(Quorum, OfACommunicatorThatNeverStartedMustAlsoHoldInItsParent) {
  constexpr Vote kFor = Vote::kFor;
  constexpr Vote kAgainst = Vote::kAgainst;
  const JointQuorum joint =
      CheckQuorum(std::vector{kFor, kFor, kFor, kAgainst, kAgainst}, false, {}).value();
  const std::vector votes = {kFor, kFor, kAgainst};
  EXPECT_FALSE(CheckQuorum(votes, false, joint).ok());
  EXPECT_TRUE(CheckQuorum(votes, false, {}).ok());

  // Spares do not make up for it.
  const std::vector filled = {kFor, kFor, kAgainst, kFor, kFor};
  EXPECT_FALSE(CheckQuorum(filled, false, {.absent = joint.absent, .newcomers = {3, 4}}).ok());
}

}  // namespace
}  // namespace hccl
