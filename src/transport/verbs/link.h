// The verbs wire of a network link: a queue pair for each path of its bond.
#pragma once

#include <memory>
#include <vector>

#include "transport/network/link.h"
#include "transport/verbs/loopback.h"
#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {

class VerbsTransport;

class VerbsLink final : private DeviceAccess, public network::NetworkLink {
 public:
  static StatusOr<std::unique_ptr<Link>> Open(VerbsTransport& transport, int peer, bool dialer,
                                              const rails::Choice& choice);
  ~VerbsLink() override;

  Status Accept(const Greeting& peer) override;
  Status health() override;
  bool Delivered() override;

  // For the loopback.
  int rail_count() const { return static_cast<int>(nics_.size()); }
  Device& DeviceOn(int rail) const;
  StatusOr<std::unique_ptr<QueuePair>> CreateQueuePair(int rail, int path);
  void Post(QueuePair& queue_pair);
  // Halts and drains a queue pair. Its requests are posted again only as they fail, because the
  // device may use their buffers until then.
  void Retire(std::unique_ptr<QueuePair> queue_pair);

  // For the transport.
  // Returns whether something waits for a send-queue completion, and not only for a message.
  bool WaitsOnSendQueue();
  void OnReceived(QueuePair& queue_pair, const ibv_wc& completion, const std::byte* message);
  void OnSendQueueCompletion(QueuePair& queue_pair, const ibv_wc& completion);
  void OnQueuePairFailed(QueuePair& queue_pair, const Status& cause);
  void OnPortDown(const Device& device, const Status& cause);
  void OnPortUp() { bond_.RetryNow(); }

 private:
  VerbsLink(VerbsTransport& transport, int peer, bool dialer, const rails::Choice& choice);

  bool Upload(const std::byte* data, std::span<std::byte> destination) override {
    return loopback_.Upload(data, destination);
  }
  bool uploading() const override { return loopback_.uploading(); }

  Posted Send(int path, const network::Header& header, std::span<const std::byte> body,
              const network::Request& request) override;
  bool Read(int path, const network::Transfer& transfer, const network::Request& request) override;
  bool Write(int path, const network::Transfer& transfer, const network::Header& header,
             const network::Request& request) override;
  bool CanReadInto(int path, const network::Region& region) override {
    return !region.on_device || loopback_.WorksOn(bond_.PairOf(path).own);
  }
  bool FlushPaths() override;
  void ClosePath(int path) override;
  void CloseAllPaths() override;

  void Dial(int path) override;
  void Probe(int path) override;
  void OnPathMessage(const rails::PathMessage& message) override;
  void OnPeerClosed(const Status& why) override;
  void Tick(rails::Clock::time_point now) override;

  Status CreatePath(int path, int rail);
  void OnConnected(QueuePair& queue_pair);
  void DestroyDrained(rails::Clock::time_point now, const VerbsLink* only);
  bool AllAcknowledged();
  void OnFailure(QueuePair& queue_pair, const ibv_wc& completion);
  void OnWrCompleted(const QueuePair& queue_pair, const QueuePair::WrContext& context);

  VerbsTransport& transport_;
  CommonState& common_;
  std::vector<std::unique_ptr<QueuePair>> paths_;  // Null where the path is down.
  std::vector<std::unique_ptr<QueuePair>> draining_;
  Loopback loopback_{*this, common_};
  bool confirming_ = false;  // Delivered waits for the peer's NICs.
  bool delivered_at_break_ = false;
  uint64_t bytes_read_ = 0;
  uint64_t bytes_written_ = 0;
};

}  // namespace hccl::verbs
