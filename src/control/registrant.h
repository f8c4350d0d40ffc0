// The client of the rendezvous. It registers one rank and enforces its deadline for start-up. It
// lives on the event loop until start-up is over.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "control/connection.h"

namespace hccl {

struct Identity {
  RendezvousId rendezvous_id;
  int rank = 0;
  int ranks = 1;
  std::chrono::milliseconds timeout{};
  std::chrono::milliseconds link_timeout{};
};

class Registrant : public std::enable_shared_from_this<Registrant> {
 public:
  struct Handlers {
    // This names the rank's parent in the tree. The first rank to arrive has none, and gets the
    // table of all ranks instead.
    std::function<void(const Contact&)> on_parent;
    std::function<void(absl::string_view)> on_table;
    std::function<void(const Status&)> fail;
  };

  // A rank that has an error to give instead of peer info declines.
  Registrant(EventLoop& loop, const Identity& identity, const Contact& contact,
             StatusOr<std::string> peer_info, Handlers handlers);

  void Begin();
  // From here on the parent watches this rank, and the rendezvous need not.
  void ReportAttached();
  void Announce(const Status& error);

 private:
  Registration MakeRegistration() const;
  void Call();
  void OnMessage(const Connection::Ptr& connection, Message& message);
  void OnEnd(const Connection::Ptr& connection, const Status& why);
  bool ShouldCallAgain(bool was_connected);
  void OnSealedKey(absl::string_view sealed);
  bool AwaitsKey() const { return identity_.rendezvous_id.sealed && key_ == RendezvousKey{}; }
  void Expire();

  EventLoop& loop_;
  const Identity identity_;
  const Contact contact_;
  const StatusOr<std::string> peer_info_;
  const Handlers handlers_;
  const EventLoop::Clock::time_point begun_ = EventLoop::Clock::now();
  EventLoop::Clock::time_point last_call_ = EventLoop::Clock::time_point::max();
  std::chrono::milliseconds retry_delay_{1};
  Connection::Ptr connection_;
  RendezvousKey key_ = identity_.rendezvous_id.key;
  bool registered_ = false;
};

}  // namespace hccl
