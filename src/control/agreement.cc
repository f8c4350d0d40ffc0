#include "control/agreement.h"

#include <algorithm>

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kLeaderHeartbeatPeriod{100};
constexpr int kTicksForReply = 3;
constexpr int kTicksWithoutHeartbeat = 8;
constexpr int kTicksToAnnounce = 30;
constexpr size_t kGreatestWidth = 64;
// A leader that was frozen for this long reads its sockets before it decides anything.
constexpr std::chrono::milliseconds kLongestPause{500};
// Deciding reads every answer, so the leader of many ranks decides once for a batch of them.
constexpr std::chrono::microseconds kBatchingPerRank{4};

}  // namespace

void Agreement::Start(const std::string& question) {
  if (outcome_ || HasLeader() || leader_request_ != nullptr) return;
  question_ = question;
  StartTicking();
  RequestLeader(0);
}

void Agreement::BecomeLeader(const std::string& question) {
  BeginBallot({ballot_.number + 1, own_rank_}, question);
  is_leader_ = true;
  called_as_ = own_rank_;
  Participants participants = options_.list_participants(question);
  std::erase_if(participants.expected, [&](const Contact& each) { return each.rank == own_rank_; });
  participants_ = participants.expected;
  participants_.insert(participants_.end(), participants.doubtful.begin(),
                       participants.doubtful.end());
  int last = own_rank_;
  for (const Contact& each : participants_) last = std::max(last, each.rank);
  answers_.assign(last + 1, {});
  tree_->Spread(participants.expected);
  tree_->Spread(participants.doubtful);
  RefreshAnswer();
}

void Agreement::BeginBallot(const Ballot& ballot, const std::string& question) {
  ballot_ = ballot;
  question_ = question;
  is_leader_ = false;
  ticks_ = 0;
  waits_until_tick_ = 0;
  stated_.reset();
  leader_request_.reset();
  tree_ = std::make_shared<BallotTree>(loop_, options_.link_timeout,
                                       BallotMessage{topic_, ballot, -1, question},
                                       IfAlive(this, &Agreement::Report));
  if (outcome_) tree_->Announce(*outcome_);
  StartTicking();
}

bool Agreement::HasLeader() const {
  return is_leader_ || (ticks_ < kTicksForReply &&
                        std::any_of(callers_.begin(), callers_.end(),
                                    [&](const auto& caller) { return caller.second == ballot_; }));
}

void Agreement::RefreshAnswer() {
  if (outcome_ || tree_ == nullptr) return;
  const Answer answer = OwnAnswer();
  if (std::exchange(stated_, answer.statement) != answer.statement) Report(answer);
}

Answer Agreement::OwnAnswer() const {
  if (outcome_) return {called_as_, Answer::State::kDecided, *outcome_};
  return {called_as_, Answer::State::kPresent, options_.report_state(question_, called_as_)};
}

// The others are told first, since this process may exit as soon as it knows.
void Agreement::Conclude(const std::string& outcome) {
  if (outcome_) return;
  outcome_ = outcome;
  leader_request_.reset();
  ticks_ = 0;
  if (tree_ != nullptr) tree_->Announce(outcome);
  for (const auto& [caller, ballot] : callers_)
    caller->Send(MessageType::kAnswer, Pack(OwnAnswer()));
  options_.conclude(outcome);
}

void Agreement::StartTicking() {
  last_tick_ = std::chrono::steady_clock::now();
  if (!std::exchange(ticking_, true))
    loop_.After(kLeaderHeartbeatPeriod, IfAlive(this, &Agreement::Tick));
}

void Agreement::Stop() {
  ticking_ = false;
  if (options_.must_decide) return;
  tree_.reset();
  callers_.clear();
  ballot_ = {};
  is_leader_ = false;
}

