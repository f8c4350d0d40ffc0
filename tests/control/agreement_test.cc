// Runs the agreement protocol alone, on a fake clock, with seeded message orders and deaths.
#include "control/agreement.h"

#include "control/mock_network.h"
#include "gtest/gtest.h"

namespace hccl {
namespace {

using std::chrono::milliseconds;

constexpr std::chrono::seconds kTimeToAgree{60};
constexpr uint32_t kSeeds = 750;

// Ranks that agree on the list of live ranks. An outcome also names its leader and the time, so no
// two decisions are alike by chance.
class Group {
 public:
  Group(int ranks, uint32_t seed, milliseconds longest_delay)
      : network_(ranks, seed, longest_delay), ranks_(ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      contacts_.push_back(MockNetwork::ContactOf(rank));
      ranks_[rank].number = rank;
      ranks_[rank].agreement = std::make_shared<Agreement>(network_.loop(rank), Topic{},
                                                           ranks_[rank].number, OptionsOf(rank));
      network_.Listen(rank, [this, rank](const Connection::Ptr& connection, Message& message) {
        const BallotMessage ballot = Unpack<BallotMessage>(message.body).value();
        Agreement& agreement = *ranks_[rank].agreement;
        if (message.type == MessageType::kPrepare) return agreement.OnPrepare(connection, ballot);
        agreement.OnLeaderRequest(connection, ballot);
      });
    }
  }

  void StartAllWithin(milliseconds period) {
    for (Rank& rank : ranks_) {
      network_.After(RandomTime(period), [&rank] {
        if (rank.agreement != nullptr) rank.agreement->Start("question");
      });
    }
  }

  // Low ranks die more often, since they lead and relay.
  void KillWithin(milliseconds period, int count) {
    for (int i = 0; i < count; ++i) {
      const auto rank = static_cast<int>(network_.Random(1 + network_.Random(std::ssize(ranks_))));
      network_.After(RandomTime(period), [this, rank] { Kill(rank); });
    }
  }

  // The next `count` leaders die just after they decide, so their outcomes reach only some ranks.
  void KillDecidingLeaders(int count) { leaders_to_kill_ = count; }

  testing::AssertionResult SurvivorsAgree() {
    while (network_.now() < kTimeToAgree && network_.RunNextEvent()) {
    }
    std::set<std::string> outcomes;
    for (const Rank& rank : ranks_) {
      if (rank.agreement == nullptr) continue;
      if (rank.outcomes.size() != 1 || !decisions_.contains(rank.outcomes[0])) {
        return testing::AssertionFailure()
               << "rank " << rank.number << " concluded " << testing::PrintToString(rank.outcomes);
      }
      outcomes.insert(rank.outcomes[0]);
    }
    if (outcomes.size() == 1) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the outcomes are " << testing::PrintToString(outcomes);
  }

  size_t decisions() const { return decisions_.size(); }

 private:
  struct Rank {
    int number = 0;
    std::shared_ptr<Agreement> agreement;  // Null once the rank has died.
    std::vector<std::string> outcomes;
  };

  MockNetwork::Duration RandomTime(MockNetwork::Duration period) {
    return MockNetwork::Duration(network_.Random(period.count()));
  }

  void Kill(int rank) {
    network_.Kill(rank);
    ranks_[rank].agreement.reset();
  }

  Agreement::Options OptionsOf(int rank) {
    return {
        .list_participants =
            [this](const std::string& /*question*/) { return Agreement::Participants{contacts_}; },
        .report_state = [](const std::string& /*question*/, int /*rank*/) { return "+"; },
        .decide = [this, rank](const std::string& /*question*/, const Answers& answers,
                               milliseconds /*elapsed*/) { return Decide(rank, answers); },
        .conclude =
            [this, rank](const std::string& outcome) { ranks_[rank].outcomes.push_back(outcome); }};
  }

  std::optional<std::string> Decide(int leader, const Answers& answers) {
    std::string outcome = FormatText("rank %d at %d ns: ", leader, network_.now().count());
    for (const Answer& answer : answers) {
      if (answer.state == Answer::State::kSilent) return std::nullopt;
      outcome += answer.state == Answer::State::kGone ? "-" : answer.statement;
    }
    decisions_.insert(outcome);
    if (leaders_to_kill_-- > 0) network_.After({}, [this, leader] { Kill(leader); });
    return outcome;
  }

  MockNetwork network_;  // First, so that it outlives the ranks' connections.
  std::vector<Rank> ranks_;
  std::vector<Contact> contacts_;
  std::set<std::string> decisions_;
  int leaders_to_kill_ = 0;
};

// Above nine ranks, the ballot's tree has ranks that relay.
int RanksFor(uint32_t seed) { return 4 + static_cast<int>(seed % 17); }

TEST(Agreement, DecidesOnceIfNobodyDies) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    Group group(RanksFor(seed), seed, milliseconds(100));
    group.StartAllWithin(milliseconds(50));
    ASSERT_TRUE(group.SurvivorsAgree()) << "seed " << seed;
    ASSERT_EQ(group.decisions(), 1) << "seed " << seed;
  }
}

TEST(Agreement, SurvivorsAgreeWhenRanksDieAtAnyTime) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    Group group(RanksFor(seed), seed, milliseconds(100));
    group.StartAllWithin(milliseconds(50));
    group.KillWithin(milliseconds(120), 3);
    ASSERT_TRUE(group.SurvivorsAgree()) << "seed " << seed;
  }
}

TEST(Agreement, SurvivorsAgreeWhenLeadersDieAsTheyAnnounce) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    Group group(RanksFor(seed), seed, milliseconds(100));
    group.StartAllWithin(milliseconds(50));
    group.KillDecidingLeaders(2);
    group.KillWithin(milliseconds(200), 1);
    ASSERT_TRUE(group.SurvivorsAgree()) << "seed " << seed;
  }
}

// Some replies take longer than a rank waits for a leader, so several ranks lead at once.
TEST(Agreement, SurvivorsAgreeWhenSlowMessagesCauseRivalLeaders) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    Group group(RanksFor(seed), seed, milliseconds(800));
    group.StartAllWithin(milliseconds(50));
    group.KillWithin(milliseconds(1500), 2);
    ASSERT_TRUE(group.SurvivorsAgree()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace hccl
