#include "control/member.h"

#include <unistd.h>

#include <numeric>

#include "base/disputed_call.h"
#include "control/status.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kTickPeriod{100};
constexpr std::chrono::minutes kUsefulLife{1};

}  // namespace

Member::Member(EventLoop& loop, const Identity& identity)
    : loop_(loop),
      identity_(identity),
      contact_{.rank = identity.rank, .pid = getpid()},
      peers_{.rank = identity.rank},
      diagnoser_(loop, peers_, identity.link_timeout,
                 {.pause =
                      [this] {
                        if (data_plane_ != nullptr) data_plane_->Pause();
                      },
                  .report_state = [this](const Label* call) { return ReportState(call); },
                  .conclude =
                      [this](const Diagnosis& diagnosis) {
                        tree_->Tell(MessageType::kDiagnosis, Pack(diagnosis));
                        const int ranks = static_cast<int>(peers_.contacts.size());
                        Conclude(failed_.contains(peers_.rank)
                                     ? diagnosis
                                     : AsSeenBy(peers_.rank, ranks, diagnosis));
                      }}) {
  gethostname(contact_.host.data(), contact_.host.size() - 1);
}

std::shared_ptr<Member> Member::Make(EventLoop& loop, const Identity& identity) {
  auto member = std::make_shared<Member>(loop, identity);
  Member* const self = member.get();
  const auto attached = [](Member& alive) {
    if (alive.registrant_ != nullptr) alive.registrant_->ReportAttached();
  };
  member->tree_ = std::make_shared<Tree>(
      loop, member->contact_, identity.link_timeout,
      Tree::Handlers{IfAlive(self, attached), IfAlive(self, &Member::OnGo),
                     IfAlive(self, &Member::OnTreeMessage), IfAlive(self, &Member::OnLoss)});
  member->reconfigurer_ = std::make_shared<Reconfigurer>(
      loop, member->peers_, identity.link_timeout,
      Reconfigurer::Handlers{[self] { return self->GatherEvidence(); },
                             IfAlive(self, &Member::OnMembership)});
  member->lease_ = std::make_shared<Lease>(loop, member->peers_, identity.link_timeout,
                                           IfAlive(self, &Member::OnFenced));
  member->prober_ = std::make_shared<Prober>(loop, member->peers_, identity.link_timeout);
  return member;
}

Status Member::Listen(const Address& address) {
  loop_.WhenOutOfMemory(weak_from_this(), [this] { OnOutOfMemory(); });
  const auto fail = [](Member& self, const Status& error) {
    self.Fail(WithContext(error, FormatText("rank %d", self.peers_.rank)));
  };
  if (getentropy(contact_.token.data(), sizeof(Token)) != 0) return SystemError("getentropy");
  for (const Address& each : {address, Address::Unix("")}) {
    HCCL_ASSIGN_OR_RETURN(
        auto listener, Listener::Open(loop_, each, contact_.token, IfAlive(this, &Member::OnCaller),
                                      IfAlive(this, fail)));
    listeners_.push_back(std::move(listener));
  }
  contact_.network = listeners_[0]->address();
  contact_.local = listeners_[1]->address();
  // This finds out now whether a descriptor is left for the rendezvous. If not, the rank closes its
  // listeners, and uses one of their descriptors to decline.
  return OpenSocket(address.family()).status();
}

void Member::Join(const StatusOr<std::string>& peer_info, Done done) {
  done_ = std::move(done);
  if (!error_.ok()) return FinishStage(error_);
  if (peer_info.ok()) {
    peer_info_size_ = peer_info->size();
  } else {
    listeners_.clear();
  }
  registrant_ = std::make_shared<Registrant>(
      loop_, identity_, contact_, peer_info,
      Registrant::Handlers{IfAlive(tree_.get(), &Tree::AttachTo), IfAlive(this, &Member::OnTable),
                           IfAlive(this, &Member::OnStartUpFailure)});
  registrant_->Begin();
  loop_.After(identity_.timeout, IfAlive(this, &Member::OnLateTable));
}

