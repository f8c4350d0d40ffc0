// One process's control-plane state for one communicator. It lives on the event loop, dispatches
// the other ranks' messages to its parts, and latches the communicator's first error.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "control/connector.h"
#include "control/diagnoser.h"
#include "control/lease.h"
#include "control/listener.h"
#include "control/prober.h"
#include "control/reconfigurer.h"
#include "control/registrant.h"
#include "control/tree.h"

namespace hccl {

class StatusServer;

// The error of a rank that the others have given up for lost.
Status Dropped(int rank);

class Member : public std::enable_shared_from_this<Member> {
 public:
  // This is called once at the end of each stage of start-up.
  using Done = std::function<void(const Status&)>;

  static std::shared_ptr<Member> Make(EventLoop& loop, const Identity& identity);
  Member(EventLoop& loop, const Identity& identity);

  // Start-up: Listen, then Join or AdoptMembership, then Start.
  Status Listen(const Address& address);
  // Registers at the rendezvous, and waits for every rank's peer info. If `peer_info` is an error,
  // the rank declines, and all ranks get that error.
  void Join(const StatusOr<std::string>& peer_info, Done done);
  std::vector<std::string> TakePeerInfos() { return std::move(peer_infos_); }
  // Call this before AdoptMembership, if no rank can have dropped this one by `time`.
  void StartLeaseAt(Lease::Time time) { lease_start_ = time; }
  // `predecessor` is kept, so that it can send the membership to ranks that have missed it.
  void AdoptMembership(const Membership& membership, std::shared_ptr<Member> predecessor);
  // This is a barrier over all ranks. `data_plane` is null if the ranks only exchange peer info.
  void Start(DataPlane* data_plane, const std::string& name, Done done);

  const Contact& contact() const { return contact_; }
  const Peers& peers() const { return peers_; }
  uint64_t id() const { return std::hash<std::string>()(BytesOf(peers_.contacts[0].token)) >> 32; }
  std::vector<int32_t> failed() const { return {failed_.begin(), failed_.end()}; }
  const std::set<int>& out_of_reach() const { return tree_->out_of_reach(); }

  void Connect(int worker, int peer);
  Prober& prober() { return *prober_; }
  void Warn(const Symptom& stall, EventLoop::Clock::duration stalled) {
    diagnoser_.Warn(stall, stalled);
  }

  // Only the first error counts. A fault of this rank's own ends its work at once. Anything else
  // pauses it, until the ranks have found the culprit.
  void Fail(const Status& error);
  void Raise(Symptom symptom);
  void Conclude(const Diagnosis& diagnosis);

  void Reconfigure(JoinRequest request, Reconfigurer::Done done);
  // Records a rank that has failed in a communicator that was meant to replace this one.
  void NoteFailed(int rank) { failed_.insert(rank); }
  // Not OK once this rank has aborted the communicator, even if that was not its first error.
  const Status& aborted() const { return aborted_; }
  // Whether the communicator ended only because some rank's program asked to abort or replace it.
  bool ended_on_request() const { return ended_on_request_; }
  // Whether another rank has dropped this one while it was frozen. See control/lease.h.
  bool is_fenced() const { return is_fenced_; }
  void WaitAsSpare(const std::string& peer_info, const Membership& membership,
                   Reconfigurer::Done done);

  // Tells the neighbours that this rank leaves on purpose, so that they do not report it as dead.
  void AnnounceLeave();
  // Does what AnnounceLeave does, and never calls the data plane again.
  void Leave();

 private:
  void OnCaller(const Connection::Ptr& connection, Message& message);
  void OnAgreementMessage(const Connection::Ptr& connection, Message& message);
  bool IsRunning() const { return data_plane_ != nullptr && error_.ok(); }
  std::shared_ptr<Connector> ConnectorOf(int worker);
  void OnTreeMessage(Message& message);
  void OnTable(absl::string_view table);
  void OnLateTable();
  void OnGo();
  void OnLoss(int rank, const Status& why);
  void OnStartUpFailure(const Status& error);
  void OnMembership(const Membership& membership);
  void OnFenced();
  void OnSlowReconfiguration();
  Evidence GatherEvidence();
  void OnOutOfMemory();
  void Hear(const Symptom& symptom);
  void FailHere(const Status& error, bool leaving);
  RankReport ReportState(const Label* call);
  void Tick();
  void FinishStage(const Status& status);

  EventLoop& loop_;
  const Identity identity_;
  Contact contact_;
  Peers peers_;
  std::vector<std::shared_ptr<Listener>> listeners_;
  std::shared_ptr<Tree> tree_;
  Diagnoser diagnoser_;
  std::shared_ptr<Reconfigurer> reconfigurer_;
  std::shared_ptr<Lease> lease_;
  std::shared_ptr<Prober> prober_;
  std::map<int, std::shared_ptr<Connector>> connectors_;  // By worker.
  std::shared_ptr<StatusServer> status_server_;
  std::shared_ptr<Member> predecessor_;
  std::set<Connection::Ptr> watchers_;
  DataPlane* data_plane_ = nullptr;
  std::string name_;
  bool left_ = false;

  Status error_;
  Status aborted_;
  bool ended_on_request_ = false;
  bool is_fenced_ = false;
  std::set<int> failed_;
  std::optional<Diagnosis> early_failure_;
  Status superseded_;  // Why the communicator cannot be reconfigured again.

  // Start-up.
  Done done_;
  EventLoop::Clock::time_point begun_ = EventLoop::Clock::now();
  std::shared_ptr<Registrant> registrant_;
  std::optional<Lease::Time> lease_start_;
  Lease::Time ready_at_{};
  size_t peer_info_size_ = 0;
  std::vector<std::string> peer_infos_;
};

}  // namespace hccl
