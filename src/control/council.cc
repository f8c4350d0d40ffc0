#include "control/council.h"

#include <algorithm>

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kPulsePeriod{100};
constexpr int kTicksForReply = 3;
constexpr int kTicksWithoutPulse = 8;
constexpr int kTicksOfLastCalls = 30;
constexpr size_t kGreatestWidth = 64;
// A chair that has stood still for this long reads its sockets before it decides anything.
constexpr std::chrono::milliseconds kLongestPause{500};
// Deciding reads the whole roll, so a large one takes its answers in batches.
constexpr std::chrono::microseconds kBatchingPerRank{4};

}  // namespace

void Council::Convene(const std::string& question) {
  if (outcome_ || HasChair() || appeal_ != nullptr) return;
  question_ = question;
  StartTicking();
  Appeal(0);
}

void Council::TakeChair(const std::string& question) {
  BeginTerm({term_.number + 1, own_rank_}, question);
  in_chair_ = true;
  called_as_ = own_rank_;
  Summons summons = agenda_.summon(question);
  std::erase_if(summons.expected, [&](const Contact& each) { return each.rank == own_rank_; });
  summoned_ = summons.expected;
  summoned_.insert(summoned_.end(), summons.doubtful.begin(), summons.doubtful.end());
  int last = own_rank_;
  for (const Contact& each : summoned_) last = std::max(last, each.rank);
  roll_.assign(last + 1, {});
  roll_call_->Spread(summons.expected);
  roll_call_->Spread(summons.doubtful);
  Restate();
}

void Council::BeginTerm(const Term& term, const std::string& question) {
  term_ = term;
  question_ = question;
  in_chair_ = false;
  ticks_ = 0;
  waits_until_tick_ = 0;
  stated_.reset();
  appeal_.reset();
  roll_call_ = std::make_shared<RollCall>(loop_, agenda_.link_timeout,
                                          RollCallMessage{topic_, term, -1, question},
                                          IfAlive(this, &Council::Report));
  if (outcome_) roll_call_->Announce(*outcome_);
  StartTicking();
}

bool Council::HasChair() const {
  return in_chair_ || (ticks_ < kTicksForReply &&
                       std::any_of(callers_.begin(), callers_.end(),
                                   [&](const auto& caller) { return caller.second == term_; }));
}

void Council::Restate() {
  if (outcome_ || roll_call_ == nullptr) return;
  const Answer answer = OwnAnswer();
  if (std::exchange(stated_, answer.statement) != answer.statement) Report(answer);
}

Answer Council::OwnAnswer() const {
  if (outcome_) return {called_as_, Answer::State::kDecided, *outcome_};
  return {called_as_, Answer::State::kPresent, agenda_.testify(question_, called_as_)};
}

// The others are told first, since this process may exit as soon as it knows.
void Council::Conclude(const std::string& outcome) {
  if (outcome_) return;
  outcome_ = outcome;
  appeal_.reset();
  ticks_ = 0;
  if (roll_call_ != nullptr) roll_call_->Announce(outcome);
  for (const auto& [caller, term] : callers_) caller->Send(MessageType::kAnswer, Pack(OwnAnswer()));
  agenda_.conclude(outcome);
}

void Council::StartTicking() {
  last_tick_ = std::chrono::steady_clock::now();
  if (!std::exchange(ticking_, true)) loop_.After(kPulsePeriod, IfAlive(this, &Council::Tick));
}

void Council::Adjourn() {
  ticking_ = false;
  if (agenda_.binding) return;
  roll_call_.reset();
  callers_.clear();
  term_ = {};
  in_chair_ = false;
}

void Council::Tick() {
  const auto now = std::chrono::steady_clock::now();
  just_woken_ = !just_woken_ && now - last_tick_ > kLongestPause;
  last_tick_ = now;
  ++ticks_;
  if (outcome_) {
    if (!in_chair_ || !agenda_.binding || ticks_ > kTicksOfLastCalls || !CallUnheard()) {
      return Adjourn();
    }
  } else if (in_chair_) {
    roll_call_->Pulse();
    Restate();
    if (!std::exchange(heard_news_, false)) CallUnheard();
    Decide();
  } else if (appeal_ != nullptr && ticks_ >= kTicksForReply) {
    // Ranks that vanish together often have numbers in a row.
    Appeal(candidate_ + std::exchange(stride_, 2 * stride_));
  } else if (appeal_ == nullptr && ticks_ >= kTicksWithoutPulse) {
    if (!agenda_.binding) return Adjourn();
    Appeal(0);
  }
  loop_.After(kPulsePeriod, IfAlive(this, &Council::Tick));
}

// A caller of an earlier term is kept waiting. To hang up would look like a death.
void Council::OnCall(const Connection::Ptr& connection, const RollCallMessage& call) {
  connection->SetHandlers(IfAlive(this, &Council::OnWord), IfAlive(this, &Council::OnCallerEnd));
  callers_[connection] = call.term;
  if (call.term > term_) {
    BeginTerm(call.term, call.question);
    promised_ = call.term;
    called_as_ = call.rank;
  }
  if (call.term == term_ && !in_chair_ && roll_call_ != nullptr) {
    ticks_ = 0;
    appeal_.reset();
    roll_call_->Spread(call.share);
  } else if (!outcome_) {
    return TellOutbid(connection);
  }
  const Answer answer = OwnAnswer();
  stated_ = answer.statement;
  connection->Send(MessageType::kAnswer, Pack(answer));
}

