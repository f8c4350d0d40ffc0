// A link that carries all its lanes on TCP. A pass of the executor writes once to each socket that
// it sent on, frames and credits together.
//
// Between two ranks with one interface and one stream each, the link is the socket that carried the
// greetings, and only the kernel retransmits. Any other link is bonded: it dials a socket for each
// path, and keeps each frame until the peer acks it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "transport/link.h"
#include "transport/tcp/common_state.h"
#include "transport/tcp/connection_manager.h"
#include "transport/tcp/tcp_connection.h"
#include "transport/tcp/tcp_lane.h"

namespace hccl::tcp {

class TcpLink final : public Link,
                      private Failover,
                      public rails::Bond::Delegate,
                      public EventHandler {
 public:
  // The peer must present `secret` on each socket that it dials.
  TcpLink(CommonState& common, ConnectionManager& manager, int peer, bool dialer,
          rails::Choice choice, const Label& secret);
  TcpLink(const TcpLink&) = delete;
  TcpLink& operator=(const TcpLink&) = delete;
  ~TcpLink() override;

  Greeting greeting() const override { return rails::Encode(params_); }
  Status Accept(const Greeting& peer) override;
  Status Start(Fd socket) override;
  TcpLane& lane(int index) override { return *lanes_[index]; }
  Status health() override;
  Status outage() const override { return bond_.Outage(); }
  void SetProbing(bool probing) override { bond_.set_quiet(probing); }
  bool Delivered() override;
  uint64_t retries() const override;

  // For the lanes.
  bool bonded() const { return bonded_; }
  bool writable() const { return writable_; }
  // Null while there is no path.
  TcpConnection* ConnectionFor(size_t bytes);
  void WantFlush();
  // Writes the frames that wait, then reads until `satisfied` or until nothing more has come.
  bool ExchangeUntil(absl::FunctionRef<bool()> satisfied);

  // For the connections.
  void QueueAcks(TcpConnection& connection);
  void OnWritten(const RecordHeader& header);
  void OnWritesEnded();
  void AfterRead();
  // Returns whether the hello comes from the peer.
  bool OnHello(TcpConnection& connection, const RecordHeader& header);
  void OnEnded(TcpConnection& connection, const Status& why);
  void Break(const Status& why) override;

  // For the transport. Returns whether the link is to stay in CommonState::to_flush.
  bool Flush();
  void Tick(rails::Clock::time_point now);
  bool MatchesHello(const RecordHeader& hello) const { return bonded_ && hello.label == secret_; }
  void AcceptPath(Fd socket, const RecordHeader& hello);

 private:
  void Dial(int path) override;
  void Drop(int path) override;
  void Probe(int path) override;
  void OnPathsChanged() override;
  void OnPeerClosed(const Status& why) override;
  bool OnEvents(uint32_t events) override;  // Handles the side channel's events.

  Status Listen();
  TcpConnection& ConnectionOf(int path);
  void SendHello(TcpConnection& connection);
  void WriteBonded();
  void CheckForSilence(rails::Clock::time_point now);
  void ScheduleSilenceCheck();

  CommonState& common_;
  ConnectionManager& manager_;
  const std::vector<int> interfaces_;  // Each rail's index in the plan's interfaces.
  const Label secret_;
  Label peer_secret_;
  rails::LinkParams params_;
  rails::Bond bond_;
  std::vector<std::unique_ptr<TcpLane>> lanes_;
  // Indexed by path. They write into the lanes, so they are destroyed first.
  std::vector<std::unique_ptr<TcpConnection>> connections_;
  Status health_;

  bool bonded_ = false;
  bool writable_ = false;
  bool wants_flush_ = false;        // It is in CommonState::to_flush.
  bool silence_check_due_ = false;  // The timer is set to check for silence.
};

}  // namespace hccl::tcp
