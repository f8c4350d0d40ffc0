// A deterministic network and clock for control-plane protocols. mock_network.cc defines EventLoop
// and Connection, so a test links it in place of hccl_control and runs the protocol unchanged.
//
// Each message has a seeded random delay. A connection keeps its messages in order, as TCP does.
#pragma once

#include <deque>
#include <map>
#include <random>

#include "control/connection.h"

namespace hccl {

// Only one may exist at a time, and it must outlive everything that holds a connection.
class MockNetwork {
 public:
  using Duration = std::chrono::nanoseconds;

  MockNetwork(int ranks, uint32_t seed, Duration longest_delay);
  ~MockNetwork();

  EventLoop& loop(int rank) { return loops_[rank]; }
  static Contact ContactOf(int rank);
  // `accept` gets each new connection with its first message, as from a Listener.
  void Listen(int rank, Connection::MessageHandler accept) { listeners_[rank] = std::move(accept); }
  // The rank refuses connections from now on, and may lose the last messages that it has sent. The
  // caller destroys its protocol objects, which closes their connections.
  void Kill(int rank) { listeners_.erase(rank); }

  void After(Duration delay, std::function<void()> event);
  // Returns false if nothing is left to happen.
  bool RunNextEvent();
  Duration now() const { return now_; }
  // Returns a seeded random number below `bound`.
  int64_t Random(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

 private:
  friend class Connection;

  // One direction of a connection.
  struct Pipe {
    int sender = -1;
    Duration last_arrival{};
    bool truncated = false;  // The sender has died, and the rest of its messages are lost.
    std::function<void(MessageType, const std::string&)> deliver;
  };

  void AfterEarlierMessages(Pipe& pipe, std::function<void()> event);

  std::mt19937_64 random_;
  const Duration longest_delay_;
  Duration now_{};
  std::deque<EventLoop> loops_;
  std::map<int, Connection::MessageHandler> listeners_;
  std::map<const Connection*, std::shared_ptr<Pipe>> outgoing_;
  std::multimap<Duration, std::function<void()>> events_;
};

}  // namespace hccl
