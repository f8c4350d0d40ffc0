// The contract between the executor and every transport, apart from the data path in lane.h.
//
// A Transport holds one worker's Links of one kind, and a Link joins two ranks by several Lanes. A
// full lane never holds up another. No call blocks, and the worker's lock serialises all of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/fd.h"
#include "base/status.h"
#include "transport/lane.h"

namespace hccl {

// The dimensions of a link. Both ends must use the same values.
struct LinkShape {
  int lanes = 1;
  // A sender whose frames have all been released can send this many more, provided that the
  // receiver has called Transport::Flush since. It never has more than twice as many outstanding.
  // At most 16.
  int slots = 8;
  size_t slot_bytes = 32 << 10;  // The largest frame. A frame may be empty.
};

// What one end tells the other to set a link up.
struct Greeting {
  std::string bytes;
  int fd = -1;  // On one host, this descriptor is passed to the peer. It is not owned.
};

// The state of a link that moves its traffic to another path when one fails.
class Failover {
 public:
  // Returns an error that names the failed rails while no path works and the link waits for one.
  virtual Status outage() const = 0;
  // Counts the frames that were retransmitted after their path had failed.
  virtual uint64_t retries() const = 0;
  // A link that is being probed logs no warnings, because another transport may yet replace it.
  virtual void SetProbing(bool probing) = 0;

 protected:
  ~Failover() = default;
};

// Set-up, which the control plane drives:
//   dialer:   Open, sends its greeting
//   answerer: Open, Accept, sends its greeting
//   dialer:   Accept, says that it is ready, Start
//   answerer: Start (the dialer's first frames may come before this)
// Destroying a link, at any stage, ends all access to the user's memory, the peer's included. It
// allocates nothing, because links are also closed when memory has run out.
class Link {
 public:
  virtual ~Link() = default;

  virtual Greeting greeting() const = 0;
  virtual Status Accept(const Greeting& peer) = 0;
  // Takes over the authenticated, non-blocking stream socket that carried the greetings.
  // End-of-file on that socket means that the peer has closed the link or died.
  virtual Status Start(Fd socket) = 0;

  virtual Lane& lane(int index) = 0;

  // Returns why the link broke, or that the peer closed it. The latter is a failure only if the
  // caller still needs the link.
  virtual Status health() = 0;
  // Returns whether everything sent has reached the peer's host, so that closing loses nothing.
  virtual bool Delivered() = 0;

  // Null unless the link has rails.
  Failover* failover() const { return failover_; }

 protected:
  Failover* failover_ = nullptr;
};

// Memory of a GPU, which the CPU cannot touch.
struct DeviceRegion {
  std::span<std::byte> bytes;
  // The dma-buf's descriptor, or the reason why there is none. It may be closed after registration.
  StatusOr<int> dma_buf;
  uint64_t offset = 0;  // Where `bytes` starts in the dma-buf.
};

class DeviceRegistry {
 public:
  // MemoryRegistry::Deregister undoes this.
  virtual Status RegisterOnDevice(uint64_t id, const DeviceRegion& region) = 0;

 protected:
  ~DeviceRegistry() = default;
};

// Registers the user's memory with a transport that needs that for zero-copy transfers.
class MemoryRegistry {
 public:
  virtual ~MemoryRegistry() = default;
  // Regions may overlap. `id` is new each time.
  virtual Status Register(uint64_t id, std::span<std::byte> region) = 0;
  // Fails while a transfer uses the region.
  virtual Status Deregister(uint64_t id) = 0;

  // Null unless the transport's lanes have DeviceAccess.
  DeviceRegistry* device_registry() const { return device_registry_; }

 protected:
  DeviceRegistry* device_registry_ = nullptr;
};

// A transport must outlive its links. Destroying it allocates nothing.
class Transport {
 public:
  virtual ~Transport() = default;

  // The choice of NICs may depend on the peer's rank.
  virtual StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) = 0;

  // Pushes out the frames and credits that lane calls have batched. Called after every pass of the
  // executor, so it must be cheap when there are none.
  virtual void Flush() = 0;

  // Moves traffic on all links, and returns whether any moved. Called in a loop whenever the
  // executor can do nothing else.
  virtual bool Poll() = 0;

  // Returns false if there may be more to do. Otherwise wake_fd() becomes readable when a frame or
  // a credit arrives or a send can complete, and not before: unread frames and broken links do not
  // keep it readable. The caller checks its lanes once more before it sleeps.
  virtual bool PrepareToSleep() = 0;
  virtual int wake_fd() const = 0;

  // Null if the transport has no use for registration.
  virtual MemoryRegistry* registry() = 0;
};

}  // namespace hccl
