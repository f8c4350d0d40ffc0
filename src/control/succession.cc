#include "control/succession.h"

#include <algorithm>

namespace hccl {
namespace {

constexpr size_t kCouncilsKept = 16;
// The news of the next communicator may arrive just after the last one has gone.
constexpr std::chrono::milliseconds kWaitForNews{300};

Regrouping RegroupingIn(const std::string& question) {
  return Unpack<Regrouping>(question).value_or(Regrouping{});
}

// The number of a topic is a series, and then the attempt within that.
bool EndsCommunicator(const Topic& topic) { return topic.number >> 32 == 0; }

}  // namespace

// A healthy communicator may be shrunk again and again, and excluded ranks do not count along. So
// each set of them has a series of its own.
Topic Succession::NextTopic(const Regrouping& regrouping) {
  const uint64_t series = regrouping.way == Regrouping::Way::kShrink
                              ? std::hash<std::string>()(Pack(regrouping.excluded)) >> 32 | 1
                              : 0;
  return {Topic::Kind::kRegrouping, peers_.generation, series << 32 | ++attempts_[series]};
}

void Succession::Offer(const Bid& bid, Done done) {
  done_ = std::move(done);
  bid_ = bid;
  const Topic topic = NextTopic(bid.regrouping);
  offered_ = topic;
  Council& council = *CouncilFor(topic);
  if (const auto& outcome = council.outcome()) return OnOutcome(topic, *outcome);
  council.Restate();
  council.Convene(Pack(bid.regrouping));
}

void Succession::WaitAsSpare(const Bid& bid, const Seating& seating, Done done) {
  done_ = std::move(done);
  bid_ = bid;
  is_spare_ = true;
  watched_ = seating;
  Watch(0);
  // A rank may have died already.
  for (const auto& [topic, council] : std::map(councils_)) {
    council->Restate();
    if (const auto& outcome = council->outcome()) OnOutcome(topic, *outcome);
  }
}

Council* Succession::CouncilFor(const Topic& topic) {
  if (const auto found = councils_.find(topic); found != councils_.end())
    return found->second.get();
  if (!peers_.contacts.empty() && topic.generation != peers_.generation) return nullptr;
  if (councils_.size() >= kCouncilsKept) {
    std::erase_if(councils_, [](const auto& each) { return each.second->adjourned(); });
  }
  const auto council = std::make_shared<Council>(loop_, topic, peers_.rank, AgendaFor(topic));
  councils_[topic] = council;
  // A rank that was cut off may try again and again. It must not find the others gone.
  if (final_outcome_ && EndsCommunicator(topic)) council->Conclude(*final_outcome_);
  return council.get();
}

Council::Agenda Succession::AgendaFor(const Topic& topic) {
  return {
      .link_timeout = link_timeout_,
      .summon =
          [this, topic](const std::string& question) {
            return topic.generation == peers_.generation ? Summon(RegroupingIn(question))
                                                         : Council::Summons{};
          },
      .testify = [this, topic](const std::string& question,
                               int rank) { return Testify(topic, RegroupingIn(question), rank); },
      .decide = [this](const std::string& question, const Roll& roll,
                       auto elapsed) -> std::optional<std::string> {
        const auto seating = Arrange(RegroupingIn(question), roll, peers_, elapsed);
        if (!seating) return std::nullopt;
        return Pack(*seating);
      },
      .conclude = [this, topic](const std::string& outcome) { OnOutcome(topic, outcome); }};
}

bool Succession::IsLeftOut(const Topic& topic, const Regrouping& asked) {
  const auto lists_this_rank = [&](const std::vector<int32_t>& ranks) {
    return std::count(ranks.begin(), ranks.end(), peers_.rank) > 0;
  };
  // Ranks that hold this one to have failed may themselves be the ones that were cut off.
  if (topic.generation != peers_.generation || peers_.contacts.empty() ||
      lists_this_rank(asked.failed)) {
    return false;
  }
  if (asked.way != Regrouping::Way::kRecover) {
    return asked.way == Regrouping::Way::kShrinkBroken && lists_this_rank(asked.excluded);
  }
  const auto now = EventLoop::Clock::now();
  const auto waited = now - first_asked_.try_emplace(topic, now).first->second;
  return std::chrono::floor<std::chrono::milliseconds>(waited).count() >= asked.timeout_ms;
}

std::string Succession::Testify(const Topic& topic, const Regrouping& asked, int rank) {
  if (done_ && (is_spare_ ? rank >= asked.ranks : offered_ == topic)) {
    bid_.evidence = handlers_.testify();
    return Pack(bid_);
  }
  if (!done_ && IsLeftOut(topic, asked)) {
    yielded_.insert(topic);
    return Pack(Bid{.evidence = handlers_.testify(), .yields = true});
  }
  if (broken_.ok() || asked.way != Regrouping::Way::kShrink) return "";
  return Pack(Bid{.regrouping = asked, .error = EncodeError(broken_)});
}

// Those who are dropped are called too, so that they learn of it.
Council::Summons Succession::Summon(const Regrouping& regrouping) const {
  std::set<int> dropped(regrouping.excluded.begin(), regrouping.excluded.end());
  dropped.insert(regrouping.failed.begin(), regrouping.failed.end());
  Council::Summons summons;
  for (const Contact& each : peers_.contacts) {
    (dropped.contains(each.rank) ? summons.doubtful : summons.expected).push_back(each);
  }
  if (regrouping.way == Regrouping::Way::kShrink) return {summons.expected};
  int number = static_cast<int>(peers_.contacts.size());
  for (Contact spare : peers_.spares) {
    spare.rank = number++;
    summons.doubtful.push_back(spare);
  }
  return summons;
}

void Succession::OnOutcome(const Topic& topic, const std::string& outcome) {
  const Seating seating = Unpack<Seating>(outcome).value_or(
      Seating{.error = EncodeError(Error(hcclInternalError, "a seating cannot be read"))});
  first_asked_.erase(topic);
  yielded_.erase(topic);
  if (!is_spare_) {
    if (EndsCommunicator(topic) && topic.generation == peers_.generation) {
      handlers_.learn(seating);
      if (seating.error.empty() && !final_outcome_) {
        // A rank joins one successor at most, so this also ends any other attempt.
        final_outcome_ = outcome;
        for (const auto& [other, council] : std::map(councils_)) {
          if (EndsCommunicator(other) && other.generation == topic.generation)
            council->Conclude(outcome);
        }
      }
    }
    if (offered_ != topic) return;
    return seating.error.empty() ? Finish(seating) : Finish(DecodeError(seating.error));
  }
  if (!seating.error.empty() || seating.generation <= watched_.generation) return;
  if (seating.RankOf(bid_.contact)) return Finish(seating);
  watched_ = seating;
  Watch(0);
}

void Succession::Finish(const StatusOr<Seating>& seating) {
  is_spare_ = false;
  vigil_.reset();
  if (done_) std::exchange(done_, nullptr)(seating);
}

void Succession::Watch(size_t rank) {
  vigil_.reset();
  if (rank == watched_.seats.size()) {
    return loop_.After(kWaitForNews, IfAlive(this, [](Succession& self) {
                         if (self.is_spare_ && self.vigil_ == nullptr) self.Finish(Seating{});
                       }));
  }
  vigil_ = Connection::Dial(loop_, watched_.seats[rank].contact);
  vigil_->KeepAlive(link_timeout_);
  vigil_->SetHandlers(nullptr,
                      IfAlive(this, [rank](Succession& self, const Connection::Ptr& /*ended*/,
                                           const Status& /*why*/) { self.Watch(rank + 1); }));
  vigil_->Send(MessageType::kWatch);
}

}  // namespace hccl
