// Calls the peers that a stalled operation waits for: to compare calls, and to find out whether the
// network still reaches them. It lives on the event loop.
#pragma once

#include <map>
#include <set>

#include "control/connection.h"
#include "control/peers.h"

namespace hccl {

class Prober : public std::enable_shared_from_this<Prober> {
 public:
  Prober(EventLoop& loop, const Peers& peers, std::chrono::milliseconds link_timeout)
      : loop_(loop), peers_(peers), link_timeout_(link_timeout) {}

  // Does nothing while an earlier probe of that peer is under way.
  void Ask(int peer, const std::optional<Probe>& probe);
  // For how long the peer's host has not answered. A frozen rank's host does answer.
  EventLoop::Clock::duration Silence(int peer) const;
  // Peers to which the data link has long had no path, whatever the control network does.
  void SetOutages(std::set<int> peers) { outages_ = std::move(peers); }
  // Peers whose host has been silent for longer than a lost packet explains, or that have an
  // outage.
  std::set<int> Unreachable() const;
  // Forgets the silence of peers that no operation waits for any more.
  void KeepOnly(const std::set<int>& peers);
  void Clear() { calls_.clear(); }

 private:
  struct Call {
    Connection::Ptr connection;  // Null if the last try found no path.
    EventLoop::Clock::time_point since;
  };

  void OnEnd(int peer);

  EventLoop& loop_;
  const Peers& peers_;
  const std::chrono::milliseconds link_timeout_;
  std::map<int, Call> calls_;
  std::set<int> outages_;
};

}  // namespace hccl
