// A link over a network: its lanes, and the bond of paths that they are striped over. Each
// transport derives its link from this, and adds the Wire and the making of paths.
#pragma once

#include <deque>
#include <string>

#include "transport/network/lane.h"
#include "transport/network/zero_copy_threshold.h"

namespace hccl::network {

class NetworkLink : public Link,
                    public Wire,
                    public rails::Bond::Delegate,
                    private Failover,
                    private EventHandler {
 public:
  NetworkLink(const NetworkLink&) = delete;
  // The derived class must have called Close.
  ~NetworkLink() override { context_.Remove(*this); }

  Greeting greeting() const override { return rails::Encode(params_); }
  // The socket becomes the bond's side channel, if it is valid.
  Status Start(Fd socket) override;
  Lane& lane(int index) final { return lanes_[index]; }
  Status health() override;

  Context& context() const { return context_; }
  // Closes all paths, which tells the peer. The first cause is kept.
  void Break(const Status& cause) final;
  bool broken() const { return !health_.ok(); }
  rails::Clock::time_point broken_at() const { return broken_at_; }

  // For the lanes.

  // These make the context's next Flush, or its next FetchOverdue, call this link.
  void ScheduleFlush() {
    if (!std::exchange(flush_scheduled_, true)) context_.to_flush_.push_back(this);
  }
  void ScheduleFetch() {
    if (!std::exchange(fetch_scheduled_, true)) context_.to_fetch_.push_back(this);
  }
  int ChoosePath(size_t bytes) { return bond_.Choose(bytes); }
  void Charge(int path, size_t bytes) { bond_.Charge(path, bytes); }
  PathId IdOf(int path) const {
    return {.index = static_cast<uint16_t>(path), .generation = bond_.GenerationOf(path)};
  }
  // Fills in `reference`, and returns the part of it that is sent.
  std::span<const std::byte> MakeReference(const std::byte* data, const Registration& registration,
                                           Reference& reference) const;
  Transfer TransferOn(int path, std::span<std::byte> local, const Registration& registration,
                      const Reference& remote) const;
  // These two may break the link, even in the middle of a Flush. The first is for a pool that is
  // not registered, and returns null only if memory has run out.
  Buffer TakeBuffer(BufferPool& pool);
  // Returns null while no buffer is free. The pool grows only once none has come back for a while,
  // and if it cannot, the link breaks at its timeout.
  Buffer AwaitBuffer(BufferPool& pool);
  bool BeatsCopying(uint64_t block_bytes);

  // For the wire. A message that breaks the protocol breaks the link, and later ones are dropped.
  // Valid ones are taken even after a break or their path's failure, since the sender relies on it.

  void OnMessage(const Header& header, std::span<const std::byte> body);
  // A stream calls this instead. A frame's body must then be read as `partial` says.
  void OnHeader(const Header& header, PartialFrame& partial);
  void OnCompleted(const Request& request, bool succeeded) {
    lanes_[request.lane].OnCompleted(request, succeeded);
  }
  // Fails a read into a buffer that the wire cannot stop. The wire keeps the buffer until it ends.
  Buffer AbandonRead(const Request& request) {
    return lanes_[request.lane].receiver().AbandonRead(request.number);
  }
  // Gives the wire all that is due, and flushes it. Returns false if it must be called again.
  bool Flush();

 protected:
  // The choice's `nics` index the keys of a Registration.
  NetworkLink(Context& context, int peer, bool dialer, rails::Choice choice, int streams,
              DeviceAccess* device_access = nullptr);

  // The timer has fired.
  virtual void Tick(rails::Clock::time_point now) { bond_.Tick(now); }
  void OnPeerClosed(const Status& why) override { Break(why); }

  // Works like Break, but takes the whole message, and so allocates nothing.
  void Stop(Status health);
  // It is for the destructor of the derived class. Later messages are dropped.
  void Close();
  // The wire calls this once neither it nor the peer can touch this end's memory.
  void ReleaseMemory();

  bool started() const { return started_; }
  bool flush_scheduled() const { return flush_scheduled_; }
  // Returns whether a frame or an awaited ack has yet to be given to the wire.
  bool HasUnsent();
  uint64_t UnsentFrames();
  bool AllCompleted();
  // Returns whether a lane waits for a request to complete, and not only for a message.
  bool AwaitsCompletion();
  bool ExposesUserMemory();
  // Returns whether the peer has acked every frame. If not, this asks it for acks.
  bool Confirm();

  Context& context_;
  const std::vector<int> nics_;  // By rail.
  std::string name_;             // It comes before the cause of a break, unless it is empty.
  rails::LinkParams params_;
  rails::Bond bond_;

 private:
  friend class Context;

  Status outage() const final { return bond_.Outage(); }
  uint64_t retries() const final;
  void SetProbing(bool probing) final { bond_.set_quiet(probing); }
  void Drop(int path) final;
  void OnPathsChanged() final { ScheduleFlush(); }
  bool OnEvents(uint32_t events) final;  // Handles the side channel.

  // Returns whether the link stays in the context's list.
  bool FlushScheduled();
  void FetchOverdue();
  void Receive(const Header& header, std::span<const std::byte> body, PartialFrame* partial);
  Status Dispatch(const Header& header, std::span<const std::byte> body, PartialFrame* partial);
  bool SendPings();
  int64_t NowNs() const;

  std::deque<NetworkLane> lanes_;
  ZeroCopyThreshold threshold_;
  Status health_;
  rails::Clock::time_point broken_at_;
  bool started_ = false;
  bool trusted_ = true;
  bool flush_scheduled_ = false;
  bool fetch_scheduled_ = false;
  bool ping_is_due_ = false;
  bool pong_is_due_ = false;
};

}  // namespace hccl::network
