#include "control/listener.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>

namespace hccl {
namespace {

constexpr std::chrono::seconds kProofDeadline{10};
constexpr std::chrono::seconds kSweepPeriod{1};
// Unauthenticated callers may hold at most this many descriptors.
constexpr size_t kMostWaiters = 128;
// Accepting in rounds lets the loop do its other work during a flood.
constexpr int kAcceptsInARound = 16;
// Descriptors come back as handshakes end, so a shortage may pass.
constexpr std::chrono::milliseconds kLongestShortage{500};
constexpr std::chrono::milliseconds kRetryDelay{10};

bool HasCaller(int socket) {
  pollfd waiting = {.fd = socket, .events = POLLIN};
  return poll(&waiting, 1, 0) != 0;
}

enum class Opening : uint8_t { kNothing, kPart, kWhole, kEnded };

Opening PeekAtOpening(int socket) {
  Token bytes;
  const ssize_t got = recv(socket, &bytes, sizeof(bytes), MSG_PEEK);
  if (got < 0) return errno == EAGAIN ? Opening::kNothing : Opening::kEnded;
  if (got == sizeof(bytes)) return Opening::kWhole;
  pollfd state = {.fd = socket, .events = POLLRDHUP};
  if (poll(&state, 1, 0) <= 0) return Opening::kPart;
  // The rest may have come just before the end.
  return recv(socket, &bytes, sizeof(bytes), MSG_PEEK) == sizeof(bytes) ? Opening::kWhole
                                                                        : Opening::kEnded;
}

// Returns the caller's IP address or process id, or an empty string for another user's process.
std::string SourceOf(int socket, int family) {
  if (family != AF_UNIX) return std::string(Address::OfPeer(socket).value_or(Address()).ip());
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return "";
  return peer.uid == geteuid() ? std::to_string(peer.pid) : "";
}

}  // namespace

StatusOr<std::shared_ptr<Listener>> Listener::Open(EventLoop& loop, const Address& address,
                                                   const Token& token,
                                                   Connection::MessageHandler admit,
                                                   std::function<void(const Status&)> fail) {
  auto listener = std::make_shared<Listener>(loop);
  listener->token_ = token;
  listener->admit_ = std::move(admit);
  listener->fail_ = std::move(fail);
  HCCL_ASSIGN_OR_RETURN(listener->socket_, address.Listen());
  const int socket = listener->socket_.get();
  HCCL_ASSIGN_OR_RETURN(const Address bound, Address::OfSocket(socket));
  listener->address_ = address.family() == AF_UNIX ? bound : address.WithPort(bound.port());
  HCCL_ASSIGN_OR_RETURN(listener->watch_,
                        loop.WatchEdges(socket, IfAlive(listener.get(), &Listener::AcceptSome)));
  return listener;
}

void Listener::AcceptSome() {
  if (will_accept_) return;
  for (int i = 0; i < kAcceptsInARound; ++i) {
    StatusOr<Fd> socket = AcceptCaller(socket_.get());
    if (!socket.ok()) {
      if (errno == EAGAIN) return;
      if (errno != EMFILE && errno != ENFILE && errno != ENOMEM && errno != ENOBUFS) continue;
      // accept4 asks for a descriptor before it looks for a caller.
      if (!HasCaller(socket_.get())) return;
      if (!DropAStranger()) return OnShortage(socket.status());
      continue;
    }
    short_since_.reset();
    AddWaiter(*std::move(socket));
  }
  loop_.Post(IfAlive(this, [](Listener& self) {
    self.will_accept_ = false;
    self.AcceptSome();
  }));
  will_accept_ = true;  // This comes last, because Post may throw std::bad_alloc.
}

void Listener::AddWaiter(Fd socket) {
  const Opening opening = PeekAtOpening(socket.get());
  if (opening == Opening::kWhole) return Answer(std::move(socket));
  std::string source = SourceOf(socket.get(), address_.family());
  if (opening == Opening::kEnded || source.empty()) return;
  const uint64_t id = ++last_id_;
  auto watch =
      loop_.WatchEdges(socket.get(), IfAlive(this, [id](Listener& self) { self.Examine(id); }));
  if (!watch.ok()) return;
  waiters_.emplace(id, Waiter{std::move(socket), *std::move(watch), std::move(source),
                              EventLoop::Clock::now() + kProofDeadline, opening == Opening::kPart});
  if (waiters_.size() > kMostWaiters) waiters_.erase(LeastLikelyPeer());
  SweepLater();
}

void Listener::Examine(uint64_t id) {
  Waiter& waiter = waiters_.at(id);
  const Opening opening = PeekAtOpening(waiter.socket.get());
  waiter.has_spoken = opening == Opening::kPart;
  if (opening == Opening::kNothing || opening == Opening::kPart) return;
  waiter.watch.reset();
  if (opening == Opening::kWhole) Answer(std::move(waiter.socket));
  waiters_.erase(id);
}

void Listener::Answer(Fd socket) {
  const Connection::Ptr connection = Connection::Answer(loop_, std::move(socket), token_);
  answered_[connection] = EventLoop::Clock::now() + kProofDeadline;
  connection->SetHandlers(
      IfAlive(this, &Listener::Admit),
      IfAlive(this, [](Listener& self, const Connection::Ptr& ended, const Status& /*why*/) {
        self.answered_.erase(ended);
      }));
  SweepLater();
}

// A real peer sends its token in one piece, and opens few connections at once. So this prefers a
// caller that has sent part of a token, and then one whose source has many connections.
Listener::Waiters::iterator Listener::LeastLikelyPeer() {
  std::map<std::string, int> calls;
  for (const auto& [id, waiter] : waiters_) ++calls[waiter.source];
  return std::max_element(waiters_.begin(), waiters_.end(), [&](const auto& a, const auto& b) {
    return std::pair(a.second.has_spoken, calls[a.second.source]) <
           std::pair(b.second.has_spoken, calls[b.second.source]);
  });
}

// A silent caller gets a moment first, since it may be a peer that is about to speak.
bool Listener::DropAStranger() {
  const auto overdue = EventLoop::Clock::now() + kProofDeadline - kLongestShortage;
  const auto stranger = std::find_if(waiters_.begin(), waiters_.end(), [&](const auto& each) {
    return each.second.has_spoken || each.second.deadline <= overdue;
  });
  if (stranger == waiters_.end()) return false;
  waiters_.erase(stranger);
  return true;
}

// One timer serves all callers, so a flood does not pile up timers either.
void Listener::SweepLater() {
  if ((waiters_.empty() && answered_.empty()) || will_sweep_) return;
  loop_.After(kSweepPeriod, IfAlive(this, [](Listener& self) {
                const auto now = EventLoop::Clock::now();
                std::erase_if(self.waiters_,
                              [&](const auto& each) { return each.second.deadline <= now; });
                std::erase_if(self.answered_, [&](const auto& each) { return each.second <= now; });
                self.will_sweep_ = false;
                self.SweepLater();
              }));
  will_sweep_ = true;
}

void Listener::OnShortage(const Status& why) {
  const auto now = EventLoop::Clock::now();
  if (!short_since_) short_since_ = now;
  if (now - *short_since_ >= kLongestShortage) {
    short_since_.reset();
    return fail_(why);
  }
  if (will_retry_) return;
  loop_.After(kRetryDelay, IfAlive(this, [](Listener& self) {
                self.will_retry_ = false;
                self.AcceptSome();
              }));
  will_retry_ = true;
}

void Listener::Admit(const Connection::Ptr& connection, Message& message) {
  answered_.erase(connection);
  connection->SetHandlers(nullptr, nullptr);
  admit_(connection, message);
}

}  // namespace hccl
