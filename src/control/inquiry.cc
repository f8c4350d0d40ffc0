#include "control/inquiry.h"

#include <algorithm>

#include "base/log.h"

namespace hccl {
namespace {

Cause CauseIn(const std::string& question) { return Unpack<Cause>(question).value_or(Cause{}); }

}  // namespace

void Inquiry::Open(Cause cause) {
  if (cause.kind == Cause::Kind::kStall) cause.silent_before = silent_at_warning_;
  Note(cause);
  Inquest().Convene(Pack(cause_));
}

// The testimony is taken once, since calls that come later are no part of what went wrong.
void Inquiry::Note(const Cause& cause) {
  if (cause.kind > cause_.kind) cause_ = cause;
  if (cause.kind == Cause::Kind::kLoss) lost_.insert(cause.peers.begin(), cause.peers.end());
  if (at_pause_) return;
  handlers_.pause();
  at_pause_ = handlers_.testify(nullptr);
}

void Inquiry::Warn(const Cause& stall, EventLoop::Clock::duration stalled) {
  if (opened() || (warned_at_ && EventLoop::Clock::now() - *warned_at_ < stalled)) return;
  CouncilFor({Topic::Kind::kWarning, peers_.generation, warnings_ + 1}).Convene(Pack(stall));
}

void Inquiry::Survey(std::function<void(const Roll&)> done) {
  const Topic topic = {.kind = Topic::Kind::kStatus,
                       .generation = peers_.generation,
                       .number = static_cast<uint64_t>(peers_.rank) << 32 | ++surveys_};
  surveyors_[topic] = std::move(done);
  CouncilFor(topic).TakeChair(Pack(Cause{}));
}

Council& Inquiry::CouncilFor(const Topic& topic) {
  std::erase_if(councils_, [&](const auto& each) {
    return each.first.kind != Topic::Kind::kInquest && each.second->adjourned();
  });
  if (topic.kind == Topic::Kind::kWarning) {
    warnings_ = std::max(warnings_, topic.number);
    warned_at_ = EventLoop::Clock::now();
  }
  std::shared_ptr<Council>& council = councils_[topic];
  if (council == nullptr) {
    council = std::make_shared<Council>(loop_, topic, peers_.rank, AgendaFor(topic));
  }
  return *council;
}

Council::Agenda Inquiry::AgendaFor(const Topic& topic) {
  const bool inquest = topic.kind == Topic::Kind::kInquest;
  return {.binding = inquest,
          .link_timeout = link_timeout_,
          .summon = [this](const std::string& question) { return Summon(CauseIn(question)); },
          .testify =
              [this, inquest](const std::string& question, int /*rank*/) {
                return inquest ? TestifyAtInquest(CauseIn(question))
                               : Pack(handlers_.testify(nullptr));
              },
          .decide = [this, topic](
                        const std::string& question, const Roll& roll,
                        auto elapsed) { return Decide(topic, CauseIn(question), roll, elapsed); },
          .conclude =
              [this, topic](const std::string& outcome) {
                const Verdict verdict = Unpack<Verdict>(outcome).value_or(Verdict{});
                if (topic.kind == Topic::Kind::kInquest) handlers_.conclude(verdict);
                if (topic.kind == Topic::Kind::kWarning) LogWarning(verdict);
              }};
}

Council::Summons Inquiry::Summon(const Cause& cause) const {
  std::set<int> doubted(cause.silent_before.begin(), cause.silent_before.end());
  if (cause.kind == Cause::Kind::kLoss) doubted.insert(cause.peers.begin(), cause.peers.end());
  if (cause.leaving) doubted.insert(cause.rank);
  doubted.erase(peers_.rank);
  Council::Summons summons;
  for (const Contact& each : peers_.contacts) {
    (doubted.contains(each.rank) ? summons.doubtful : summons.expected).push_back(each);
  }
  return summons;
}

std::string Inquiry::TestifyAtInquest(const Cause& cause) {
  Note(cause);
  const bool disputed = cause_.kind == Cause::Kind::kMismatch && cause_.about_call;
  Testimony now = handlers_.testify(disputed ? &cause_.call : nullptr);
  Testimony testimony = at_pause_.value_or(now);
  testimony.counterpart = std::move(now.counterpart);
  testimony.departed = std::move(now.departed);
  testimony.unreachable = std::move(now.unreachable);
  testimony.lost = {lost_.begin(), lost_.end()};
  if (cause_.kind > cause.kind || cause_.kind == Cause::Kind::kFault) testimony.cause = cause_;
  return Pack(testimony);
}

std::optional<std::string> Inquiry::Decide(const Topic& topic, const Cause& cause, const Roll& roll,
                                           std::chrono::milliseconds elapsed) {
  if (topic.kind == Topic::Kind::kStatus) {
    const bool complete = std::none_of(roll.begin(), roll.end(), [](const Answer& each) {
      return each.state == Answer::State::kSilent;
    });
    if (!complete && elapsed.count() < cause.patience_ms) return std::nullopt;
    if (const auto surveyor = surveyors_.extract(topic)) surveyor.mapped()(roll);
    return "";
  }
  std::optional<Verdict> verdict = Diagnose(cause, roll, peers_.contacts, elapsed);
  if (!verdict) return std::nullopt;
  if (topic.kind == Topic::Kind::kInquest && verdict->result == hcclTimeout) {
    verdict->sentence += "; raise HCCL_TIMEOUT if such a wait is to be expected";
  }
  return Pack(*verdict);
}

void Inquiry::LogWarning(const Verdict& verdict) {
  silent_at_warning_ = verdict.failed;
  const std::vector<Pending> pending = handlers_.testify(nullptr).pending;
  if (std::any_of(pending.begin(), pending.end(),
                  [](const Pending& each) { return each.stalled_ms > 0; })) {
    Log(LogLevel::kWarn, "rank %d: %s", peers_.rank, verdict.sentence);
  }
}

}  // namespace hccl