void Member::OnLateTable() {
  if (!peers_.contacts.empty() || !error_.ok()) return;
  tree_->FindSilent(IfAlive(this, [](Member& self, const Contact& silent) {
    self.OnStartUpFailure(Error(
        hcclTimeout,
        "start-up has waited %g s (HCCL_TIMEOUT) for rank %d (%s), from which no answer comes",
        std::chrono::duration<double>(self.identity_.timeout).count(), silent.rank,
        silent.Whereabouts()));
  }));
}

void Member::OnTable(absl::string_view table) {
  if (!error_.ok() || !peers_.contacts.empty()) return;
  tree_->TellChildren(MessageType::kTable, table);
  const uint64_t row_size = Take<uint64_t>(table).value_or(0);
  if (row_size != sizeof(Contact) + peer_info_size_ || table.size() != row_size * identity_.ranks) {
    return Fail(
        Error(hcclInvalidUsage,
              "HCCL_SPARES is set on only some ranks, or they run different builds of hccl"));
  }
  for (; !table.empty(); table.remove_prefix(peer_info_size_)) {
    peers_.contacts.push_back(*Take<Contact>(table));
    peer_infos_.emplace_back(table.substr(0, peer_info_size_));
  }
  peers_.place_count = identity_.ranks;
  peers_.places.resize(identity_.ranks);
  std::iota(peers_.places.begin(), peers_.places.end(), 0);
  lease_->Begin();
  lease_->Renew(Lease::Now());
  FinishStage(OkStatus());
}

void Member::AdoptMembership(const Membership& membership, std::shared_ptr<Member> predecessor) {
  predecessor_ = std::move(predecessor);
  if (predecessor_ != nullptr) predecessor_->predecessor_.reset();
  begun_ = EventLoop::Clock::now();
  contact_.rank = membership.RankOf(contact_).value_or(-1);
  peers_ = {.rank = contact_.rank,
            .generation = membership.generation,
            .spares = membership.spares,
            .place_count = membership.place_count,
            .joint_quorum = membership.joint_quorum,
            .futile_recoveries = membership.futile_recoveries};
  for (const MemberInfo& each : membership.members) {
    peers_.contacts.push_back(each.contact);
    peers_.contacts.back().rank = static_cast<int>(peers_.places.size());
    peers_.places.push_back(each.place);
  }
  tree_->BuildFromRanks(peers_);
  lease_->Begin();
  // Without this, a death before the communicator has started could not be witnessed.
  if (predecessor_ != nullptr && membership.joint_quorum.absent == 0 &&
      predecessor_->lease_->CoversAll()) {
    lease_start_ = Lease::Now();
  }
  if (lease_start_) lease_->Renew(*lease_start_);
}

void Member::Start(DataPlane* data_plane, const std::string& name, Done done) {
  done_ = std::move(done);
  name_ = name;
  data_plane_ = data_plane;
  if (!error_.ok()) {
    if (data_plane != nullptr) data_plane->Fail(Diagnosis::Of(error_));
    return FinishStage(error_);
  }
  const auto expire = [](Member& self) {
    if (!self.done_) return;
    const Status late = Error(hcclTimeout, "start-up has waited %g s",
                              std::chrono::duration<double>(self.identity_.timeout).count());
    self.Raise({.kind = Symptom::Kind::kStall, .error = EncodeError(late)});
  };
  loop_.After(begun_ + identity_.timeout - EventLoop::Clock::now(), IfAlive(this, expire));
  ready_at_ = Lease::Now();
  if (!diagnoser_.opened()) tree_->ReportReady();
}

void Member::OnGo() {
  registrant_.reset();
  if (!error_.ok()) return;
  lease_->Renew(ready_at_);
  if (data_plane_ != nullptr)
    status_server_ = StatusServer::Open(loop_, id(), name_, peers_, diagnoser_);
  FinishStage(OkStatus());
  Tick();
}

void Member::Tick() {
  if (!IsRunning() || diagnoser_.opened()) return;
  loop_.After(kTickPeriod, IfAlive(this, &Member::Tick));
  data_plane_->Tick();
}

