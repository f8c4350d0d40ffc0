// One process's presence in a communicator, on the event loop. It answers the other ranks' calls,
// hands each to the part that it concerns, and latches the communicator's first error.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "control/connector.h"
#include "control/inquiry.h"
#include "control/lease.h"
#include "control/listener.h"
#include "control/prober.h"
#include "control/registrant.h"
#include "control/succession.h"
#include "control/tree.h"

namespace hccl {

class StatusDesk;

// The error of a rank that the others have given up for lost.
Status Dropped(int rank);

class Member : public std::enable_shared_from_this<Member> {
 public:
  // Each stage of start-up ends with one call of it.
  using Done = std::function<void(const Status&)>;

  static std::shared_ptr<Member> Make(EventLoop& loop, const Identity& identity);
  Member(EventLoop& loop, const Identity& identity);

  // Start-up: Listen, then Join or TakeSeat, then Start.
  Status Listen(const Address& address);
  // Registers, and waits for everyone's cards. A rank that has an error to give instead declines.
  void Join(const StatusOr<std::string>& card, Done done);
  std::vector<std::string> TakeCards() { return std::move(cards_); }
  // Before TakeSeat, if no rank can have given this one up by `time`.
  void StartLeaseAt(Lease::Time time) { lease_start_ = time; }
  // `predecessor` is kept, to tell the seating to those who have missed it.
  void TakeSeat(const Seating& seating, std::shared_ptr<Member> predecessor);
  // Waits until all ranks have called it. A meeting that carries no data has no data plane.
  void Start(DataPlane* data_plane, const std::string& name, Done done);

  const Contact& contact() const { return contact_; }
  const Peers& peers() const { return peers_; }
  uint64_t id() const { return std::hash<std::string>()(BytesOf(peers_.contacts[0].token)) >> 32; }
  std::vector<int32_t> failed() const { return {failed_.begin(), failed_.end()}; }
  const std::set<int>& out_of_reach() const { return tree_->out_of_reach(); }

  void Connect(int peer);
  Prober& prober() { return *prober_; }
  void Warn(const Cause& stall, EventLoop::Clock::duration stalled) {
    inquiry_.Warn(stall, stalled);
  }

  // Only the first error counts. A fault of this rank's own ends its work at once. Anything else
  // pauses it, until the ranks have found the culprit.
  void Fail(const Status& error);
  void Raise(Cause cause);
  void Conclude(const Verdict& verdict);
  // `owner` has the same ranks, and this fails with it. So one inquest serves both.
  void LeaveLossesTo(Member& owner) { owner_ = owner.weak_from_this(); }

  void Regroup(Bid bid, Succession::Done done);
  // For ranks that have failed in a communicator that was meant to replace this one.
  void NoteFailed(int rank) { failed_.insert(rank); }
  // Not OK once this rank has aborted the communicator, even if that was not its first error.
  const Status& aborted() const { return aborted_; }
  // Whether its only error is that a rank is already replacing it, which that rank's program asked
  // for.
  bool ended_on_request() const { return ended_on_request_; }
  // Whether another rank has dropped this one while it was frozen. See control/lease.h.
  bool is_fenced() const { return is_fenced_; }
  void WaitAsSpare(const std::string& card, const Seating& seating, Succession::Done done);

  // The end of this process will be no death.
  void SayGoodbye();
  // The same, and the data plane is not called again.
  void Leave();

 private:
  void OnCaller(const Connection::Ptr& connection, Message& message);
  void OnCouncilCall(const Connection::Ptr& connection, Message& message);
  void OnNews(Message& message);
  void OnTable(absl::string_view table);
  void OnLateTable();
  void OnGo();
  void OnLoss(int rank, const Status& why);
  void OnStartUpFailure(const Status& error);
  void OnSeating(const Seating& seating);
  void OnFenced();
  void OnLongRegrouping();
  Evidence GatherEvidence();
  void OnOutOfMemory();
  void Hear(const Cause& cause);
  void FailHere(const Status& error, bool leaving);
  Testimony Testify(const Label* call);
  void Tick();
  void FinishStage(const Status& status);

  EventLoop& loop_;
  const Identity identity_;
  Contact contact_;
  Peers peers_;
  std::vector<std::shared_ptr<Listener>> listeners_;
  std::shared_ptr<Tree> tree_;
  Inquiry inquiry_;
  std::shared_ptr<Succession> succession_;
  std::shared_ptr<Lease> lease_;
  std::shared_ptr<Prober> prober_;
  std::shared_ptr<Connector> connector_;
  std::shared_ptr<StatusDesk> status_desk_;
  std::shared_ptr<Member> predecessor_;
  std::weak_ptr<Member> owner_;
  std::set<Connection::Ptr> watchers_;
  DataPlane* data_plane_ = nullptr;
  std::string name_;
  bool left_ = false;

  Status error_;
  Status aborted_;
  bool ended_on_request_ = false;
  bool is_fenced_ = false;
  std::set<int> failed_;
  std::optional<Verdict> early_failure_;
  Status superseded_;  // Why the communicator cannot be regrouped again.

  // Start-up.
  Done done_;
  EventLoop::Clock::time_point begun_ = EventLoop::Clock::now();
  std::shared_ptr<Registrant> registrant_;
  std::optional<Lease::Time> lease_start_;
  Lease::Time ready_at_{};
  size_t card_size_ = 0;
  std::vector<std::string> cards_;
};

}  // namespace hccl
