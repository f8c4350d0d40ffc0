#include "control/reconfigurer.h"

#include <algorithm>

namespace hccl {
namespace {

constexpr size_t kAgreementsKept = 16;
// A spare may learn of the next communicator just after the last rank of the old one has closed.
constexpr std::chrono::milliseconds kWaitForNews{300};

Reconfiguration ReconfigurationIn(const std::string& question) {
  return Unpack<Reconfiguration>(question).value_or(Reconfiguration{});
}

// A topic's number holds a series in its high half and an attempt in its low half. Series 0 is for
// replacing a broken communicator.
bool EndsCommunicator(const Topic& topic) { return topic.number >> 32 == 0; }

}  // namespace

// A healthy communicator may be shrunk many times, and excluded ranks do not see those attempts. So
// each set of excluded ranks numbers its attempts in a series of its own.
Topic Reconfigurer::NextTopic(const Reconfiguration& reconfiguration) {
  const uint64_t series = reconfiguration.way == Reconfiguration::Way::kShrink
                              ? std::hash<std::string>()(Pack(reconfiguration.excluded)) >> 32 | 1
                              : 0;
  return {Topic::Kind::kReconfiguration, peers_.generation, series << 32 | ++attempts_[series]};
}

void Reconfigurer::Offer(const JoinRequest& request, Done done) {
  done_ = std::move(done);
  request_ = request;
  const Topic topic = NextTopic(request.reconfiguration);
  offered_ = topic;
  Agreement& agreement = *AgreementFor(topic);
  if (const auto& outcome = agreement.outcome()) return OnOutcome(topic, *outcome);
  agreement.RefreshAnswer();
  agreement.Start(Pack(request.reconfiguration));
}

void Reconfigurer::WaitAsSpare(const JoinRequest& request, const Membership& membership,
                               Done done) {
  done_ = std::move(done);
  request_ = request;
  is_spare_ = true;
  watched_ = membership;
  Watch(0);
  // A rank may have died already.
  for (const auto& [topic, agreement] : std::map(agreements_)) {
    agreement->RefreshAnswer();
    if (const auto& outcome = agreement->outcome()) OnOutcome(topic, *outcome);
  }
}

Agreement* Reconfigurer::AgreementFor(const Topic& topic) {
  if (const auto found = agreements_.find(topic); found != agreements_.end())
    return found->second.get();
  if (!peers_.contacts.empty() && topic.generation != peers_.generation) return nullptr;
  if (agreements_.size() >= kAgreementsKept) {
    std::erase_if(agreements_, [](const auto& each) { return each.second->stopped(); });
  }
  const auto agreement = std::make_shared<Agreement>(loop_, topic, peers_.rank, OptionsFor(topic));
  agreements_[topic] = agreement;
  // A rank that was cut off may retry many times, and must get an answer each time, or it would
  // take the others for dead.
  if (final_outcome_ && EndsCommunicator(topic)) agreement->Conclude(*final_outcome_);
  return agreement.get();
}

Agreement::Options Reconfigurer::OptionsFor(const Topic& topic) {
  return {.link_timeout = link_timeout_,
          .list_participants =
              [this, topic](const std::string& question) {
                return topic.generation == peers_.generation
                           ? ListParticipants(ReconfigurationIn(question))
                           : Agreement::Participants{};
              },
          .report_state =
              [this, topic](const std::string& question, int rank) {
                return ReportState(topic, ReconfigurationIn(question), rank);
              },
          .decide = [this](const std::string& question, const Answers& answers,
                           auto elapsed) -> std::optional<std::string> {
            const auto membership =
                DecideMembership(ReconfigurationIn(question), answers, peers_, elapsed);
            if (!membership) return std::nullopt;
            return Pack(*membership);
          },
          .conclude = [this, topic](const std::string& outcome) { OnOutcome(topic, outcome); }};
}

bool Reconfigurer::IsLeftOut(const Topic& topic, const Reconfiguration& asked) {
  const auto lists_this_rank = [&](const std::vector<int32_t>& ranks) {
    return std::count(ranks.begin(), ranks.end(), peers_.rank) > 0;
  };
  // Ranks that consider this one failed may themselves be the ones that were cut off.
  if (topic.generation != peers_.generation || peers_.contacts.empty() ||
      lists_this_rank(asked.failed)) {
    return false;
  }
  if (asked.way != Reconfiguration::Way::kRecover) {
    return asked.way == Reconfiguration::Way::kShrinkBroken && lists_this_rank(asked.excluded);
  }
  const auto now = EventLoop::Clock::now();
  const auto waited = now - first_asked_.try_emplace(topic, now).first->second;
  return std::chrono::floor<std::chrono::milliseconds>(waited).count() >= asked.timeout_ms;
}

std::string Reconfigurer::ReportState(const Topic& topic, const Reconfiguration& asked, int rank) {
  if (done_ && (is_spare_ ? rank >= asked.ranks : offered_ == topic)) {
    request_.evidence = handlers_.report_state();
    return Pack(request_);
  }
  if (!done_ && IsLeftOut(topic, asked)) {
    yielded_.insert(topic);
    return Pack(JoinRequest{.evidence = handlers_.report_state(), .yields = true});
  }
  if (broken_.ok() || asked.way != Reconfiguration::Way::kShrink) return "";
  return Pack(JoinRequest{.reconfiguration = asked, .error = EncodeError(broken_)});
}

// The ranks to be dropped take part too, so that they learn of it.
Agreement::Participants Reconfigurer::ListParticipants(
    const Reconfiguration& reconfiguration) const {
  std::set<int> dropped(reconfiguration.excluded.begin(), reconfiguration.excluded.end());
  dropped.insert(reconfiguration.failed.begin(), reconfiguration.failed.end());
  Agreement::Participants participants;
  for (const Contact& each : peers_.contacts) {
    (dropped.contains(each.rank) ? participants.doubtful : participants.expected).push_back(each);
  }
  if (reconfiguration.way == Reconfiguration::Way::kShrink) return {participants.expected};
  int number = static_cast<int>(peers_.contacts.size());
  for (Contact spare : peers_.spares) {
    spare.rank = number++;
    participants.doubtful.push_back(spare);
  }
  return participants;
}

void Reconfigurer::OnOutcome(const Topic& topic, const std::string& outcome) {
  const Membership membership = Unpack<Membership>(outcome).value_or(
      Membership{.error = EncodeError(Error(hcclInternalError, "a membership cannot be read"))});
  first_asked_.erase(topic);
  yielded_.erase(topic);
  if (!is_spare_) {
    if (EndsCommunicator(topic) && topic.generation == peers_.generation) {
      handlers_.learn(membership);
      if (membership.error.empty() && !final_outcome_) {
        // A rank joins one successor at most, so this also ends any other attempt.
        final_outcome_ = outcome;
        for (const auto& [other, agreement] : std::map(agreements_)) {
          if (EndsCommunicator(other) && other.generation == topic.generation)
            agreement->Conclude(outcome);
        }
      }
    }
    if (offered_ != topic) return;
    return membership.error.empty() ? Finish(membership) : Finish(DecodeError(membership.error));
  }
  if (!membership.error.empty() || membership.generation <= watched_.generation) return;
  if (membership.RankOf(request_.contact)) return Finish(membership);
  watched_ = membership;
  Watch(0);
}

void Reconfigurer::Finish(const StatusOr<Membership>& membership) {
  is_spare_ = false;
  watch_connection_.reset();
  if (done_) std::exchange(done_, nullptr)(membership);
}

void Reconfigurer::Watch(size_t rank) {
  watch_connection_.reset();
  if (rank == watched_.members.size()) {
    return loop_.After(kWaitForNews, IfAlive(this, [](Reconfigurer& self) {
                         if (self.is_spare_ && self.watch_connection_ == nullptr)
                           self.Finish(Membership{});
                       }));
  }
  watch_connection_ = Connection::Dial(loop_, watched_.members[rank].contact);
  watch_connection_->KeepAlive(link_timeout_);
  watch_connection_->SetHandlers(
      nullptr, IfAlive(this, [rank](Reconfigurer& self, const Connection::Ptr& /*ended*/,
                                    const Status& /*why*/) { self.Watch(rank + 1); }));
  watch_connection_->Send(MessageType::kWatch);
}

}  // namespace hccl