// A connection that is not kept closes when this returns.
void Member::OnCaller(const Connection::Ptr& connection, Message& message) {
  absl::string_view body = message.body;
  switch (message.type) {
    case MessageType::kAttach: {
      const Contact child = Take<Contact>(body).value_or(Contact{});
      tree_->OnAttach(connection, child, Take<uint64_t>(body).value_or(0));
      if (!error_.ok() && peers_.contacts.empty()) {
        connection->Send(MessageType::kSymptom,
                         Pack(Symptom{.kind = Symptom::Kind::kLoss, .error = EncodeError(error_)}));
      }
      return;
    }
    case MessageType::kHeartbeat:
      return lease_->OnCaller(connection, message);
    case MessageType::kWatch:
      if (left_) return;
      watchers_.insert(connection);
      return connection->SetHandlers(
          nullptr, IfAlive(this, [](Member& self, const Connection::Ptr& ended,
                                    const Status& /*why*/) { self.watchers_.erase(ended); }));
    case MessageType::kPrepare:
    case MessageType::kLeaderRequest:
      return OnAgreementMessage(connection, message);
    case MessageType::kProbe:
      if (const std::optional<Probe> probe = Take<Probe>(body); probe && IsRunning()) {
        Fail(data_plane_->CompareCall(probe->rank, probe->call));
      }
      return;
    case MessageType::kLinkOffer:
      if (const auto connector = ConnectorOf(Take<LinkOffer>(body).value_or(LinkOffer()).worker)) {
        connector->OnOffer(connection, message, static_cast<int>(peers_.contacts.size()));
      }
      return;
    default:
      return;
  }
}

void Member::OnAgreementMessage(const Connection::Ptr& connection, Message& message) {
  const std::optional<BallotMessage> call = Unpack<BallotMessage>(message.body);
  if (!call) return;
  const bool is_reconfiguring = call->topic.kind == Topic::Kind::kReconfiguration;
  if (!is_reconfiguring && !peers_.contacts.empty() && call->topic.generation != peers_.generation)
    return;
  Agreement* agreement = is_reconfiguring ? reconfigurer_->AgreementFor(call->topic)
                                          : &diagnoser_.AgreementFor(call->topic);
  // A rank that has left only passes on what was decided. Otherwise it counts as gone.
  if (agreement == nullptr || (left_ && !agreement->outcome())) return;
  if (message.type == MessageType::kPrepare) return agreement->OnPrepare(connection, *call);
  agreement->OnLeaderRequest(connection, *call);
}

void Member::OnTreeMessage(Message& message) {
  if (message.type == MessageType::kTable) return OnTable(message.body);
  if (message.type == MessageType::kDiagnosis) {
    return diagnoser_.FailureAgreement().Conclude(std::string(message.body));
  }
  const std::optional<Symptom> symptom = Unpack<Symptom>(message.body);
  if (message.type == MessageType::kSymptom && symptom) Hear(*symptom);
}

// Returns null if no link of that worker is to be made.
std::shared_ptr<Connector> Member::ConnectorOf(int worker) {
  if (!IsRunning() || worker < 0 || worker >= data_plane_->worker_count()) return nullptr;
  std::shared_ptr<Connector>& connector = connectors_[worker];
  if (connector == nullptr) {
    connector = std::make_shared<Connector>(loop_, peers_.rank, *data_plane_, worker,
                                            IfAlive(this, &Member::Fail));
  }
  return connector;
}

void Member::Connect(int worker, int peer) {
  if (const std::shared_ptr<Connector> connector = ConnectorOf(worker)) {
    connector->Dial(peers_.contacts[peer]);
  }
}

void Member::Fail(const Status& error) {
  const hcclResult_t result = ResultOf(error);
  if (result == hcclAborted) {
    aborted_ = error;
    reconfigurer_->Cancel(error);
  }
  if (error.ok() || !error_.ok()) return;
  if (result != hcclMismatch && result != hcclRemoteError) {
    return FailHere(error, /*leaving=*/result == hcclAborted);
  }
  const std::optional<Label> call = DisputedCall(error);
  Raise({.kind = result == hcclMismatch ? Symptom::Kind::kMismatch : Symptom::Kind::kLoss,
         .error = EncodeError(error),
         .about_call = call.has_value(),
         .call = call.value_or(Label{})});
}

// Neighbours are told first. The application may exit as soon as it knows, and that would
// otherwise look to them like a death with no cause.
void Member::FailHere(const Status& error, bool leaving) {
  const Symptom symptom = {.kind = Symptom::Kind::kFault,
                           .rank = peers_.rank,
                           .error = EncodeError(error),
                           .leaving = leaving};
  tree_->Tell(MessageType::kSymptom, Pack(symptom));
  leaving || peers_.contacts.empty() ? diagnoser_.Note(symptom) : diagnoser_.Open(symptom);
  Conclude(Diagnosis::Of(error));
}

