// Brings the ranks that are alive to one outcome on one topic, whichever others die meanwhile.
//
// A rank that wants an outcome appeals to the lowest rank that responds. That one takes the chair:
// it calls the roll, decides from the answers, and announces. If its pulse stops, the others appeal
// again. A rank that has answered a chair accepts no outcome from an earlier one, and a chair that
// hears of an outcome adopts it, so that two chairs do not decide differently. Two ranks that
// cannot reach each other may both lead. The ranks that reach both tell the earlier one to wait.
#pragma once

#include <set>

#include "control/roll_call.h"

namespace hccl {

class Council : public std::enable_shared_from_this<Council> {
 public:
  struct Summons {
    // In order. The chair is one of these.
    std::vector<Contact> expected;
    // They are called, but no expected rank is reached through them.
    std::vector<Contact> doubtful;
  };

  struct Agenda {
    // Whether the ranks insist on an outcome. Otherwise they forget the topic with its chair.
    bool binding = true;
    std::chrono::milliseconds link_timeout{};
    // Nobody, while this rank cannot know.
    std::function<Summons(const std::string& question)> summon;
    // What this rank has to say, as the chair's `rank`. It is asked again at each pulse.
    std::function<std::string(const std::string& question, int rank)> testify;
    // Nothing while it is too early. Time that the chair spent frozen does not count as `elapsed`.
    std::function<std::optional<std::string>(const std::string& question, const Roll& roll,
                                             std::chrono::milliseconds elapsed)>
        decide;
    std::function<void(const std::string& outcome)> conclude;
  };

  // `rank` is this one's, and may change.
  Council(EventLoop& loop, const Topic& topic, const int& rank, Agenda agenda)
      : loop_(loop), topic_(topic), own_rank_(rank), agenda_(std::move(agenda)) {}

  void Convene(const std::string& question);
  void TakeChair(const std::string& question);
  // Passes on what this rank has to say, if that has changed.
  void Restate();
  void Conclude(const std::string& outcome);

  void OnCall(const Connection::Ptr& connection, const RollCallMessage& call);
  void OnAppeal(const Connection::Ptr& connection, const RollCallMessage& appeal);

  const std::optional<std::string>& outcome() const { return outcome_; }
  bool adjourned() const { return !ticking_; }

 private:
  void BeginTerm(const Term& term, const std::string& question);
  bool HasChair() const;
  void Tick();
  void StartTicking();
  void Adjourn();

  // Following a chair.
  void OnWord(const Connection::Ptr& connection, Message& message);
  void OnCallerEnd(const Connection::Ptr& connection, const Status& why);
  void TellOutbid(const Connection::Ptr& caller);
  void Report(const Answer& answer);
  Answer OwnAnswer() const;

  // Finding one.
  void Appeal(size_t candidate);
  void OnReply(const Connection::Ptr& connection, Message& message);

  // Being one.
  void Record(const Answer& answer);
  bool CallUnheard();
  void Decide();

  EventLoop& loop_;
  const Topic topic_;
  const int& own_rank_;
  const Agenda agenda_;
  std::string question_;
  std::optional<std::string> outcome_;
  Term term_;
  std::shared_ptr<RollCall> roll_call_;  // Of that term.
  int called_as_ = -1;
  std::optional<std::string> stated_;
  bool ticking_ = false;
  int ticks_ = 0;  // For the chair, of its term. For the others, since the last sign of a chair.

  Term promised_;
  std::map<Connection::Ptr, Term> callers_;

  Connection::Ptr appeal_;
  size_t candidate_ = 0;
  size_t stride_ = 1;

  bool in_chair_ = false;
  std::vector<Contact> summoned_;
  Roll roll_;
  std::set<int> orphans_;
  size_t width_ = RollCall::kWidth;
  int waits_until_tick_ = 0;  // For the outcome of a later term.
  bool heard_news_ = false;
  bool will_decide_ = false;
  bool just_woken_ = false;
  std::chrono::steady_clock::time_point last_tick_;  // On a clock that shows stops.
};

}  // namespace hccl
