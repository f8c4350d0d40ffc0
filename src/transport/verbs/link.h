// A verbs link: a queue pair for each path of its bond, and the lanes that share them.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/link.h"
#include "transport/rails/bond.h"
#include "transport/verbs/lane.h"
#include "transport/verbs/loopback.h"
#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {

class VerbsTransport;

class VerbsLink final : public Link, private Failover, public rails::Bond::Delegate {
 public:
  static StatusOr<std::unique_ptr<Link>> Open(VerbsTransport& transport, int peer, bool dialer,
                                              rails::Choice choice);
  VerbsLink(const VerbsLink&) = delete;
  ~VerbsLink() override;

  Greeting greeting() const override { return rails::Encode(params_); }
  Status Accept(const Greeting& peer) override;
  Status Start(Fd socket) override;
  Lane& lane(int index) override { return *lanes_[index]; }
  Status health() override;
  Status outage() const override { return bond_.Outage(); }
  void SetProbing(bool probing) override { bond_.set_quiet(probing); }
  bool Delivered() override;
  uint64_t retries() const override;

  // For the lanes.
  // These make the transport's next Flush call Flush here, or its next Poll call FetchAll.
  void ScheduleFlush();
  void ScheduleFetch();
  // The queue pair for a request that moves this many bytes, or null if it must wait.
  QueuePair* PathFor(size_t bytes);
  int RailOf(const QueuePair& queue_pair) const { return bond_.PairOf(queue_pair.path()).own; }
  int PeerRailOf(const QueuePair& queue_pair) const { return bond_.PairOf(queue_pair.path()).peer; }
  // Fills in `reference`, and returns the part of it that is sent.
  std::span<const std::byte> MakeReference(const std::byte* data, const Pinned& pinned,
                                           Reference& reference) const;
  size_t peer_reference_bytes() const { return Reference::BytesFor(bond_.peer_rails().size()); }
  void GiveBackReceived(Buffer* buffer);
  // Revokes access to memory, and tells the peer. The first cause is kept.
  void Break(const Status& cause) override;
  bool broken() const { return !health_.ok(); }
  Loopback& loopback() { return loopback_; }

  // For the loopback.
  int rail_count() const { return static_cast<int>(devices_.size()); }
  Device& DeviceOn(int rail) const;
  StatusOr<std::unique_ptr<QueuePair>> CreateQueuePair(int rail, int path);
  void Post(QueuePair& queue_pair);
  // Halts and drains a queue pair. Its requests are posted again only as they fail, because the
  // device may use their buffers until then.
  void Retire(std::unique_ptr<QueuePair> queue_pair);

  // For the transport. Flush returns whether it must be called again.
  bool Flush();
  void FetchAll();
  void Tick(rails::Clock::time_point now);
  // Returns whether something waits for a send-queue completion, and not only for a message.
  bool awaits_completion() const;
  void OnReceived(QueuePair& queue_pair, const ibv_wc& completion, Buffer* buffer);
  void OnCompleted(QueuePair& queue_pair, const ibv_wc& completion);
  void OnSocketReadable() { bond_.OnSocketReadable(); }
  void OnQueuePairFailed(QueuePair& queue_pair, const Status& cause);
  void OnPortDown(const Device& device, const Status& cause);
  void OnPortUp() { bond_.RetryNow(); }

 private:
  VerbsLink(VerbsTransport& transport, int peer, bool dialer, rails::Choice choice);

  void Dial(int path) override;
  void Drop(int path) override;
  void Probe(int path) override;
  void OnPathsChanged() override { ScheduleFlush(); }
  void OnPathMessage(const rails::PathMessage& message) override;
  void OnPeerClosed(const Status& why) override { Break(why); }

  Status CreatePath(int path, int rail);
  void OnConnected(QueuePair& queue_pair);
  void Stop(Status health);
  void DestroyDrained(rails::Clock::time_point now, const VerbsLink* only);
  bool AllAcknowledged() const;
  void AdvanceLossCheck();
  void CheckForLoss(rails::Clock::time_point now);

  StatusOr<bool> Dispatch(const ibv_wc& completion, Buffer* buffer);
  void OnFailure(QueuePair& queue_pair, const ibv_wc& completion);
  void OnWrCompleted(const QueuePair::WrContext& context, bool succeeded);

  VerbsTransport& transport_;
  CommonState& common_;
  const std::vector<int> devices_;  // By rail.
  const std::string name_;
  rails::LinkParams params_;
  rails::Bond bond_;
  std::vector<std::unique_ptr<VerbsLane>> lanes_;
  std::vector<std::unique_ptr<QueuePair>> paths_;  // Null where the path is down.
  std::vector<std::unique_ptr<QueuePair>> draining_;
  // The queue pairs that have requests to post in this Flush.
  std::vector<QueuePair*> batched_;
  Loopback loopback_{*this, common_};
  Status health_;
  bool flush_scheduled_ = false;
  bool fetch_scheduled_ = false;
  bool waits_for_room_ = false;
  bool confirming_ = false;
  // A path has failed, and the lanes have yet to queue their LossChecks.
  bool loss_check_pending_ = false;
  std::optional<rails::Clock::time_point> lacking_since_;
  bool delivered_at_break_ = false;
  // False once the peer has broken the protocol, or the link is closing. Later messages are
  // dropped.
  bool trusted_ = true;
};

}  // namespace hccl::verbs
