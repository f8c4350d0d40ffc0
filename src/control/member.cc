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
      inquiry_(loop, peers_, identity.link_timeout,
               {.pause =
                    [this] {
                      if (data_plane_ != nullptr) data_plane_->Pause();
                    },
                .testify = [this](const Label* call) { return Testify(call); },
                .conclude =
                    [this](const Verdict& verdict) {
                      tree_->Tell(MessageType::kVerdict, Pack(verdict));
                      const int ranks = static_cast<int>(peers_.contacts.size());
                      Conclude(failed_.contains(peers_.rank)
                                   ? verdict
                                   : AsSeenBy(peers_.rank, ranks, verdict));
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
                     IfAlive(self, &Member::OnNews), IfAlive(self, &Member::OnLoss)});
  member->succession_ =
      std::make_shared<Succession>(loop, member->peers_, identity.link_timeout,
                                   Succession::Handlers{[self] { return self->GatherEvidence(); },
                                                        IfAlive(self, &Member::OnSeating)});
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
  // A rank with no descriptor left for the rendezvous can still decline, by giving up these.
  return OpenSocket(address.family()).status();
}

void Member::Join(const StatusOr<std::string>& card, Done done) {
  done_ = std::move(done);
  if (!error_.ok()) return FinishStage(error_);
  if (card.ok()) {
    card_size_ = card->size();
  } else {
    listeners_.clear();
  }
  registrant_ = std::make_shared<Registrant>(
      loop_, identity_, contact_, card,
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
  if (row_size != sizeof(Contact) + card_size_ || table.size() != row_size * identity_.ranks) {
    return Fail(
        Error(hcclInvalidUsage,
              "HCCL_SPARES is set on only some ranks, or they run different builds of hccl"));
  }
  for (; !table.empty(); table.remove_prefix(card_size_)) {
    peers_.contacts.push_back(*Take<Contact>(table));
    cards_.emplace_back(table.substr(0, card_size_));
  }
  peers_.place_count = identity_.ranks;
  peers_.places.resize(identity_.ranks);
  std::iota(peers_.places.begin(), peers_.places.end(), 0);
  lease_->Begin();
  lease_->Renew(Lease::Now());
  FinishStage(OkStatus());
}

void Member::TakeSeat(const Seating& seating, std::shared_ptr<Member> predecessor) {
  predecessor_ = std::move(predecessor);
  if (predecessor_ != nullptr) predecessor_->predecessor_.reset();
  begun_ = EventLoop::Clock::now();
  contact_.rank = seating.RankOf(contact_).value_or(-1);
  peers_ = {.rank = contact_.rank,
            .generation = seating.generation,
            .spares = seating.spares,
            .place_count = seating.place_count,
            .joint_quorum = seating.joint_quorum,
            .futile_recoveries = seating.futile_recoveries};
  for (const Seated& each : seating.seats) {
    peers_.contacts.push_back(each.contact);
    peers_.contacts.back().rank = static_cast<int>(peers_.places.size());
    peers_.places.push_back(each.place);
  }
  tree_->Plant(peers_);
  lease_->Begin();
  // Without this, a death before the communicator has started could not be witnessed.
  if (predecessor_ != nullptr && seating.joint_quorum.absent == 0 &&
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
    if (data_plane != nullptr) data_plane->Fail(Verdict::Of(error_));
    return FinishStage(error_);
  }
  if (data_plane != nullptr) {
    connector_ =
        std::make_shared<Connector>(loop_, peers_.rank, *data_plane, IfAlive(this, &Member::Fail));
  }
  const auto expire = [](Member& self) {
    if (!self.done_) return;
    const Status late = Error(hcclTimeout, "start-up has waited %g s",
                              std::chrono::duration<double>(self.identity_.timeout).count());
    self.Raise({.kind = Cause::Kind::kStall, .error = EncodeError(late)});
  };
  loop_.After(begun_ + identity_.timeout - EventLoop::Clock::now(), IfAlive(this, expire));
  ready_at_ = Lease::Now();
  if (!inquiry_.opened()) tree_->ReportReady();
}

void Member::OnGo() {
  registrant_.reset();
  if (!error_.ok()) return;
  lease_->Renew(ready_at_);
  if (data_plane_ != nullptr) status_desk_ = StatusDesk::Open(loop_, id(), name_, peers_, inquiry_);
  FinishStage(OkStatus());
  Tick();
}

void Member::Tick() {
  if (data_plane_ == nullptr || inquiry_.opened() || !error_.ok()) return;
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
        connection->Send(MessageType::kCause,
                         Pack(Cause{.kind = Cause::Kind::kLoss, .error = EncodeError(error_)}));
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
    case MessageType::kCall:
    case MessageType::kAppeal:
      return OnCouncilCall(connection, message);
    case MessageType::kProbe:
      if (const std::optional<Probe> probe = Take<Probe>(body); probe && connector_ != nullptr) {
        Fail(data_plane_->CompareCall(probe->rank, probe->call));
      }
      return;
    case MessageType::kLinkOffer:
      if (const std::shared_ptr<Connector> connector = connector_) {
        connector->OnOffer(connection, message, static_cast<int>(peers_.contacts.size()));
      }
      return;
    default:
      return;
  }
}

