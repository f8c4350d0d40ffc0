#include "control/membership.h"

#include <gmock/gmock.h>

namespace hccl {
namespace {

// What the leader of a recovery has heard.
class Arranging : public testing::Test {
 protected:
  void Begin(int ranks, int leader) {
    peers_ = {.rank = leader};
    for (int rank = 0; rank < ranks; ++rank) {
      peers_.contacts.push_back({.rank = rank});
      peers_.places.push_back(rank);
    }
    reconfiguration_ = {.way = Reconfiguration::Way::kRecover, .ranks = ranks, .timeout_ms = 5000};
    answers_.assign(ranks, {});
  }

  void Call(int rank, const Evidence& evidence) {
    const JoinRequest request = {.reconfiguration = reconfiguration_, .evidence = evidence};
    answers_[rank] = {rank, Answer::State::kPresent, Pack(request)};
  }

  std::optional<Membership> After(int seconds) const {
    return DecideMembership(reconfiguration_, answers_, peers_, std::chrono::seconds(seconds));
  }

  std::vector<int> RanksThatGoOn() const {
    const Membership membership = After(60).value();
    std::vector<int> ranks;
    ranks.reserve(membership.members.size());
    for (const MemberInfo& each : membership.members) ranks.push_back(each.place);
    return ranks;
  }

  Peers peers_;
  Reconfiguration reconfiguration_;
  Answers answers_;
};

TEST_F(Arranging, TheFifthEarlyFailureInARowDropsTheSuspect) {
  for (const int ranks : {2, 3}) {
    for (int suspect = 0; suspect < ranks; ++suspect) {
      SCOPED_TRACE(testing::Message() << "rank " << suspect << " of " << ranks);
      Begin(ranks, /*leader=*/0);
      peers_.futile_recoveries = 4;
      std::vector<int> others;
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_FALSE(After(0).has_value());
        // The rank at fault has only its own error, and no diagnosis.
        Call(rank, {.early_failure = "a fault", .suspect = rank == suspect ? -1 : suspect});
        if (rank != suspect) others.push_back(rank);
      }
      EXPECT_EQ(RanksThatGoOn(), others);
      EXPECT_EQ(After(60).value().futile_recoveries, 0);

      peers_.futile_recoveries = 3;
      EXPECT_THAT(RanksThatGoOn(), testing::SizeIs(ranks));
      EXPECT_EQ(After(60).value().futile_recoveries, 4);
    }
  }
}

TEST_F(Arranging, TheFifthEarlyFailureIsNoReasonToEndIfARankDoesNotCall) {
  Begin(3, /*leader=*/0);
  peers_.futile_recoveries = 4;
  for (const int rank : {0, 1}) Call(rank, {.early_failure = "a timeout"});
  EXPECT_THAT(RanksThatGoOn(), testing::ElementsAre(0, 1));
}

// Ranks 0 and 1 are silent. If they have witnessed the end of rank 4 too, they win the tie.
TEST_F(Arranging, ATieIsWonOnlyByFencingARankOfTheOtherSide) {
  Begin(5, /*leader=*/2);
  Call(2, {});
  Call(3, {.witnessed = {4}, .fenced = {4}});
  EXPECT_THAT(RanksThatGoOn(), testing::IsEmpty());
  Call(3, {.witnessed = {4}, .fenced = {0}});
  EXPECT_THAT(RanksThatGoOn(), testing::ElementsAre(2, 3));
}

}  // namespace
}  // namespace hccl
