// Runs one rank's side of the agreements that diagnose a communicator: one for its failure, one for
// each stall warning, and one for each status request. The leader gathers a RankReport from every
// rank and calls Diagnose, so that all ranks name the same culprit.
#pragma once

#include "control/agreement.h"
#include "control/diagnosis.h"
#include "control/peers.h"

namespace hccl {

class Diagnoser {
 public:
  struct Handlers {
    std::function<void()> pause;
    // Returns this rank's report, with no symptom. `call` is a call that ranks disagree on, or
    // null.
    std::function<RankReport(const Label* call)> report_state;
    std::function<void(const Diagnosis&)> conclude;
  };

  Diagnoser(EventLoop& loop, const Peers& peers, std::chrono::milliseconds link_timeout,
            Handlers handlers)
      : loop_(loop), peers_(peers), link_timeout_(link_timeout), handlers_(std::move(handlers)) {}

  // Pauses this rank's work. The diagnosis follows.
  void Open(Symptom symptom);
  // Pauses this rank's work and keeps the symptom for its report, but starts no agreement.
  void Note(const Symptom& symptom);
  bool opened() const { return symptom_.kind != Symptom::Kind::kNone; }
  // Makes the stalled ranks log which rank they wait for, unless they have already done so for this
  // stall.
  void Warn(const Symptom& stall, EventLoop::Clock::duration stalled);
  void GatherStatus(std::function<void(const Answers&)> done);

  Agreement& AgreementFor(const Topic& topic);
  Agreement& FailureAgreement() { return AgreementFor({.generation = peers_.generation}); }

 private:
  Agreement::Options OptionsFor(const Topic& topic);
  Agreement::Participants ListParticipants(const Symptom& symptom) const;
  std::string ReportFailureState(const Symptom& symptom);
  std::optional<std::string> Decide(const Topic& topic, const Symptom& symptom,
                                    const Answers& answers, std::chrono::milliseconds elapsed);
  void LogWarning(const Diagnosis& diagnosis);

  EventLoop& loop_;
  const Peers& peers_;
  const std::chrono::milliseconds link_timeout_;
  const Handlers handlers_;
  std::map<Topic, std::shared_ptr<Agreement>> agreements_;

  Symptom symptom_;
  std::set<int> lost_;
  std::optional<RankReport> at_pause_;

  uint64_t warnings_ = 0;
  std::optional<EventLoop::Clock::time_point> warned_at_;
  std::vector<int32_t> silent_at_warning_;

  uint32_t status_requests_ = 0;
  std::map<Topic, std::function<void(const Answers&)>> status_callbacks_;
};

}  // namespace hccl
