#include "control/connector.h"

#include <bit>

#include "base/log.h"

namespace hccl {
namespace {

// New probes are polled often, and the pause then doubles until it is 13 ms.
constexpr std::chrono::microseconds kFirstProbePause{100};
constexpr int kProbePauseDoublings = 7;
// One broken NIC touches every peer, so the later fallbacks are logged only as information.
constexpr int kMostFallbackWarnings = 8;

TransportKind FirstOf(uint8_t kinds) { return static_cast<TransportKind>(std::countr_zero(kinds)); }

// Only sending a frame shows whether verbs or libfabric reaches the peer. Shared memory and TCP use
// the connection that carried the offer. The last allowed transport is not probed, since nothing
// could take its place.
bool NeedsProbe(TransportKind kind, uint8_t allowed) {
  return (kind == TransportKind::kVerbs || kind == TransportKind::kOfi) && allowed >= 2 * Bit(kind);
}

}  // namespace

Connector::Pending& Connector::PendingFor(int peer) {
  Pending& pending = pending_[peer];
  if (pending.allowed == 0) {
    data_plane_.WithLinks(worker_,
                          [&](LinkSet& links) { pending.allowed = links.TransportsTo(peer); });
  }
  return pending;
}

void Connector::Dial(const Contact& peer) {
  if (linked_.contains(peer.rank)) return;
  Pending& pending = PendingFor(peer.rank);
  pending.wanted = peer;
  if (!pending.attempt) Offer(peer.rank);
}

void Connector::Offer(int peer) {
  Pending& pending = pending_.at(peer);
  if (!pending.wanted || pending.Left() == 0) return;
  const Contact contact = *pending.wanted;
  const TransportKind kind = FirstOf(pending.Left());
  pending.attempt = {nullptr, kind, /*dialer=*/true};
  Greeting mine;
  const auto open = [&](LinkSet& links) {
    HCCL_ASSIGN_OR_RETURN(mine, links.Open(peer, kind, /*dialer=*/true));
    return OkStatus();
  };
  if (!Stage(peer, open)) return;
  const Connection::Ptr connection = Connection::Dial(
      loop_, kind == TransportKind::kShm ? contact.local : contact.network, contact.token);
  connection->Send(MessageType::kLinkOffer,
                   BytesOf(LinkOffer{rank_, worker_, kind, pending.refusals}) + mine.bytes,
                   mine.fd);
  Follow(peer, {connection, kind, /*dialer=*/true});
}

void Connector::OnOffer(const Connection::Ptr& connection, Message& message, int ranks) {
  absl::string_view body = message.body;
  const LinkOffer offer = Take<LinkOffer>(body).value_or(LinkOffer{.rank = -1});
  const int peer = offer.rank;
  if (peer < 0 || peer >= ranks || peer == rank_ || offer.kind > TransportKind::kTcp) return;
  // A probe that has failed is noticed first, since this end may know the better reason.
  if (probing_.contains(peer)) AdvanceProbes();
  // The peer has dropped that offer, or has lost its end of the link.
  if (linked_.contains(peer)) return;
  Pending& pending = PendingFor(peer);
  pending.refusals.Merge(offer.refusals);
  if (pending.attempt && pending.attempt->dialer && rank_ < peer) {
    connection->Send(MessageType::kLinkCrossed);
    if ((pending.Left() & Bit(pending.attempt->kind)) != 0) return;
    EndAttempt(peer);
    return Offer(peer);
  }
  if ((pending.Left() & Bit(offer.kind)) == 0) {
    return connection->Send(MessageType::kLinkRefused, BytesOf(pending.refusals));
  }
  if (pending.attempt) EndAttempt(peer);
  Follow(peer, {connection, offer.kind, /*dialer=*/false});
  Greeting mine;
  const auto accept = [&](LinkSet& links) {
    HCCL_RETURN_IF_ERROR(links.Open(peer, offer.kind, /*dialer=*/false).status());
    HCCL_ASSIGN_OR_RETURN(mine, links.Accept(peer, {std::string(body), message.fd.get()}));
    return OkStatus();
  };
  if (Stage(peer, accept)) {
    connection->Send(MessageType::kLinkAnswer, BytesOf(pending.refusals) + mine.bytes);
  }
}

void Connector::Follow(int peer, const Attempt& attempt) {
  pending_.at(peer).attempt = attempt;
  attempt.connection->SetHandlers(
      IfAlive(this, [peer](Connector& self, const Connection::Ptr& /*from*/,
                           Message& message) { self.OnMessage(peer, message); }),
      IfAlive(this, [peer](Connector& self, const Connection::Ptr& /*ended*/, const Status& why) {
        self.OnEnd(peer, why);
      }));
}

void Connector::OnMessage(int peer, Message& message) {
  Pending& pending = pending_.at(peer);
  const Attempt attempt = pending.attempt.value();
  // Answers and refusals begin with these, and the other messages are empty.
  pending.refusals.Merge(Take<LinkRefusals>(message.body).value_or(LinkRefusals()));
  if (message.type == MessageType::kLinkAnswer) {
    const auto accept = [&](LinkSet& links) {
      return links.Accept(peer, {std::string(message.body)}).status();
    };
    if (!Stage(peer, accept)) return;
    attempt.connection->Send(MessageType::kLinkReady);
    Start(peer);
  } else if (message.type == MessageType::kLinkReady) {
    Start(peer);
  } else if (message.type == MessageType::kLinkCrossed) {
    EndAttempt(peer);
  } else if (message.type == MessageType::kLinkRefused) {
    if (pending.Left() == 0 || (pending.Left() & Bit(attempt.kind)) != 0) {
      return Report(peer, Error(hcclRemoteError, "the peer refused it"), /*own_fault=*/false);
    }
    EndAttempt(peer);
    Offer(peer);
  }
}

// A Unix socket may be out of reach while the peer lives, and the next offer finds that out. The
// other transports are all arranged over the network, so none of them would fare better.
void Connector::OnEnd(int peer, const Status& why) {
  const Attempt attempt = pending_.at(peer).attempt.value();
  const bool own_fault = ResultOf(why) != hcclRemoteError;
  if (attempt.kind == TransportKind::kShm && attempt.dialer) return GiveUp(peer, why, own_fault);
  Report(peer, why, own_fault);
}

void Connector::Start(int peer) {
  Pending& pending = pending_.at(peer);
  Attempt& attempt = pending.attempt.value();
  Fd socket = std::exchange(attempt.connection, nullptr)->Detach();
  const bool probed = NeedsProbe(attempt.kind, pending.allowed);
  Status status;
  data_plane_.WithLinks(worker_, [&](LinkSet& links) {
    status = probed ? links.StartProbe(peer, std::move(socket), attempt.dialer)
                    : links.Start(peer, std::move(socket));
  });
  // Without a probe, the peer may already be using its end.
  if (!status.ok()) {
    return probed ? GiveUp(peer, status, /*own_fault=*/true)
                  : Report(peer, status, /*own_fault=*/true);
  }
  if (!probed) return Finish(peer);
  probing_.insert(peer);
  probe_rounds_ = 0;
  AdvanceProbes();
}

void Connector::AdvanceProbes() {
  std::map<int, Status> outcomes;
  data_plane_.WithLinks(worker_, [&](LinkSet& links) {
    links.Poll();
    for (const int peer : probing_) {
      const StatusOr<bool> passed = links.AdvanceProbe(peer);
      if (!passed.ok() || *passed) outcomes[peer] = passed.status();
    }
    links.Flush();
  });
  for (const auto& [peer, outcome] : outcomes) {
    probing_.erase(peer);
    outcome.ok() ? Finish(peer) : GiveUp(peer, outcome, /*own_fault=*/false);
  }
  if (probing_.empty()) return;
  loop_.After(kFirstProbePause * (1 << std::min(probe_rounds_++ / 4, kProbePauseDoublings)),
              IfAlive(this, [timer = ++probe_timer_](Connector& self) {
                if (timer == self.probe_timer_) self.AdvanceProbes();
              }));
}

// The warning waits until now, so that a peer that is merely dead causes none.
void Connector::Finish(int peer) {
  const Pending pending = pending_.extract(peer).mapped();
  const TransportKind kind = pending.attempt.value().kind;
  linked_.insert(peer);
  Log(LogLevel::kInfo, "rank %d is linked to rank %d over %s", rank_, peer, Name(kind));
  const std::string reasons = pending.refusals.Describe();
  if (reasons.empty() || rank_ > peer) return;
  Log(++warnings_[pending.refusals.kinds()] <= kMostFallbackWarnings ? LogLevel::kWarn
                                                                     : LogLevel::kInfo,
      "rank %d and rank %d fall back to %s, because %s", rank_, peer, Name(kind), reasons);
}

bool Connector::Stage(int peer, absl::FunctionRef<Status(LinkSet&)> stage) {
  Status status;
  data_plane_.WithLinks(worker_, [&](LinkSet& links) { status = stage(links); });
  if (!status.ok()) GiveUp(peer, status, /*own_fault=*/true);
  return status.ok();
}

void Connector::GiveUp(int peer, const Status& why, bool own_fault) {
  Pending& pending = pending_.at(peer);
  const Attempt attempt = pending.attempt.value();
  // A bad setting is reported to the user, and causes no fallback.
  if ((pending.Left() & ~Bit(attempt.kind)) == 0 || ResultOf(why) == hcclAborted ||
      ResultOf(why) == hcclInvalidArgument) {
    return Report(peer, why, own_fault);
  }
  pending.refusals.Add(attempt.kind, rank_, peer, why.message());
  if (attempt.connection != nullptr) {
    attempt.connection->Send(MessageType::kLinkRefused, BytesOf(pending.refusals));
  }
  EndAttempt(peer);
  Offer(peer);
}

void Connector::Report(int peer, const Status& why, bool own_fault) {
  const Pending& pending = pending_.at(peer);
  const Attempt attempt = pending.attempt.value();
  const std::string reasons = pending.refusals.Describe();
  const Status error =
      reasons.empty() ? why : Error(ResultOf(why), "%s (before that, %s)", why.message(), reasons);
  // If this rank is leaving and has closed its links, the peer judges whether that is a failure.
  if (own_fault && ResultOf(why) != hcclAborted) {
    fail_(WithContext(error, FormatText("rank %d cannot link to rank %d over %s", rank_, peer,
                                        Name(attempt.kind))));
  }
  EndAttempt(peer);
  // The peer may have finished and left, or failed for a cause that is on its way here. So this
  // only marks the link, and the watchdog judges it if an operation goes on waiting.
  data_plane_.WithLinks(worker_, [&](LinkSet& links) {
    links.MarkBroken(peer,
                     WithContext(error, FormatText("cannot connect over %s", Name(attempt.kind))));
  });
}

void Connector::EndAttempt(int peer) {
  const Attempt attempt = std::exchange(pending_.at(peer).attempt, std::nullopt).value();
  if (attempt.connection != nullptr) attempt.connection->Detach();
  probing_.erase(peer);
  data_plane_.WithLinks(worker_, [&](LinkSet& links) { links.Discard(peer); });
}

}  // namespace hccl
