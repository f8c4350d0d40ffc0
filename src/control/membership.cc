#include "control/membership.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "control/diagnosis.h"
#include "control/lease.h"
#include "control/quorum.h"

namespace hccl {
namespace {

using Way = Reconfiguration::Way;

// How long a spare, or the host of a lost rank, is given to answer.
constexpr std::chrono::milliseconds kPatience{1000};
static_assert(kPatience >= kLeaseTime);
// After this many early failures in a row, the same ranks are not given another try.
constexpr int kMostFutileRecoveries = 5;

std::string Describe(const Reconfiguration& reconfiguration) {
  if (reconfiguration.way == Way::kRecover) return "hcclCommRecover";
  return FormatText("hcclCommShrink without {%s}", absl::StrJoin(reconfiguration.excluded, ", "));
}

class MembershipBuilder {
 public:
  MembershipBuilder(const Reconfiguration& reconfiguration, const Answers& answers,
                    const Peers& peers)
      : reconfiguration_(reconfiguration),
        answers_(answers),
        peers_(peers),
        ranks_(static_cast<int>(peers.contacts.size())),
        excluded_(reconfiguration.excluded.begin(), reconfiguration.excluded.end()),
        lost_(reconfiguration.failed.begin(), reconfiguration.failed.end()) {
    const std::set<int> known_lost = lost_;
    for (int rank = 0; rank < std::ssize(answers); ++rank) {
      std::optional<JoinRequest> request = Unpack<JoinRequest>(answers[rank].statement);
      if (request && request->yields) {
        yielded_.insert(rank);
      } else if (request && !known_lost.contains(rank)) {
        lost_.insert(request->reconfiguration.failed.begin(),
                     request->reconfiguration.failed.end());
        requests_[rank] = *request;
      }
      if (request && rank < ranks_) Merge(request->evidence);
      if (StateOf(rank) == Answer::State::kGone) {
        lost_.insert(rank);
        last_end_ = std::max(last_end_, answers[rank].recorded);
      }
    }
    std::erase_if(lost_, [&](int rank) { return rank < 0 || rank >= ranks_; });
  }

  std::optional<Membership> Conclude(std::chrono::milliseconds elapsed) {
    if (const Status refusal = CheckProgress(); !refusal.ok()) return Refuse(refusal);
    if (const Status refusal = CheckRequests(); !refusal.ok()) return Refuse(refusal);
    std::vector<int32_t> missing;
    bool any_may_call = false;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (!Stays(rank) || requests_.contains(rank)) continue;
      missing.push_back(rank);
      any_may_call |= rank >= std::ssize(answers_) || !answers_[rank].unreachable;
    }
    const std::chrono::milliseconds deadline(
        any_may_call ? std::clamp<int64_t>(reconfiguration_.timeout_ms, 0, INT64_MAX / 2) : 0);
    if (elapsed < deadline) return std::nullopt;
    for (const int rank : missing) {
      if (reconfiguration_.way == Way::kRecover || StateOf(rank) == Answer::State::kSilent) {
        lost_.insert(rank);
      }
    }
    if (!missing.empty() && reconfiguration_.way != Way::kRecover) {
      return Refuse(Error(hcclTimeout, "%s did not call hcclCommShrink within %g s (HCCL_TIMEOUT)",
                          NameRanks(missing, peers_.contacts),
                          static_cast<double>(reconfiguration_.timeout_ms) / 1000));
    }
    if (reconfiguration_.way == Way::kShrink) return Build({});
    const StatusOr<JointQuorum> quorum = CountVotes();
    if (!quorum.ok()) {
      // The leader waits a little longer, because a late rank yields only after the deadline, and
      // the report that a process has ended takes time to arrive.
      if (elapsed < std::max(deadline, last_end_) + kPatience) return std::nullopt;
      return Membership{.error = EncodeError(quorum.status())};
    }
    if (elapsed < kPatience && (AwaitsSpares() || AwaitsLease())) return std::nullopt;
    return Build(*quorum);
  }

 private:
  Answer::State StateOf(int rank) const {
    return rank < std::ssize(answers_) ? answers_[rank].state : Answer::State::kSilent;
  }
  bool Stays(int rank) const { return !lost_.contains(rank) && !excluded_.contains(rank); }

  void Merge(const Evidence& evidence) {
    started_ |= evidence.started;
    fenced_.insert(evidence.fenced.begin(), evidence.fenced.end());
    witnessed_.insert(evidence.witnessed.begin(), evidence.witnessed.end());
    if (early_failure_.empty()) early_failure_ = evidence.early_failure;
    if (evidence.suspect < ranks_) suspect_ = std::max(suspect_, evidence.suspect);
  }

  int FutileRecoveries() const {
    const bool is_futile = !early_failure_.empty() && lost_.empty() && excluded_.empty();
    return is_futile ? peers_.futile_recoveries + 1 : 0;
  }

  // If the same failure keeps coming back, its suspect is dropped. With no suspect, recovery is
  // refused, but only once all ranks have answered: the rank at fault names no suspect, and a rank
  // that does not answer is dropped anyway.
  Status CheckProgress() {
    const bool all_have_called =
        std::distance(requests_.begin(), requests_.lower_bound(ranks_)) == ranks_;
    if (reconfiguration_.way == Way::kShrink || !all_have_called ||
        FutileRecoveries() < kMostFutileRecoveries) {
      return OkStatus();
    }
    if (suspect_ >= 0 && ranks_ > 1) {
      lost_.insert(suspect_);
      return OkStatus();
    }
    return Error(hcclRemoteError,
                 "the same ranks have failed %d times in a row, so recovery does not help; remove "
                 "the cause, which last was: %s",
                 kMostFutileRecoveries, early_failure_);
  }

