// The methods of Member that take part in reconfiguration.
#include "control/member.h"

namespace hccl {

Status Dropped(int rank) {
  return Error(hcclRemoteError, "the others have dropped rank %d, and go on without it", rank);
}

void Member::Reconfigure(JoinRequest request, Reconfigurer::Done done) {
  Reconfiguration& reconfiguration = request.reconfiguration;
  if (reconfiguration.way != Reconfiguration::Way::kShrink) {
    if (!superseded_.ok()) return done(superseded_);
    if (failed_.contains(peers_.rank) || reconfigurer_->has_yielded())
      return done(Dropped(peers_.rank));
    // A diagnosis that is under way will tell the others, and with a better reason.
    const Status ended = Error(hcclAborted, "rank %d is replacing the communicator", peers_.rank);
    if (diagnoser_.opened()) Conclude(Diagnosis::Of(ended));
    if (error_.ok()) FailHere(ended, /*leaving=*/false);
    reconfiguration.failed = failed();
    lease_->Fence({reconfiguration.excluded.begin(), reconfiguration.excluded.end()});
    loop_.After(std::chrono::milliseconds(reconfiguration.timeout_ms),
                IfAlive(this, &Member::OnSlowReconfiguration));
  }
  reconfiguration.ranks = static_cast<int>(peers_.contacts.size());
  reconfigurer_->Offer(request, std::move(done));
}

// The timeout has passed, so any rank that is still frozen is fenced before it is dropped.
void Member::OnSlowReconfiguration() {
  if (!reconfigurer_->is_waiting()) return;
  std::set<int> all;
  for (const Contact& each : peers_.contacts) all.insert(each.rank);
  lease_->Fence(all);
}

void Member::OnFenced() {
  is_fenced_ = true;
  failed_.insert(peers_.rank);
  reconfigurer_->Cancel(Dropped(peers_.rank));
}

Evidence Member::GatherEvidence() {
  const Diagnosis failure = early_failure_.value_or(Diagnosis{});
  return {tree_->started(), lease_->witnessed(), lease_->Fenced(), failure.message,
          failure.suspect};
}

void Member::OnMembership(const Membership& membership) {
  failed_.insert(membership.lost.begin(), membership.lost.end());
  if (!membership.error.empty() || peers_.contacts.empty()) return;
  std::set<int> kept_places;
  for (const MemberInfo& each : membership.members) {
    if (!each.was_spare) kept_places.insert(each.place);
  }
  std::set<int> left_out;
  for (int rank = 0; rank < std::ssize(peers_.places); ++rank) {
    if (!kept_places.contains(peers_.places[rank])) left_out.insert(rank);
  }
  lease_->Retire(left_out);
  const bool is_member = !left_out.contains(peers_.rank);
  superseded_ = is_member ? Error(hcclInvalidUsage, "the communicator has already been replaced")
                          : Dropped(peers_.rank);
  if (!is_member) Conclude(Diagnosis::Of(superseded_));
}

void Member::WaitAsSpare(const std::string& peer_info, const Membership& membership,
                         Reconfigurer::Done done) {
  if (!error_.ok()) return done(error_);
  reconfigurer_->WaitAsSpare({.contact = contact_, .peer_info = peer_info}, membership,
                             std::move(done));
}

}  // namespace hccl