void Agreement::Tick() {
  const auto now = std::chrono::steady_clock::now();
  just_woken_ = !just_woken_ && now - last_tick_ > kLongestPause;
  last_tick_ = now;
  ++ticks_;
  if (outcome_) {
    if (!is_leader_ || !options_.must_decide || ticks_ > kTicksToAnnounce || !CallUnheard()) {
      return Stop();
    }
  } else if (is_leader_) {
    tree_->SendHeartbeat();
    RefreshAnswer();
    if (!std::exchange(heard_news_, false)) CallUnheard();
    Decide();
  } else if (leader_request_ != nullptr && ticks_ >= kTicksForReply) {
    // Ranks that fail together often have consecutive numbers, so the stride doubles.
    RequestLeader(candidate_ + std::exchange(stride_, 2 * stride_));
  } else if (leader_request_ == nullptr && ticks_ >= kTicksWithoutHeartbeat) {
    if (!options_.must_decide) return Stop();
    RequestLeader(0);
  }
  loop_.After(kLeaderHeartbeatPeriod, IfAlive(this, &Agreement::Tick));
}

// The connection of a lower ballot stays open, since closing it would look like this rank's death.
void Agreement::OnPrepare(const Connection::Ptr& connection, const BallotMessage& call) {
  connection->SetHandlers(IfAlive(this, &Agreement::OnLeaderMessage),
                          IfAlive(this, &Agreement::OnCallerEnd));
  callers_[connection] = call.ballot;
  if (call.ballot > ballot_) {
    BeginBallot(call.ballot, call.question);
    promised_ = call.ballot;
    called_as_ = call.rank;
  }
  if (call.ballot == ballot_ && !is_leader_ && tree_ != nullptr) {
    ticks_ = 0;
    leader_request_.reset();
    tree_->Spread(call.share);
  } else if (!outcome_) {
    return TellPreempted(connection);
  }
  const Answer answer = OwnAnswer();
  stated_ = answer.statement;
  connection->Send(MessageType::kAnswer, Pack(answer));
}

void Agreement::OnLeaderMessage(const Connection::Ptr& connection, Message& message) {
  const auto caller = callers_.find(connection);
  if (caller == callers_.end()) return;
  const Ballot ballot = caller->second;
  if (message.type == MessageType::kOutcome) {
    callers_.erase(caller);
    if (ballot >= promised_) Conclude(std::string(message.body));
  } else if (message.type == MessageType::kAlive && ballot == ballot_ && tree_ != nullptr) {
    ticks_ = 0;
    leader_request_.reset();
    tree_->SendHeartbeat();
    RefreshAnswer();
  } else if (message.type == MessageType::kAlive) {
    TellPreempted(connection);
  }
}

// This is repeated at each heartbeat, so the earlier leader stops waiting if this rank is lost.
void Agreement::TellPreempted(const Connection::Ptr& caller) {
  if (outcome_ || !HasLeader() || callers_.at(caller) >= ballot_) return;
  caller->Send(MessageType::kAnswer, Pack(Answer{called_as_, Answer::State::kPreempted}));
}

void Agreement::OnCallerEnd(const Connection::Ptr& connection, const Status& /*why*/) {
  callers_.erase(connection);
  if (options_.must_decide) Start(question_);
}

void Agreement::Report(const Answer& answer) {
  if (is_leader_) return Record(answer);
  for (const auto& [caller, ballot] : callers_) {
    if (ballot == ballot_) caller->Send(MessageType::kAnswer, Pack(answer));
  }
}