  Membership Refuse(const Status& error) const {
    return {.error = EncodeError(error), .lost = {lost_.begin(), lost_.end()}};
  }

  Status CheckRequests() const {
    for (const auto& [rank, request] : requests_) {
      if (rank >= ranks_ || lost_.contains(rank)) continue;
      if (!request.error.empty()) return DecodeError(request.error);
      if (request.reconfiguration.way != reconfiguration_.way ||
          request.reconfiguration.excluded != reconfiguration_.excluded) {
        return Error(hcclMismatch, "rank %d called %s, but another called %s", rank,
                     Describe(request.reconfiguration), Describe(reconfiguration_));
      }
    }
    std::vector<int32_t> overlooked;
    std::set_difference(lost_.begin(), lost_.end(), excluded_.begin(), excluded_.end(),
                        std::back_inserter(overlooked));
    if (overlooked.empty() || reconfiguration_.way == Way::kRecover) return OkStatus();
    return Error(hcclRemoteError, "%s; exclude all that hcclCommGetFailedRanks now lists",
                 NameRanks(overlooked, peers_.contacts, " has failed"));
  }

  StatusOr<JointQuorum> CountVotes() const {
    std::vector<Vote> votes;
    bool one_gave_up = false;
    for (int rank = 0; rank < ranks_; ++rank) {
      const bool yields = yielded_.contains(rank);
      if (Stays(rank)) {
        votes.push_back(Vote::kFor);
      } else if (witnessed_.contains(rank) || (yields && excluded_.contains(rank))) {
        votes.push_back(Vote::kAbstained);
      } else {
        votes.push_back(Vote::kAgainst);
        // A leader that leaves itself out knows that it has given up.
        one_gave_up |= yields || fenced_.contains(rank) || rank == peers_.rank;
      }
    }
    return CheckQuorum(votes, one_gave_up, started_ ? JointQuorum{} : peers_.joint_quorum);
  }

  // A silent rank is dropped only once its lease has expired. A diagnosis has waited for that.
  bool AwaitsLease() const {
    const std::set<int> failed(reconfiguration_.failed.begin(), reconfiguration_.failed.end());
    for (int rank = 0; rank < ranks_; ++rank) {
      if (StateOf(rank) == Answer::State::kSilent && !failed.contains(rank)) return true;
    }
    return false;
  }

  bool AwaitsSpares() const {
    if (reconfiguration_.way != Way::kRecover) return false;
    size_t ready = 0;
    bool any_late = false;
    for (int spare = ranks_; spare < ranks_ + std::ssize(peers_.spares); ++spare) {
      ready += requests_.count(spare);
      any_late |= StateOf(spare) != Answer::State::kGone && !requests_.contains(spare);
    }
    return any_late && ready < lost_.size();
  }

  Membership Build(const JointQuorum& quorum) const {
    Membership membership = {.lost = {lost_.begin(), lost_.end()},
                             .place_count = peers_.place_count,
                             .joint_quorum = quorum,
                             .futile_recoveries = FutileRecoveries()};
    auto spare = requests_.lower_bound(ranks_);
    std::set<int> promoted;
    for (int rank = 0; rank < ranks_; ++rank) {
      const auto new_rank = static_cast<int32_t>(membership.members.size());
      if (Stays(rank)) {
        membership.members.push_back(
            {requests_.at(rank).contact, requests_.at(rank).peer_info, peers_.places[rank]});
        if (started_ || !peers_.joint_quorum.IsNewcomer(rank)) continue;
        membership.joint_quorum.newcomers.push_back(new_rank);
      } else if (reconfiguration_.way == Way::kRecover && spare != requests_.end()) {
        membership.members.push_back({spare->second.contact, spare->second.peer_info,
                                      peers_.places[rank], /*was_spare=*/true});
        promoted.insert(spare++->first);
        membership.joint_quorum.newcomers.push_back(new_rank);
      }
    }
    membership.generation = ((peers_.generation >> 32) + 1) << 32 |
                            std::hash<std::string>()(Pack(membership.members)) >> 32;
    for (int i = 0; i < std::ssize(peers_.spares) && reconfiguration_.way != Way::kShrink; ++i) {
      if (!promoted.contains(ranks_ + i) && StateOf(ranks_ + i) != Answer::State::kGone) {
        membership.spares.push_back(peers_.spares[i]);
      }
    }
    return membership;
  }

  const Reconfiguration& reconfiguration_;
  const Answers& answers_;
  const Peers& peers_;
  const int ranks_;
  const std::set<int> excluded_;
  std::set<int> lost_;
  std::map<int, JoinRequest> requests_;
  std::set<int> yielded_;
  std::chrono::milliseconds last_end_{0};  // When the leader last heard that a process has gone.

  // These merge the evidence of all ranks that answered.
  bool started_ = false;
  std::set<int> fenced_;
  std::set<int> witnessed_;
  std::string early_failure_;
  int32_t suspect_ = -1;
};

}  // namespace

std::optional<int> Membership::RankOf(const Contact& contact) const {
  const auto found = std::find_if(members.begin(), members.end(), [&](const MemberInfo& each) {
    return each.contact.token == contact.token;
  });
  if (found == members.end()) return std::nullopt;
  return static_cast<int>(found - members.begin());
}

std::optional<Membership> DecideMembership(const Reconfiguration& reconfiguration,
                                           const Answers& answers, const Peers& peers,
                                           std::chrono::milliseconds elapsed) {
  return MembershipBuilder(reconfiguration, answers, peers).Conclude(elapsed);
}

}  // namespace hccl