void Member::OnCouncilCall(const Connection::Ptr& connection, Message& message) {
  const std::optional<RollCallMessage> call = Unpack<RollCallMessage>(message.body);
  if (!call) return;
  const bool is_regrouping = call->topic.kind == Topic::Kind::kRegrouping;
  if (!is_regrouping && !peers_.contacts.empty() && call->topic.generation != peers_.generation)
    return;
  Council* council =
      is_regrouping ? succession_->CouncilFor(call->topic) : &inquiry_.CouncilFor(call->topic);
  // A rank that has left only passes on what was decided. Otherwise it counts as gone.
  if (council == nullptr || (left_ && !council->outcome())) return;
  if (message.type == MessageType::kCall) return council->OnCall(connection, *call);
  council->OnAppeal(connection, *call);
}

void Member::OnNews(Message& message) {
  if (message.type == MessageType::kTable) return OnTable(message.body);
  if (message.type == MessageType::kVerdict) {
    return inquiry_.Inquest().Conclude(std::string(message.body));
  }
  const std::optional<Cause> cause = Unpack<Cause>(message.body);
  if (message.type == MessageType::kCause && cause) Hear(*cause);
}

void Member::Connect(int peer) {
  if (const std::shared_ptr<Connector> connector = connector_) {
    connector->Dial(peers_.contacts[peer]);
  }
}

void Member::Fail(const Status& error) {
  const hcclResult_t result = ResultOf(error);
  if (result == hcclAborted) {
    aborted_ = error;
    succession_->Cancel(error);
  }
  if (error.ok() || !error_.ok()) return;
  if (result != hcclMismatch && result != hcclRemoteError) {
    return FailHere(error, /*leaving=*/result == hcclAborted);
  }
  const std::optional<Label> call = DisputedCall(error);
  Raise({.kind = result == hcclMismatch ? Cause::Kind::kMismatch : Cause::Kind::kLoss,
         .error = EncodeError(error),
         .about_call = call.has_value(),
         .call = call.value_or(Label{})});
}

// Neighbours are told first. The application may exit as soon as it knows, and that would
// otherwise look to them like a death with no cause.
void Member::FailHere(const Status& error, bool leaving) {
  const Cause cause = {.kind = Cause::Kind::kFault,
                       .rank = peers_.rank,
                       .error = EncodeError(error),
                       .leaving = leaving};
  tree_->Tell(MessageType::kCause, Pack(cause));
  leaving || peers_.contacts.empty() ? inquiry_.Note(cause) : inquiry_.Open(cause);
  Conclude(Verdict::Of(error));
}