void Council::OnWord(const Connection::Ptr& connection, Message& message) {
  const auto caller = callers_.find(connection);
  if (caller == callers_.end()) return;
  const Term term = caller->second;
  if (message.type == MessageType::kOutcome) {
    callers_.erase(caller);
    if (term >= promised_) Conclude(std::string(message.body));
  } else if (message.type == MessageType::kPulse && term == term_ && roll_call_ != nullptr) {
    ticks_ = 0;
    appeal_.reset();
    roll_call_->Pulse();
    Restate();
  } else if (message.type == MessageType::kPulse) {
    TellOutbid(connection);
  }
}

// It is repeated at each pulse, so the earlier leader stops waiting if this rank is lost.
void Council::TellOutbid(const Connection::Ptr& caller) {
  if (outcome_ || !HasChair() || callers_.at(caller) >= term_) return;
  caller->Send(MessageType::kAnswer, Pack(Answer{called_as_, Answer::State::kOutbid}));
}

void Council::OnCallerEnd(const Connection::Ptr& connection, const Status& /*why*/) {
  callers_.erase(connection);
  if (agenda_.binding) Convene(question_);
}

void Council::Report(const Answer& answer) {
  if (in_chair_) return Record(answer);
  for (const auto& [caller, term] : callers_) {
    if (term == term_) caller->Send(MessageType::kAnswer, Pack(answer));
  }
}

void Council::Appeal(size_t candidate) {
  appeal_.reset();
  ticks_ = 0;
  candidate_ = candidate;
  if (candidate == 0) stride_ = 1;
  const std::vector<Contact> ranks = agenda_.summon(question_).expected;
  const size_t own = std::find_if(ranks.begin(), ranks.end(),
                                  [&](const Contact& each) { return each.rank == own_rank_; }) -
                     ranks.begin();
  if (own == ranks.size()) return;
  if (candidate >= own) return TakeChair(question_);
  appeal_ = Connection::Dial(loop_, ranks[candidate]);
  appeal_->SetHandlers(
      IfAlive(this, &Council::OnReply),
      IfAlive(this, [](Council& self, const Connection::Ptr& /*ended*/, const Status& /*why*/) {
        self.Appeal(self.candidate_ + 1);
      }));
  appeal_->Send(MessageType::kAppeal, Pack(RollCallMessage{topic_, term_, own_rank_, question_}));
}

void Council::OnReply(const Connection::Ptr& connection, Message& message) {
  connection->Detach();
  appeal_.reset();
  ticks_ = kTicksWithoutPulse - kTicksForReply;
  if (message.type == MessageType::kOutcome) Conclude(std::string(message.body));
}

void Council::OnAppeal(const Connection::Ptr& connection, const RollCallMessage& appeal) {
  if (outcome_) {
    connection->SetHandlers(nullptr, IfAlive(this, &Council::OnCallerEnd));
    callers_[connection] = {};
    return connection->Send(MessageType::kOutcome, *outcome_);
  }
  if (HasChair() && appeal.term <= term_) {
    if (appeal.term == term_) Report({appeal.rank, Answer::State::kOrphaned});
    return connection->Send(MessageType::kPulse);
  }
  const std::vector<Contact> ranks = agenda_.summon(appeal.question).expected;
  if (std::none_of(ranks.begin(), ranks.end(),
                   [&](const Contact& each) { return each.rank == own_rank_; })) {
    return;
  }
  connection->Send(MessageType::kPulse);
  term_ = std::max(term_, appeal.term);
  TakeChair(appeal.question);
}

void Council::Record(const Answer& answer) {
  if (answer.rank < 0 || answer.rank >= std::ssize(roll_)) return;
  if (answer.state == Answer::State::kOrphaned) {
    orphans_.insert(answer.rank);
    return;
  }
  if (answer.state == Answer::State::kOutbid) {
    waits_until_tick_ = ticks_ + kTicksWithoutPulse;
    return;
  }
  heard_news_ |= roll_[answer.rank].state == Answer::State::kSilent && !answer.unreachable;
  orphans_.erase(answer.rank);
  if (Answer& entry = roll_[answer.rank]; entry.state != Answer::State::kGone) {
    entry = answer;
    entry.recorded = ticks_ * kPulsePeriod;
  }
  if (answer.state == Answer::State::kDecided) return Conclude(answer.statement);
  if (std::exchange(will_decide_, true)) return;
  loop_.After(kBatchingPerRank * roll_.size(), IfAlive(this, [](Council& self) {
                self.will_decide_ = false;
                self.Decide();
              }));
}

// They may be behind a rank that is frozen. Returns whether there were any.
bool Council::CallUnheard() {
  std::vector<Contact> unheard;
  for (const Contact& each : summoned_) {
    if ((roll_[each.rank].state == Answer::State::kSilent || orphans_.contains(each.rank)) &&
        !roll_call_->CallsDirectly(each.rank)) {
      unheard.push_back(each);
    }
  }
  orphans_.clear();
  if (unheard.empty()) return false;
  width_ = std::min(2 * width_, kGreatestWidth);
  roll_call_->Spread(unheard, width_);
  return true;
}

void Council::Decide() {
  if (!in_chair_ || outcome_ || just_woken_ || ticks_ < waits_until_tick_ ||
      std::chrono::steady_clock::now() - last_tick_ > kLongestPause) {
    return;
  }
  if (const auto outcome = agenda_.decide(question_, roll_, ticks_ * kPulsePeriod)) {
    Conclude(*outcome);
  }
}

}  // namespace hccl
