// One worker's transports, and its link to each peer that it has needed.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "base/settings.h"
#include "transport/link.h"
#include "transport/route.h"

namespace hccl {

class LinkProbe;
class Multiplexer;

class LinkSet {
 public:
  // `want` is called once for each peer that is needed and has no link. It must not block.
  LinkSet(int rank, int ranks, const LinkShape& shape, std::function<void(int peer)> want);
  ~LinkSet();

  struct Choices {
    // The bits of the transports that may carry the link to a peer.
    std::function<uint8_t(int peer)> allowed;
    std::function<StatusOr<std::unique_ptr<Transport>>(TransportKind)> make;
    // How long a probe that starts now may take.
    std::function<std::chrono::milliseconds()> probe_timeout;
  };
  Status Prepare(Choices choices);
  // Makes the transport, unless that has been tried. One that no link needs is never made, since
  // polling it would slow the others.
  Status Need(TransportKind kind);
  void Adopt(TransportKind kind, std::unique_ptr<Transport> transport);
  // Destroys all links and transports, which ends their access to the user's memory.
  void Close();

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(transports_to_.size()); }
  const LinkShape& shape() const { return shape_; }
  // The bits of the transports that the link to a peer may use: only one, once it has started. Any
  // thread may call it.
  uint8_t TransportsTo(int peer) const { return transports_to_[peer].load(); }

  // The data path.

  // Opens a route's lane for one run of a plan. Returns null until the peer's link has started.
  Lane* OpenLane(int peer, Route route, bool sends, bool receives) {
    return route < kDedicatedLanes ? LinkLane(peer, static_cast<int>(route))
                                   : OpenSharedLane(peer, route, sends, receives);
  }
  // `lane` is null if the run ended without the link, as a share with nothing for the peer can.
  void CloseLane(int peer, Route route, Lane* lane, bool sends, bool receives) {
    if (route >= kDedicatedLanes && lane != nullptr) CloseSharedLane(peer, *lane, sends, receives);
  }
  // Whether a frame from the peer waits on the route. It makes no system call.
  bool HasFrame(int peer, Route route);
  // Returns the label of the oldest unread frame on each collective route. The label includes the
  // route only for a captured collective.
  std::vector<Label> UnreadCollectives(int peer);
  // This rank, and the peers whose links have started.
  const std::vector<int>& linked() const { return linked_; }
  void Want(int peer);
  bool has_network() const { return has_network_; }
  // How many links have started on shared memory.
  int shm_links() const { return shm_links_; }

  void Flush() {
    if (!multiplexing_.empty()) FlushMultiplexers();
    for (const TransportEntry& entry : transports_) entry.transport->Flush();
  }
  bool Poll();
  // Makes progress while this rank is in no call, so that peers are not blocked on full lanes.
  void Serve();
  // As Transport::PrepareToSleep, giving each descriptor to `watch`.
  bool PrepareToSleep(absl::FunctionRef<void(int fd)> watch);

  // These set a link up, in the order given at Link. Open replaces a link that has not started.

  StatusOr<Greeting> Open(int peer, TransportKind kind, bool dialer);
  StatusOr<Greeting> Accept(int peer, const Greeting& greeting);
  Status Start(int peer, Fd socket);
  // Replaces Start for a link that is probed first. The link starts when AdvanceProbe returns true.
  Status StartProbe(int peer, Fd socket, bool dialer);
  StatusOr<bool> AdvanceProbe(int peer);
  // Destroys a link that has not started.
  void Discard(int peer);
  // Records why the peer cannot be reached.
  void MarkBroken(int peer, const Status& why) { peers_[peer].broken = why; }

  Status Health(int peer);
  Status Outage(int peer) const {
    return FailoverOf(peer) != nullptr ? FailoverOf(peer)->outage() : OkStatus();
  }
  uint64_t Retries(int peer) const {
    return FailoverOf(peer) != nullptr ? FailoverOf(peer)->retries() : 0;
  }
  bool Delivered();

  Status Register(uint64_t id, std::span<std::byte> region);
  Status RegisterOnDevice(uint64_t id, const DeviceRegion& region);
  Status Deregister(uint64_t id);

 private:
  struct TransportEntry {
    TransportKind kind;
    std::unique_ptr<Transport> transport;
  };
  struct Peer {
    std::unique_ptr<Link> link;
    std::unique_ptr<LinkProbe> probe;
    std::unique_ptr<Multiplexer> multiplexer;
    Status broken;
    TransportKind kind = TransportKind::kShm;
    bool wanted = false;
    bool started = false;
  };

  Lane* LinkLane(int peer, int index) const {
    return lanes_[static_cast<size_t>(peer) * kLanesPerLink + index];
  }
  Failover* FailoverOf(int peer) const {
    return peers_[peer].started ? peers_[peer].link->failover() : nullptr;
  }
  Transport* Find(TransportKind kind) const;
  void Publish(int peer);
  Multiplexer* MultiplexerOf(int peer);
  Lane* OpenSharedLane(int peer, Route route, bool sends, bool receives);
  void CloseSharedLane(int peer, Lane& lane, bool sends, bool receives);
  void KeepServing(Multiplexer& multiplexer);
  void FlushMultiplexers();
  // These two return whether they buffered any unexpected frame.
  bool ClearSharedLane(int peer);
  bool ClearSharedLanes();

  const int rank_;
  const LinkShape shape_;
  const std::function<void(int)> want_;
  Choices choices_;                                         // Empty once closed.
  std::array<Status, kTransportNames.size()> make_errors_;  // Why a transport could not be made.
  std::vector<std::atomic<uint8_t>> transports_to_;
  bool has_network_ = false;
  int shm_links_ = 0;
  std::vector<Lane*> lanes_;
  std::vector<TransportEntry> transports_;
  std::vector<Peer> peers_;  // After the transports, so that links are destroyed first.
  std::vector<std::shared_ptr<Lane>> self_lanes_;
  std::vector<int> linked_;
  std::vector<Multiplexer*> multiplexing_;  // The multiplexers that are in use.
  size_t polls_ = 0;
};

}  // namespace hccl
