#include "control/registrant.h"

#include "control/rendezvous.h"
#include "control/sealed_key.h"

namespace hccl {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kLongestRetryDelay{100};
// The rendezvous should time out before this rank does, because it can name the missing ranks.
constexpr milliseconds kRendezvousHeadStart{500};
// How long a rank that cannot take part tries to say so.
constexpr milliseconds kDeclineDeadline{2000};
// The job's last rendezvous, if it failed, may hold the address a little longer.
constexpr milliseconds kTurnedAwayDeadline{2000};

}  // namespace

Registrant::Registrant(EventLoop& loop, const Identity& identity, const Contact& contact,
                       StatusOr<std::string> peer_info, Handlers handlers)
    : loop_(loop),
      identity_(identity),
      contact_(contact),
      peer_info_(std::move(peer_info)),
      handlers_(std::move(handlers)) {}

void Registrant::Begin() {
  loop_.After(peer_info_.ok() ? identity_.timeout + kRendezvousHeadStart : kDeclineDeadline,
              IfAlive(this, &Registrant::Expire));
  Call();
}

Registration Registrant::MakeRegistration() const {
  const auto spent = std::chrono::duration_cast<milliseconds>(EventLoop::Clock::now() - begun_);
  return {HCCL_VERSION_CODE, identity_.ranks, (identity_.timeout - spent).count(), contact_};
}

void Registrant::Call() {
  const std::string registration = BytesOf(key_) + BytesOf(MakeRegistration());
  connection_ =
      Connection::Dial(loop_, identity_.rendezvous_id.address, identity_.rendezvous_id.token);
  connection_->SetHandlers(IfAlive(this, &Registrant::OnMessage),
                           IfAlive(this, &Registrant::OnEnd));
  if (AwaitsKey()) {
    connection_->Send(MessageType::kRegister);
  } else if (peer_info_.ok()) {
    connection_->Send(MessageType::kRegister, registration + *peer_info_);
  } else {
    connection_->Send(MessageType::kDecline, registration + EncodeError(peer_info_.status()));
  }
}

void Registrant::ReportAttached() {
  if (connection_ == nullptr) return;
  connection_->Send(MessageType::kAttached);
  std::exchange(connection_, nullptr)->Detach();
}

void Registrant::Announce(const Status& error) {
  if (connection_ != nullptr) connection_->Send(MessageType::kFailure, EncodeError(error));
}

void Registrant::OnMessage(const Connection::Ptr& connection, Message& message) {
  absl::string_view body = message.body;
  // The rendezvous declines a caller who lacks the key, and says how to get it.
  if (message.type == MessageType::kDecline) return OnSealedKey(body);
  if (AwaitsKey()) return;  // The server has not yet proved that it is this user's.
  if (message.type == MessageType::kParent) {
    registered_ = true;
    const Contact parent = Take<Contact>(body).value_or(Contact{});
    parent.rank >= 0 ? handlers_.on_parent(parent) : connection->Send(MessageType::kAttached);
  } else if (message.type == MessageType::kTable) {
    std::exchange(connection_, nullptr)->Detach();
    handlers_.on_table(body);
  } else if (message.type == MessageType::kFailure) {
    handlers_.fail(DecodeError(body));
  }
}

void Registrant::OnSealedKey(absl::string_view sealed) {
  std::exchange(connection_, nullptr)->Detach();
  const StatusOr<RendezvousKey> key = Unseal(sealed, identity_.rendezvous_id.token);
  if (!key.ok()) {
    return handlers_.fail(
        WithContext(key.status(),
                    FormatText("rank %d cannot prove that it is the job's user", identity_.rank)));
  }
  key_ = *key;
  Call();
}

void Registrant::OnEnd(const Connection::Ptr& connection, const Status& why) {
  const Status cause = FailureOfOwnRendezvous(identity_.rendezvous_id);
  if (!cause.ok()) return handlers_.fail(cause);
  if (ResultOf(why) != hcclRemoteError) {
    const Status error =
        WithContext(why, FormatText("rank %d cannot call the rendezvous", identity_.rank));
    DeclineAtOwnRendezvous(identity_.rendezvous_id, MakeRegistration(), error);
    return handlers_.fail(error);
  }
  if (ShouldCallAgain(connection->connected())) {
    loop_.After(retry_delay_, IfAlive(this, &Registrant::Call));
    retry_delay_ = std::min(2 * retry_delay_, kLongestRetryDelay);
    return;
  }
  handlers_.fail(
      WithContext(why, FormatText("rank %d lost the rendezvous at %s (%s may have ended, the "
                                  "unique id may be used up, or HCCL_TOKEN may differ)",
                                  identity_.rank, identity_.rendezvous_id.address.ToString(),
                                  identity_.rendezvous_id.opens_late ? "rank 0" : "its process")));
}

bool Registrant::ShouldCallAgain(bool was_connected) {
  const auto now = EventLoop::Clock::now();
  if (was_connected) last_call_ = std::min(last_call_, now + kTurnedAwayDeadline);
  return identity_.rendezvous_id.opens_late && !registered_ && now < last_call_;
}

void Registrant::Expire() {
  handlers_.fail(Error(
      hcclTimeout,
      "start-up did not finish within %g s (HCCL_TIMEOUT): rank %d %s the rendezvous at %s%s",
      std::chrono::duration<double>(identity_.timeout).count(), identity_.rank,
      registered_ ? "had reached" : "could not reach", identity_.rendezvous_id.address.ToString(),
      identity_.rendezvous_id.opens_late && !registered_ ? ", which rank 0 opens" : ""));
}

}  // namespace hccl
