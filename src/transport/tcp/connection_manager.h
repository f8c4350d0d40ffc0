// Makes the sockets that links dial. It connects from a chosen interface, listens on each
// interface, and hands an incoming connection to the link whose secret it presents.
//
// The control plane's listener cannot do this. It is on one interface, which may be the one that
// has failed, and it runs on another thread, in a layer above the transports.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "transport/tcp/common_state.h"
#include "transport/tcp/record.h"

namespace hccl::tcp {

class ConnectionManager final : public network::EventHandler {
 public:
  explicit ConnectionManager(CommonState& common) : common_(common) {}

  // An interface is given by its index in the plan. Returns the port.
  // An optional listener takes a port only from the last quarter of a wide range, so that it leaves
  // room for those that a job cannot do without.
  StatusOr<uint16_t> Listen(int interface, bool is_optional);
  // Returns a socket whose non-blocking connect has started.
  StatusOr<Fd> Connect(std::optional<int> interface, const rails::Rail& to);

  bool OnEvents(uint32_t events) override;
  void Tick(rails::Clock::time_point now);

 private:
  struct Listener {
    Fd socket;
    uint16_t port = 0;
    bool paused = false;  // Accepting is paused because descriptors or memory ran out.
  };
  struct PendingConnection {
    Fd socket;
    rails::Clock::time_point deadline;
    Header hello;
    size_t received = 0;  // Bytes read of the hello and its padding.
  };

  void AcceptAll(Listener& listener);
  // Reads more of the hello. It closes the socket if that is wrong, or hands it over once it is all
  // in.
  void ReadHello(PendingConnection& pending);
  // A link takes a refusal to mean that its peer is gone, but calls again after a reset.
  void Refuse(PendingConnection& pending);
  void Reset(PendingConnection& pending);

  CommonState& common_;
  std::vector<Listener> listeners_;        // By interface.
  std::deque<PendingConnection> pending_;  // The oldest first.
};

}  // namespace hccl::tcp
