// What the links of one network transport share: memory, an epoll set, a timer, and the lists of
// links that have work to do.
#pragma once

#include <utility>
#include <vector>

#include "base/epoll.h"
#include "base/settings.h"
#include "transport/network/buffer_pool.h"
#include "transport/network/wire.h"
#include "transport/rails/bond.h"

namespace hccl::network {

class NetworkLink;

// What a descriptor in the epoll set belongs to.
class EventHandler {
 public:
  // Returns whether anything happened. The descriptor may have been closed since epoll_wait
  // returned.
  virtual bool OnEvents(uint32_t events) = 0;

 protected:
  ~EventHandler() = default;
};

class Context final : private EventHandler {
 public:
  // A stream has no `registrar`. Any other must outlive this.
  Context(const WireTraits& wire, const LinkShape& links, const Settings& settings,
          const RailPlan& plan, Registrar* registrar);
  // It registers what one link needs, so that too low a memlock limit shows at start-up.
  Status Start();

  // With a null `handler`, the descriptor only wakes a sleeper.
  Status Watch(int fd, EventHandler* handler) { return epoll.Watch(fd, {.ptr = handler}); }
  // Runs the handlers of the descriptors that are ready, which costs a system call. Returns whether
  // anything happened.
  bool ServeEvents();
  // Works like ServeEvents, but only every few milliseconds, for a thread that never sleeps.
  bool ServeEventsIfDue();

  // Sends what the lanes have queued.
  void Flush() {
    if (!to_flush_.empty()) FlushLinks();
  }
  // Starts to read the frames that no receive has been posted for. Poll calls this first, when the
  // executor has had its chance to post one. Returns whether there were any.
  bool FetchOverdue();

  const std::vector<NetworkLink*>& links() const { return links_; }
  // Returns whether some link waits for a path, a buffer or room on its wire.
  bool has_waiting_links() const { return !to_flush_.empty(); }
  // The pool for a copy of a frame of this size.
  BufferPool& OutgoingPool(size_t size) { return size <= small.buffer_bytes() ? small : outgoing; }
  BufferPool& IncomingPool(size_t size) { return size <= small.buffer_bytes() ? small : incoming; }

  // Returns whether a frame or a grant may hold on to a buffer of `incoming`. A lane's worth must
  // keep coming back, for reads.
  bool CanSpareIncoming() const {
    return std::cmp_greater(incoming.available() + buffers_being_read, shape.slots);
  }

  const WireTraits traits;
  const LinkShape shape;
  rails::BondContext bonding;
  Epoll epoll;
  Regions regions;
  BufferPool small;  // It holds the frames that are sent eagerly, and is not registered.
  BufferPool outgoing;
  BufferPool incoming;
  // It is not registered. Frames wait here, at the cost of a copy, when the two above are short, so
  // pinned memory does not grow with the number of peers.
  BufferPool overflow;
  size_t buffers_being_read = 0;
  // A frame has been queued that could be written, if the peer's offer has come since the last
  // Poll.
  bool looks_for_offers = false;

 private:
  friend class NetworkLink;

  bool OnEvents(uint32_t events) override;  // Handles the timer.
  void FlushLinks();
  void Add(NetworkLink& link);
  void Remove(NetworkLink& link);
  void GrowPools();

  std::vector<NetworkLink*> links_;
  std::vector<NetworkLink*> to_flush_;
  std::vector<NetworkLink*> to_fetch_;
  int64_t events_due_ns_ = 0;
};

}  // namespace hccl::network