void Member::OnLoss(int rank, const Status& why) {
  if (ResultOf(why) != hcclRemoteError) return Fail(why);
  Raise({.kind = Cause::Kind::kLoss, .error = EncodeError(why), .peers = {rank}});
}

void Member::Raise(Cause cause) {
  if (!error_.ok()) return;
  // After its goodbye, at exit, a rank takes part in no council.
  if (left_) return Conclude(Verdict::Of(DecodeError(cause.error)));
  if (const auto owner = owner_.lock(); owner != nullptr && cause.kind == Cause::Kind::kLoss) {
    return owner->Raise(std::move(cause));
  }
  cause.rank = peers_.rank;
  if (!inquiry_.opened()) tree_->Tell(MessageType::kCause, Pack(cause));
  Hear(cause);
}

// Ranks that have not met cannot hold an inquest, so the first cause spreads along the tree.
void Member::Hear(const Cause& cause) {
  if (!error_.ok()) return;
  if (registrant_ == nullptr || !peers_.contacts.empty() || inquiry_.opened()) {
    return inquiry_.Open(cause);
  }
  tree_->Tell(MessageType::kCause, Pack(cause));
  Conclude(Verdict::Of(DecodeError(cause.error)));
}

void Member::OnStartUpFailure(const Status& error) {
  if (error_.ok() && (!inquiry_.opened() || peers_.contacts.empty())) {
    FailHere(error, /*leaving=*/true);
  }
}

// What was under way may be half done, so this rank withdraws altogether.
void Member::OnOutOfMemory() {
  const Status error = Error(hcclSystemError, "rank %d is out of memory", peers_.rank);
  succession_->Cancel(error);
  if (error_.ok()) FailHere(error, /*leaving=*/true);
  if (data_plane_ != nullptr) data_plane_->Fail(Verdict::Of(error_));
  FinishStage(error_);
  superseded_ = error;
  listeners_.clear();
  SayGoodbye();
}

void Member::Conclude(const Verdict& verdict) {
  failed_.insert(verdict.failed.begin(), verdict.failed.end());
  if (!failed_.empty()) lease_->Fence(failed_);
  if (!error_.ok()) return;
  // Finding a failure takes up to a timeout, which is no sign that the communicator was of use.
  const auto age =
      EventLoop::Clock::now() - begun_ - identity_.link_timeout -
      (verdict.result == hcclTimeout ? identity_.timeout : std::chrono::milliseconds(0));
  if (verdict.result != hcclAborted && !verdict.on_request &&
      (verdict.result == hcclMismatch || age < kUsefulLife)) {
    early_failure_ = verdict;
  }
  ended_on_request_ = verdict.on_request && verdict.failed.empty();
  Verdict own = verdict;
  if (failed_.contains(peers_.rank)) own.sentence += "; the others have dropped this rank";
  error_ = own.error();
  succession_->NoteFailure(error_);
  if (registrant_ != nullptr) std::exchange(registrant_, nullptr)->Announce(error_);
  connector_.reset();
  if (data_plane_ != nullptr) data_plane_->Fail(own);
  FinishStage(error_);
}

Testimony Member::Testify(const Label* call) {
  Testimony testimony = data_plane_ != nullptr ? data_plane_->Testify(call) : Testimony{};
  testimony.departed = tree_->departed();
  std::set<int> unreachable = prober_->Unreachable();
  unreachable.insert(out_of_reach().begin(), out_of_reach().end());
  testimony.unreachable = {unreachable.begin(), unreachable.end()};
  testimony.error = std::string(error_.message());
  return testimony;
}

void Member::SayGoodbye() {
  left_ = true;
  tree_->SayGoodbye();
  lease_->Leave();
  watchers_.clear();
}

void Member::Leave() {
  data_plane_ = nullptr;
  connector_.reset();
  status_desk_.reset();
  prober_->Clear();
  SayGoodbye();
}

void Member::FinishStage(const Status& status) {
  if (done_) std::exchange(done_, nullptr)(status);
}

}  // namespace hccl
