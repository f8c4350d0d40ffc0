// A libfabric link: a peer's address, the lanes that share it, and a socket whose end-of-file shows
// that the peer is gone. Connectionless providers have no other way to detect that.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/running_clock.h"
#include "transport/link.h"
#include "transport/ofi/lane.h"
#include "transport/ofi/sleep_phases.h"

namespace hccl::ofi {

class OfiLink final : public Link {
 public:
  OfiLink(OfiTransport& transport, uint64_t id, bool dialer);
  OfiLink(const OfiLink&) = delete;
  ~OfiLink() override;

  Greeting greeting() const override;
  Status Accept(const Greeting& peer) override;
  Status Start(Fd socket) override;
  Lane& lane(int index) override { return *lanes_[index]; }
  Status health() override;
  bool Delivered() override;

  // For its lanes.

  // Has the transport's next Flush call Flush here.
  void ScheduleFlush();
  // Both return whether the provider took the request, and with it the buffer.
  bool Send(Buffer* buffer, Header header, size_t body_bytes);
  bool Read(Buffer* context, Reference source, std::span<std::byte> destination, void* descriptor);

  // For the transport.

  // Returns false if it must be called again, since the provider had no room.
  bool Flush();
  void FetchAll();
  void OnMessage(const Header& header, Buffer* buffer, size_t body_bytes);
  void OnCompleted(Buffer* buffer, const Status& outcome);
  // Drains the socket of wake-up bytes, and breaks the link at end-of-file.
  void ReadSocket();
  // Writes a byte to the socket, if the peer's provider cannot wake it and it may be asleep.
  void WakePeer();
  // Schedules a sleep notice if the peer takes this end to be awake, and returns whether it did.
  bool AnnounceSleep();
  // Returns whether there are requests that the provider has yet to accept or to complete.
  bool has_pending_requests() const { return !broken() && (requests_ > 0 || flush_scheduled_); }
  bool has_buffers_in_flight() const;
  void ReleaseRegions();

  // Stops sending, and tells the peer. The first cause is kept.
  void Break(const Status& cause);
  // Works like Break, but takes the whole message, and so allocates nothing.
  void Stop(const Status& health);
  bool broken() const { return !health_.ok(); }

 private:
  using Clock = RunningClock;

  GreetingHeader OwnGreetingHeader() const;
  Status CheckCompatible(const GreetingHeader& theirs) const;
  bool Post(Buffer* buffer, Header header, size_t body_bytes);
  bool Posted(const char* call, ssize_t result);
  bool SendSleepNotice();
  void OnSleepNotice(const Header& header, Buffer* buffer);
  bool must_wake_peer() const { return peer_needs_wakeup_ && phases_.peer_may_sleep(); }
  void WakePeerForRequest();
  void ScheduleWakeup();
  void CheckSocket();

  OfiTransport& transport_;
  const uint64_t id_;
  const bool dialer_;
  uint64_t id_at_peer_ = 0;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  std::vector<std::unique_ptr<OfiLane>> lanes_;
  Fd socket_;
  Status health_;
  bool peer_needs_wakeup_ = false;
  SleepPhases phases_;
  bool wakeup_is_due_ = false;
  bool notice_is_due_ = false;
  bool flush_scheduled_ = false;
  bool trusted_ = true;         // False once the peer has broken the protocol.
  bool has_completed_ = false;  // At least one request has completed.
  int requests_ = 0;
  uint32_t messages_sent_ = 0;
  uint64_t messages_received_ = 0;
  uint64_t bytes_read_ = 0;
  // Both are cleared whenever the provider accepts a request.
  std::optional<Clock::time_point> refused_since_;
  std::optional<Clock::time_point> unconfirmed_since_;
};

}  // namespace hccl::ofi
