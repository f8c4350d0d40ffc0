// A network link whose paths are TCP sockets. A pass of the executor writes once to each socket
// that it sent on, frames and acks together.
//
// A bonded link dials a socket for each path, and the socket that carried the greetings is its side
// channel. But between two ranks with one interface and one stream each, that socket is the sole
// path. The kernel then rides out an outage, and a FIN means that the peer has closed the link.
//
// A reset of the sole path may come from the network, or from a peer that died with bytes unread.
// So both ends call the other's listener, and take a refusal to mean that the peer is gone. The
// dialer's call becomes the new path. The answerer's only asks, and a live dialer resets it.
#pragma once

#include <memory>
#include <vector>

#include "base/log.h"
#include "transport/network/link.h"
#include "transport/tcp/connection_manager.h"
#include "transport/tcp/tcp_connection.h"

namespace hccl::tcp {

class TcpLink final : public network::NetworkLink {
 public:
  // The peer must present `secret` on each socket that it dials.
  TcpLink(CommonState& common, ConnectionManager& manager, int peer, bool dialer,
          rails::Choice choice, int streams, const Label& secret);
  ~TcpLink() override { Close(); }

  Status Accept(const Greeting& peer) override;
  Status Start(Fd socket) override;
  Status health() override;
  bool Delivered() override;

  // For the connections.
  void OnWritten() {
    if (bonded_) ScheduleSilenceCheck();
  }
  // Returns whether the hello comes from the peer.
  bool OnHello(int path, const Header& header);
  // `by_peer` is true if the other end closed the socket in good order, or refused it.
  void OnEnded(int path, const Status& why, bool by_peer);

  // For the connection manager.
  bool MatchesHello(const Header& hello) const {
    return (bonded_ || can_redial_) && !broken() && hello.label == secret_;
  }
  void AcceptPath(Fd socket, const Header& hello);

 private:
  Posted Send(int path, const Header& header, std::span<const std::byte> body,
              const network::Request& request) override;
  bool FlushPaths() override;
  void ReceiveUntil(absl::FunctionRef<bool()> satisfied) override;
  void ClosePath(int path) override;
  void CloseAllPaths() override;

  void Dial(int path) override;
  void Probe(int path) override;
  void OnPeerClosed(const Status& why) override;
  void Tick(rails::Clock::time_point now) override;

  Status Listen(bool is_optional);
  TcpConnection& ConnectionOf(int path);
  void SendHello(int path, size_t padding);
  void CheckForSilence(rails::Clock::time_point now);
  void ScheduleSilenceCheck();

  CommonState& common_;
  ConnectionManager& manager_;
  const Label secret_;
  Label peer_secret_;
  std::vector<std::unique_ptr<TcpConnection>> connections_;  // By path.

  bool bonded_ = false;
  bool can_redial_ = false;         // The path is the sole one, and both ends listen.
  bool found_queue_full_ = false;   // Send has refused a record since the last FlushPaths.
  bool silence_check_due_ = false;  // The timer is set to check for silence.
};

}  // namespace hccl::tcp
