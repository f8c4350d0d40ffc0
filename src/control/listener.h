// Accepts connections, and passes on those that prove the token in time. It lives on the event
// loop.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "control/connection.h"

namespace hccl {

class Listener : public std::enable_shared_from_this<Listener> {
 public:
  // `admit` gets each connection with its first message, and takes it over. `fail` is told if no
  // more can be accepted.
  static StatusOr<std::shared_ptr<Listener>> Open(EventLoop& loop, const Address& address,
                                                  const Token& token,
                                                  Connection::MessageHandler admit,
                                                  std::function<void(const Status&)> fail);

  explicit Listener(EventLoop& loop) : loop_(loop) {}

  const Address& address() const { return address_; }

 private:
  // A caller from which less than a token has come. Nothing is read until there is that much.
  struct Waiter {
    Fd socket;
    std::shared_ptr<EventLoop::Watch> watch;  // After the socket, so that it ends first.
    std::string source;                       // Its host, or on a Unix socket its process.
    EventLoop::Clock::time_point deadline;
    bool has_spoken = false;
  };
  using Waiters = std::map<uint64_t, Waiter>;  // The oldest first.

  void AcceptSome();
  void AddWaiter(Fd socket);
  void Examine(uint64_t id);
  void Answer(Fd socket);
  Waiters::iterator LeastLikelyPeer();
  bool DropAStranger();
  void SweepLater();
  void OnShortage(const Status& why);
  void Admit(const Connection::Ptr& connection, Message& message);

  EventLoop& loop_;
  Address address_;
  Token token_{};
  Connection::MessageHandler admit_;
  std::function<void(const Status&)> fail_;
  Fd socket_;
  std::shared_ptr<EventLoop::Watch> watch_;
  Waiters waiters_;
  uint64_t last_id_ = 0;
  // These connections have until their deadlines to send a message. A wrong token ends one at once.
  std::map<Connection::Ptr, EventLoop::Clock::time_point> answered_;
  std::optional<EventLoop::Clock::time_point> short_since_;
  bool will_accept_ = false;
  bool will_retry_ = false;
  bool will_sweep_ = false;
};

}  // namespace hccl
