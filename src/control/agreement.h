// Leader-based agreement with ballots. It brings the live ranks to one outcome on one topic,
// whichever others die meanwhile. It serves the purpose of ULFM's MPI_Comm_agree, and its ballots
// are those of single-decree Paxos.
//
// A rank that wants an outcome asks the lowest rank that responds to lead. The leader starts a
// higher ballot, sends kPrepare to all ranks, computes the outcome from their answers, and
// announces it. If its heartbeats stop, the others ask for a new leader. As in Paxos, a rank that
// has answered a ballot rejects outcomes of lower ballots, and a leader that hears of an earlier
// outcome adopts it.
//
// It departs from Paxos in three ways. There is no accept phase, so a rank acts on an outcome as
// soon as it receives it, and only the survivors are sure to agree. The leader waits for the
// answers that Options::decide needs, not for a majority, so each side of a partition may reach an
// outcome; control/quorum.h lets at most one side go on. Nothing is stored durably, since a dead
// rank never returns.
//
// Two ranks that cannot reach each other may both lead. The ranks that reach both tell the leader
// of the lower ballot to wait.
#pragma once

#include <set>

#include "control/ballot_tree.h"

namespace hccl {

class Agreement : public std::enable_shared_from_this<Agreement> {
 public:
  struct Participants {
    // These are in rank order, and the leader is one of them.
    std::vector<Contact> expected;
    // These may have failed. They are asked too, but never relay for an expected rank.
    std::vector<Contact> doubtful;
  };

  struct Options {
    // If true, a lost leader is replaced. If false, the ranks forget the topic when they lose it.
    bool must_decide = true;
    std::chrono::milliseconds link_timeout{};
    // Returns empty lists while this rank does not know the participants.
    std::function<Participants(const std::string& question)> list_participants;
    // Returns this rank's contribution. `rank` is the number by which the leader knows it. It is
    // called again at each heartbeat, since the contribution may change.
    std::function<std::string(const std::string& question, int rank)> report_state;
    // Runs on the leader, and returns nullopt to wait for more answers. Time that the leader spent
    // frozen does not count as `elapsed`.
    std::function<std::optional<std::string>(const std::string& question, const Answers& answers,
                                             std::chrono::milliseconds elapsed)>
        decide;
    std::function<void(const std::string& outcome)> conclude;
  };

  // `rank` refers to this process's rank, which may change while the agreement exists.
  Agreement(EventLoop& loop, const Topic& topic, const int& rank, Options options)
      : loop_(loop), topic_(topic), own_rank_(rank), options_(std::move(options)) {}

  void Start(const std::string& question);
  void BecomeLeader(const std::string& question);
  // Sends this rank's contribution to the leader again, if it has changed.
  void RefreshAnswer();
  void Conclude(const std::string& outcome);

  void OnPrepare(const Connection::Ptr& connection, const BallotMessage& call);
  void OnLeaderRequest(const Connection::Ptr& connection, const BallotMessage& request);

  const std::optional<std::string>& outcome() const { return outcome_; }
  bool stopped() const { return !ticking_; }

 private:
  void BeginBallot(const Ballot& ballot, const std::string& question);
  bool HasLeader() const;
  void Tick();
  void StartTicking();
  void Stop();

  // These run on a follower.
  void OnLeaderMessage(const Connection::Ptr& connection, Message& message);
  void OnCallerEnd(const Connection::Ptr& connection, const Status& why);
  void TellPreempted(const Connection::Ptr& caller);
  void Report(const Answer& answer);
  Answer OwnAnswer() const;

  // These elect a leader.
  void RequestLeader(size_t candidate);
  void OnReply(const Connection::Ptr& connection, Message& message);

  // These run on the leader.
  void Record(const Answer& answer);
  bool CallUnheard();
  void Decide();

  EventLoop& loop_;
  const Topic topic_;
  const int& own_rank_;
  const Options options_;
  std::string question_;
  std::optional<std::string> outcome_;
  Ballot ballot_;
  std::shared_ptr<BallotTree> tree_;  // This relays the messages of `ballot_`.
  int called_as_ = -1;
  std::optional<std::string> stated_;
  bool ticking_ = false;
  // The leader counts from the start of its ballot, and a follower from the last sign of a leader.
  int ticks_ = 0;

  Ballot promised_;
  std::map<Connection::Ptr, Ballot> callers_;

  Connection::Ptr leader_request_;
  size_t candidate_ = 0;
  size_t stride_ = 1;

  bool is_leader_ = false;
  std::vector<Contact> participants_;
  Answers answers_;
  std::set<int> orphans_;
  size_t width_ = BallotTree::kWidth;
  // A preempted leader waits until this tick for the outcome of the higher ballot.
  int waits_until_tick_ = 0;
  bool heard_news_ = false;
  bool will_decide_ = false;
  bool just_woken_ = false;
  // Unlike the event loop's clock, this one advances while the process is stopped.
  std::chrono::steady_clock::time_point last_tick_;
};

}  // namespace hccl
