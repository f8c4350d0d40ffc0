// A libfabric link: the Wire under the network lane. A path is an endpoint of this end's with the
// address of one of the peer's. The side channel's end-of-file shows that the peer is gone, which
// connectionless providers cannot detect. link_paths.cc makes paths and finds the silent ones.
#pragma once

#include <optional>
#include <vector>

#include "transport/network/link.h"
#include "transport/ofi/operation.h"
#include "transport/ofi/sleep_phases.h"

namespace hccl::ofi {

class OfiTransport;

class OfiLink final : public network::NetworkLink {
 public:
  OfiLink(OfiTransport& transport, uint64_t id, int peer, bool dialer, rails::Choice choice);
  ~OfiLink() override;

  Greeting greeting() const override;
  Status Accept(const Greeting& peer) override;
  Status health() override;
  bool Delivered() override;

  // The rest is for the transport.

  using NetworkLink::ReleaseMemory;
  using NetworkLink::Stop;
  void OnReceived(const Envelope& envelope, std::span<const std::byte> body);
  void OnEnded(Operation& operation, const Status& outcome);
  void FailPathsOf(int nic, const Status& why);
  // Sends a note, if the peer's provider cannot wake it and it may be asleep.
  void WakePeer();
  // Schedules a sleep notice if the peer takes this end to be awake, and returns whether it did.
  bool AnnounceSleep();
  // Returns whether there are requests that the provider has yet to accept or to complete.
  bool has_pending_requests() const {
    return !broken() && (!pending_.empty() || flush_scheduled());
  }

 private:
  using Clock = rails::Clock;
  using Use = Operation::Use;

  struct Path {
    uint32_t generation = 0;  // It is 0 while the path is closed.
    int nic = 0;
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    int64_t sent = 0;  // These two count the lanes' messages.
    int64_t received = 0;
    std::optional<Signal> unanswered;                // A probe of the peer's.
    Status fault;                                    // FlushPaths fails the path with it.
    std::optional<Clock::time_point> probed_at;      // It is set until the echo comes.
    std::optional<Clock::time_point> suspect_since;  // The peer then answered by another way.
  };

  Posted Send(int path, const network::Header& header, std::span<const std::byte> body,
              const network::Request& request) override;
  bool Read(int path, const network::Transfer& transfer, const network::Request& request) override;
  bool CanReadInto(int /*path*/, const network::Region& /*region*/) override { return reads_end_; }
  bool LetsPeerReadUserMemory() override { return reads_end_; }
  bool FlushPaths() override;
  void ClosePath(int path) override;
  // Operations run on, since a send may have reached a peer that then exited.
  void CloseAllPaths() override {}
  void Dial(int path) override;
  void Probe(int /*path*/) override { ScheduleProbes(Signal::Kind::kProbeOfWaiter); }
  void OnNote(const rails::PrivateData& note) override;
  void Tick(Clock::time_point now) override;

  GreetingHeader OwnGreetingHeader() const;
  Operation* Begin(int path, Use use, size_t body_bytes, const network::Request& request);
  bool Post(int path, Use use, const network::Header& header, std::span<const std::byte> body,
            const network::Request& request);
  bool Track(Operation& operation, const char* call, ssize_t result);
  void Abandon(Operation& operation);
  void CheckForRefusals();
  bool must_wake_peer() const { return peer_needs_wakeup_ && phases_.peer_may_sleep(); }
  void ScheduleWakeup();
  void CheckSocket();

  const Status& OpenPath(int path);
  Path* Find(network::PathId id);
  Signal SignalOn(int path, Signal::Kind kind, int64_t number = 0) const;
  void Queue(const Signal& signal);
  bool SendSignal(const Signal& signal);
  void OnSignal(const Signal& signal);
  void AnswerProbe(Path& path);
  void ScheduleProbes(Signal::Kind kind);
  void QueueProbes(Signal::Kind kind);
  Clock::duration LongestSilence() const;
  void NoteConnectionState(bool works);
  void OnEcho(Clock::time_point probed_at);

  OfiTransport& transport_;
  const uint64_t id_;
  uint64_t id_at_peer_ = 0;
  std::string peer_addresses_;
  // False if a read on a silent path may go on for ever, while other paths could do its work.
  bool reads_end_ = true;
  std::vector<Path> paths_;
  std::vector<Operation*> pending_;
  std::vector<Signal> signals_;  // They wait for room on their paths.
  std::optional<Signal::Kind> due_probes_;

  bool peer_needs_wakeup_ = false;
  SleepPhases phases_;
  bool wakeup_is_due_ = false;
  bool notice_is_due_ = false;
  bool has_completed_ = false;  // At least one request has completed.
  bool was_refused_ = false;    // A working path has had no room since the last FlushPaths.
  int64_t messages_sent_ = 0;
  int64_t messages_received_ = 0;
  uint64_t bytes_read_ = 0;
  std::optional<Clock::time_point> refused_since_;
  std::optional<Clock::time_point> unconnected_since_;
  std::optional<Clock::time_point> unconfirmed_since_;
};

}  // namespace hccl::ofi
