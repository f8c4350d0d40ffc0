// A member's part in replacing its communicator.
#include "control/member.h"

namespace hccl {

Status Dropped(int rank) {
  return Error(hcclRemoteError, "the others have dropped rank %d, and go on without it", rank);
}

void Member::Regroup(Bid bid, Succession::Done done) {
  Regrouping& regrouping = bid.regrouping;
  if (regrouping.way != Regrouping::Way::kShrink) {
    if (!superseded_.ok()) return done(superseded_);
    if (failed_.contains(peers_.rank) || succession_->has_yielded())
      return done(Dropped(peers_.rank));
    // An inquest that is under way will tell the others, and with a better reason.
    const Status ended = Error(hcclAborted, "rank %d is replacing the communicator", peers_.rank);
    if (inquiry_.opened()) Conclude(Verdict::Of(ended));
    if (error_.ok()) FailHere(ended, /*leaving=*/false);
    regrouping.failed = failed();
    lease_->Fence({regrouping.excluded.begin(), regrouping.excluded.end()});
    loop_.After(std::chrono::milliseconds(regrouping.timeout_ms),
                IfAlive(this, &Member::OnLongRegrouping));
  }
  regrouping.ranks = static_cast<int>(peers_.contacts.size());
  succession_->Offer(bid, std::move(done));
}

// Whoever is still frozen is about to be dropped.
void Member::OnLongRegrouping() {
  if (!succession_->is_waiting()) return;
  std::set<int> all;
  for (const Contact& each : peers_.contacts) all.insert(each.rank);
  lease_->Fence(all);
}

void Member::OnFenced() {
  is_fenced_ = true;
  failed_.insert(peers_.rank);
  succession_->Cancel(Dropped(peers_.rank));
}

Evidence Member::GatherEvidence() {
  const Verdict failure = early_failure_.value_or(Verdict{});
  return {tree_->started(), lease_->witnessed(), lease_->Fenced(), failure.sentence,
          failure.suspect};
}

void Member::OnSeating(const Seating& seating) {
  failed_.insert(seating.lost.begin(), seating.lost.end());
  if (!seating.error.empty() || peers_.contacts.empty()) return;
  std::set<int> kept_places;
  for (const Seated& each : seating.seats) {
    if (!each.was_spare) kept_places.insert(each.place);
  }
  std::set<int> left_out;
  for (int rank = 0; rank < std::ssize(peers_.places); ++rank) {
    if (!kept_places.contains(peers_.places[rank])) left_out.insert(rank);
  }
  lease_->Retire(left_out);
  const bool seated = !left_out.contains(peers_.rank);
  superseded_ = seated ? Error(hcclInvalidUsage, "the communicator has already been replaced")
                       : Dropped(peers_.rank);
  if (!seated) Conclude(Verdict::Of(superseded_));
}

void Member::WaitAsSpare(const std::string& card, const Seating& seating, Succession::Done done) {
  if (!error_.ok()) return done(error_);
  succession_->WaitAsSpare({.contact = contact_, .card = card}, seating, std::move(done));
}

}  // namespace hccl