void Agreement::RequestLeader(size_t candidate) {
  leader_request_.reset();
  ticks_ = 0;
  candidate_ = candidate;
  if (candidate == 0) stride_ = 1;
  const std::vector<Contact> ranks = options_.list_participants(question_).expected;
  const size_t own = std::find_if(ranks.begin(), ranks.end(),
                                  [&](const Contact& each) { return each.rank == own_rank_; }) -
                     ranks.begin();
  if (own == ranks.size()) return;
  if (candidate >= own) return BecomeLeader(question_);
  leader_request_ = Connection::Dial(loop_, ranks[candidate]);
  leader_request_->SetHandlers(
      IfAlive(this, &Agreement::OnReply),
      IfAlive(this, [](Agreement& self, const Connection::Ptr& /*ended*/, const Status& /*why*/) {
        self.RequestLeader(self.candidate_ + 1);
      }));
  leader_request_->Send(MessageType::kLeaderRequest,
                        Pack(BallotMessage{topic_, ballot_, own_rank_, question_}));
}

void Agreement::OnReply(const Connection::Ptr& connection, Message& message) {
  connection->Detach();
  leader_request_.reset();
  ticks_ = kTicksWithoutHeartbeat - kTicksForReply;
  if (message.type == MessageType::kOutcome) Conclude(std::string(message.body));
}

void Agreement::OnLeaderRequest(const Connection::Ptr& connection, const BallotMessage& request) {
  if (outcome_) {
    connection->SetHandlers(nullptr, IfAlive(this, &Agreement::OnCallerEnd));
    callers_[connection] = {};
    return connection->Send(MessageType::kOutcome, *outcome_);
  }
  if (HasLeader() && request.ballot <= ballot_) {
    if (request.ballot == ballot_) Report({request.rank, Answer::State::kOrphaned});
    return connection->Send(MessageType::kAlive);
  }
  const std::vector<Contact> ranks = options_.list_participants(request.question).expected;
  if (std::none_of(ranks.begin(), ranks.end(),
                   [&](const Contact& each) { return each.rank == own_rank_; })) {
    return;
  }
  connection->Send(MessageType::kAlive);
  ballot_ = std::max(ballot_, request.ballot);
  BecomeLeader(request.question);
}

void Agreement::Record(const Answer& answer) {
  if (answer.rank < 0 || answer.rank >= std::ssize(answers_)) return;
  if (answer.state == Answer::State::kOrphaned) {
    orphans_.insert(answer.rank);
    return;
  }
  if (answer.state == Answer::State::kPreempted) {
    waits_until_tick_ = ticks_ + kTicksWithoutHeartbeat;
    return;
  }
  heard_news_ |= answers_[answer.rank].state == Answer::State::kSilent && !answer.unreachable;
  orphans_.erase(answer.rank);
  if (Answer& entry = answers_[answer.rank]; entry.state != Answer::State::kGone) {
    entry = answer;
    entry.recorded = ticks_ * kLeaderHeartbeatPeriod;
  }
  if (answer.state == Answer::State::kDecided) return Conclude(answer.statement);
  if (std::exchange(will_decide_, true)) return;
  loop_.After(kBatchingPerRank * answers_.size(), IfAlive(this, [](Agreement& self) {
                self.will_decide_ = false;
                self.Decide();
              }));
}

// Calls the ranks that have not answered, since a frozen rank may be relaying for them. Returns
// whether there were any.
bool Agreement::CallUnheard() {
  std::vector<Contact> unheard;
  for (const Contact& each : participants_) {
    if ((answers_[each.rank].state == Answer::State::kSilent || orphans_.contains(each.rank)) &&
        !tree_->CallsDirectly(each.rank)) {
      unheard.push_back(each);
    }
  }
  orphans_.clear();
  if (unheard.empty()) return false;
  width_ = std::min(2 * width_, kGreatestWidth);
  tree_->Spread(unheard, width_);
  return true;
}

void Agreement::Decide() {
  if (!is_leader_ || outcome_ || just_woken_ || ticks_ < waits_until_tick_ ||
      std::chrono::steady_clock::now() - last_tick_ > kLongestPause) {
    return;
  }
  if (const auto outcome = options_.decide(question_, answers_, ticks_ * kLeaderHeartbeatPeriod)) {
    Conclude(*outcome);
  }
}

}  // namespace hccl
