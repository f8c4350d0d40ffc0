#include "control/diagnoser.h"

#include <algorithm>

#include "base/log.h"

namespace hccl {
namespace {

Symptom SymptomIn(const std::string& question) {
  return Unpack<Symptom>(question).value_or(Symptom{});
}

}  // namespace

void Diagnoser::Open(Symptom symptom) {
  if (symptom.kind == Symptom::Kind::kStall) symptom.silent_before = silent_at_warning_;
  Note(symptom);
  FailureAgreement().Start(Pack(symptom_));
}

// The report is taken only once, since calls that are made later did not cause the failure.
void Diagnoser::Note(const Symptom& symptom) {
  if (symptom.kind > symptom_.kind) symptom_ = symptom;
  if (symptom.kind == Symptom::Kind::kLoss)
    lost_.insert(symptom.peers.begin(), symptom.peers.end());
  if (at_pause_) return;
  handlers_.pause();
  at_pause_ = handlers_.report_state(nullptr);
}

void Diagnoser::Warn(const Symptom& stall, EventLoop::Clock::duration stalled) {
  if (opened() || (warned_at_ && EventLoop::Clock::now() - *warned_at_ < stalled)) return;
  AgreementFor({Topic::Kind::kWarning, peers_.generation, warnings_ + 1}).Start(Pack(stall));
}

void Diagnoser::GatherStatus(std::function<void(const Answers&)> done) {
  const Topic topic = {.kind = Topic::Kind::kStatus,
                       .generation = peers_.generation,
                       .number = static_cast<uint64_t>(peers_.rank) << 32 | ++status_requests_};
  status_callbacks_[topic] = std::move(done);
  AgreementFor(topic).BecomeLeader(Pack(Symptom{}));
}

Agreement& Diagnoser::AgreementFor(const Topic& topic) {
  std::erase_if(agreements_, [&](const auto& each) {
    return each.first.kind != Topic::Kind::kFailure && each.second->stopped();
  });
  if (topic.kind == Topic::Kind::kWarning) {
    warnings_ = std::max(warnings_, topic.number);
    warned_at_ = EventLoop::Clock::now();
  }
  std::shared_ptr<Agreement>& agreement = agreements_[topic];
  if (agreement == nullptr) {
    agreement = std::make_shared<Agreement>(loop_, topic, peers_.rank, OptionsFor(topic));
  }
  return *agreement;
}

Agreement::Options Diagnoser::OptionsFor(const Topic& topic) {
  const bool is_failure = topic.kind == Topic::Kind::kFailure;
  return {.must_decide = is_failure,
          .link_timeout = link_timeout_,
          .list_participants =
              [this](const std::string& question) { return ListParticipants(SymptomIn(question)); },
          .report_state =
              [this, is_failure](const std::string& question, int /*rank*/) {
                return is_failure ? ReportFailureState(SymptomIn(question))
                                  : Pack(handlers_.report_state(nullptr));
              },
          .decide =
              [this, topic](const std::string& question, const Answers& answers, auto elapsed) {
                return Decide(topic, SymptomIn(question), answers, elapsed);
              },
          .conclude =
              [this, topic](const std::string& outcome) {
                const Diagnosis diagnosis = Unpack<Diagnosis>(outcome).value_or(Diagnosis{});
                if (topic.kind == Topic::Kind::kFailure) handlers_.conclude(diagnosis);
                if (topic.kind == Topic::Kind::kWarning) LogWarning(diagnosis);
              }};
}

Agreement::Participants Diagnoser::ListParticipants(const Symptom& symptom) const {
  std::set<int> doubted(symptom.silent_before.begin(), symptom.silent_before.end());
  if (symptom.kind == Symptom::Kind::kLoss)
    doubted.insert(symptom.peers.begin(), symptom.peers.end());
  if (symptom.leaving) doubted.insert(symptom.rank);
  doubted.erase(peers_.rank);
  Agreement::Participants participants;
  for (const Contact& each : peers_.contacts) {
    (doubted.contains(each.rank) ? participants.doubtful : participants.expected).push_back(each);
  }
  return participants;
}

std::string Diagnoser::ReportFailureState(const Symptom& symptom) {
  Note(symptom);
  const bool disputed = symptom_.kind == Symptom::Kind::kMismatch && symptom_.about_call;
  RankReport now = handlers_.report_state(disputed ? &symptom_.call : nullptr);
  RankReport rank_report = at_pause_.value_or(now);
  rank_report.counterpart = std::move(now.counterpart);
  rank_report.departed = std::move(now.departed);
  rank_report.unreachable = std::move(now.unreachable);
  rank_report.lost = {lost_.begin(), lost_.end()};
  if (symptom_.kind > symptom.kind || symptom_.kind == Symptom::Kind::kFault)
    rank_report.symptom = symptom_;
  return Pack(rank_report);
}

std::optional<std::string> Diagnoser::Decide(const Topic& topic, const Symptom& symptom,
                                             const Answers& answers,
                                             std::chrono::milliseconds elapsed) {
  if (topic.kind == Topic::Kind::kStatus) {
    const bool complete = std::none_of(answers.begin(), answers.end(), [](const Answer& each) {
      return each.state == Answer::State::kSilent;
    });
    if (!complete && elapsed.count() < symptom.patience_ms) return std::nullopt;
    if (const auto callback = status_callbacks_.extract(topic)) callback.mapped()(answers);
    return "";
  }
  std::optional<Diagnosis> diagnosis = Diagnose(symptom, answers, peers_.contacts, elapsed);
  if (!diagnosis) return std::nullopt;
  if (topic.kind == Topic::Kind::kFailure && diagnosis->result == hcclTimeout) {
    diagnosis->message +=
        "; raise HCCL_TIMEOUT, or the group's own timeout if it has one, if such a wait is to be "
        "expected";
  }
  return Pack(*diagnosis);
}

void Diagnoser::LogWarning(const Diagnosis& diagnosis) {
  silent_at_warning_ = diagnosis.failed;
  const std::vector<Pending> pending = handlers_.report_state(nullptr).pending;
  if (std::any_of(pending.begin(), pending.end(),
                  [](const Pending& each) { return each.stalled_ms > 0; })) {
    Log(LogLevel::kWarn, "rank %d: %s", peers_.rank, diagnosis.message);
  }
}

}  // namespace hccl