void Member::OnLoss(int rank, const Status& why) {
  if (ResultOf(why) != hcclRemoteError) return Fail(why);
  Raise({.kind = Symptom::Kind::kLoss, .error = EncodeError(why), .peers = {rank}});
}

void Member::Raise(Symptom symptom) {
  if (!error_.ok()) return;
  // A rank that has announced its leave, as at exit, takes part in no agreement.
  if (left_) return Conclude(Diagnosis::Of(DecodeError(symptom.error)));
  symptom.rank = peers_.rank;
  if (!diagnoser_.opened()) tree_->Tell(MessageType::kSymptom, Pack(symptom));
  Hear(symptom);
}

// Before the ranks know each other they cannot run a diagnosis, so the first error is passed along
// the tree.
void Member::Hear(const Symptom& symptom) {
  if (!error_.ok()) return;
  if (registrant_ == nullptr || !peers_.contacts.empty() || diagnoser_.opened()) {
    return diagnoser_.Open(symptom);
  }
  tree_->Tell(MessageType::kSymptom, Pack(symptom));
  Conclude(Diagnosis::Of(DecodeError(symptom.error)));
}

void Member::OnStartUpFailure(const Status& error) {
  if (error_.ok() && (!diagnoser_.opened() || peers_.contacts.empty())) {
    FailHere(error, /*leaving=*/true);
  }
}

// The task that ran out of memory may have left its state half updated, so this rank leaves the
// communicator.
void Member::OnOutOfMemory() {
  const Status error = Error(hcclSystemError, "rank %d is out of memory", peers_.rank);
  reconfigurer_->Cancel(error);
  if (error_.ok()) FailHere(error, /*leaving=*/true);
  if (data_plane_ != nullptr) data_plane_->Fail(Diagnosis::Of(error_));
  FinishStage(error_);
  superseded_ = error;
  listeners_.clear();
  AnnounceLeave();
}

void Member::Conclude(const Diagnosis& diagnosis) {
  failed_.insert(diagnosis.failed.begin(), diagnosis.failed.end());
  if (!failed_.empty()) lease_->Fence(failed_);
  if (!error_.ok()) return;
  // The time that it took to detect the failure does not count as time for which the communicator
  // worked.
  const auto age =
      EventLoop::Clock::now() - begun_ - identity_.link_timeout -
      (diagnosis.result == hcclTimeout ? identity_.timeout : std::chrono::milliseconds(0));
  if (diagnosis.result != hcclAborted && !diagnosis.on_request &&
      (diagnosis.result == hcclMismatch || age < kUsefulLife)) {
    early_failure_ = diagnosis;
  }
  ended_on_request_ = diagnosis.on_request && diagnosis.failed.empty();
  Diagnosis own = diagnosis;
  if (failed_.contains(peers_.rank)) own.message += "; the others have dropped this rank";
  error_ = own.error();
  reconfigurer_->NoteFailure(error_);
  if (registrant_ != nullptr) std::exchange(registrant_, nullptr)->Announce(error_);
  connectors_.clear();
  if (data_plane_ != nullptr) data_plane_->Fail(own);
  FinishStage(error_);
}

RankReport Member::ReportState(const Label* call) {
  RankReport rank_report = data_plane_ != nullptr ? data_plane_->ReportState(call) : RankReport{};
  rank_report.departed = tree_->departed();
  std::set<int> unreachable = prober_->Unreachable();
  unreachable.insert(out_of_reach().begin(), out_of_reach().end());
  rank_report.unreachable = {unreachable.begin(), unreachable.end()};
  rank_report.error = std::string(error_.message());
  return rank_report;
}

void Member::AnnounceLeave() {
  left_ = true;
  tree_->AnnounceLeave();
  lease_->Leave();
  watchers_.clear();
}

void Member::Leave() {
  data_plane_ = nullptr;
  connectors_.clear();
  status_server_.reset();
  prober_->Clear();
  AnnounceLeave();
}

void Member::FinishStage(const Status& status) {
  if (done_) std::exchange(done_, nullptr)(status);
}

}  // namespace hccl
