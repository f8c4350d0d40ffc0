// The contract between the executor and every transport.
//
// A Transport holds one worker's Links of one kind, a Link joins two ranks, and each of its Lanes
// is a pair of frame queues, one in each direction, with their own credits. A full lane never holds
// up another. No call blocks, and the worker's lock serialises all of them. Once traffic is steady,
// none allocates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>

#include "base/fd.h"
#include "base/label.h"
#include "base/status.h"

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

// Below this size, a copy costs less than waiting for the peer to read the frame in place.
inline constexpr size_t kMinZeroCopyBytes = 8 << 10;

struct Frame {
  Label label;
  const std::byte* data = nullptr;  // Aligned to 8 bytes, unless it is in the user's memory.
  size_t size = 0;
  // True if `data` is in the peer's memory. Read it between BeginPeerRead and ValidatePeerRead.
  bool in_peer_memory = false;
  // True if the frame arrived in a posted GPU buffer, which the CPU must not read.
  bool on_device = false;
};

// After a link breaks, its lanes still deliver the frames that had arrived. Then they stall.
class Lane {
 public:
  virtual ~Lane() = default;

  // Returns a buffer for the next frame, aligned to 8 bytes, or null while there is no credit.
  // Until Commit, it may be called again with the same size.
  virtual std::byte* Reserve(size_t size) = 0;
  virtual void Commit(const Label& label, size_t size) = 0;

  // Sends `data` as the next frame, without a copy where possible, or returns false while there is
  // no credit. The link may read `data` until the send completes. Completion needs only the peer's
  // Transport::Poll: it never waits for the peer to reach this frame.
  virtual bool PostSend(const Label& label, std::span<const std::byte> data) = 0;
  // Returns whether the peer would read `data` in place if it were given to PostSend.
  virtual bool PeerReadsInPlace(std::span<const std::byte> /*data*/) { return false; }

  // Returns the oldest frame that has fully arrived and is not released, or null.
  virtual const Frame* Peek() = 0;
  // Works like Peek but makes no system call, so it may miss a frame until Transport::Poll.
  virtual const Frame* Arrived() { return Peek(); }
  virtual void Release() = 0;

  // Stops the sender from moving a frame that is in_peer_memory. Returns false if the sender has
  // just moved it, and the caller must then Peek again.
  virtual bool BeginPeerRead() { return true; }
  // Returns false if the peer has failed and may have reused the memory. The bytes that were read
  // are then invalid, and the lane stalls.
  virtual bool ValidatePeerRead() { return true; }

  // Posts a receive for the frame that is `ahead` places behind the oldest unreleased one, where
  // `ahead` is below the number of slots. If that frame has this label and size, the link may put
  // it in `destination`, which Peek then gives as its data. Otherwise `destination` is not touched.
  // The receive stays posted until the frame is released or another receive replaces it.
  virtual void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) = 0;

  // These two serve memory that was registered on a GPU. PostSend and PostRecv accept such memory
  // at any size, but a frame may still arrive in host memory. Upload then starts to fill
  // `destination` from a copy of `data`, or returns false while it has no room. The GPU has the
  // bytes of a frame that is on_device, and those of all uploads once uploading() is false.
  virtual bool Upload(const std::byte* /*data*/, std::span<std::byte> /*destination*/) {
    return false;
  }
  virtual bool uploading() const { return false; }

  // Returns the smallest frame size for which PostSend and PostRecv may save a copy.
  size_t direct_threshold() const { return direct_threshold_; }

  // Returns whether every send has completed and this end owes no ack. A send has completed when
  // the link no longer reads its buffer, and the peer needs no further call at this end to get it.
  virtual bool all_completed() = 0;
  // Returns whether this end has yet to ack a zero-copy send of the peer. That is all that a
  // receiver has to wait for.
  virtual bool owes_acks() const = 0;
  // Given an earlier result of SendSequence, CompletedUpTo returns whether all the sends before
  // that point have completed.
  virtual uint64_t SendSequence() const = 0;
  virtual bool CompletedUpTo(uint64_t sequence) = 0;

 protected:
  size_t direct_threshold_ = std::numeric_limits<size_t>::max();
};

// What one end tells the other to set a link up.
struct Greeting {
  std::string bytes;
  int fd = -1;  // On one host, this descriptor is passed to the peer. It is not owned.
};

// Set-up, which the control plane drives:
//   dialer:   Open, sends its greeting
//   answerer: Open, Accept, sends its greeting
//   dialer:   Accept, says that it is ready, Start
//   answerer: Start (the dialer's first frames may come before this)
// Destroying a link, at any stage, ends all access to the user's memory, the peer's included.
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
  // Returns an error that names the failed rails while no path works and the link waits for one.
  virtual Status outage() const { return OkStatus(); }
  // A link that is being probed logs no warnings, because another transport may yet replace it.
  virtual void SetProbing(bool /*probing*/) {}
  // Returns whether everything sent has reached the peer's host, so that closing loses nothing.
  virtual bool Delivered() = 0;
  // Counts the frames that were retransmitted after their path had failed.
  virtual uint64_t retries() const { return 0; }
};

// Memory of a GPU, which the CPU cannot touch.
struct DeviceRegion {
  std::span<std::byte> bytes;
  // The dma-buf's descriptor, or the reason why there is none. It may be closed after registration.
  StatusOr<int> dma_buf;
  uint64_t offset = 0;  // Where `bytes` starts in the dma-buf.
};

// Registers the user's memory with a transport that needs that for zero-copy transfers.
class MemoryRegistry {
 public:
  virtual ~MemoryRegistry() = default;
  // Regions may overlap. `id` is new each time.
  virtual Status Register(uint64_t id, std::span<std::byte> region) = 0;
  virtual Status RegisterOnDevice(uint64_t /*id*/, const DeviceRegion& /*region*/) {
    return Error(hcclInvalidUsage, "this transport cannot reach a GPU");
  }
  // Fails while a transfer uses the region.
  virtual Status Deregister(uint64_t id) = 0;
};

// A transport must outlive its links.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual StatusOr<std::unique_ptr<Link>> Open(bool dialer) = 0;
  // Works like Open, for a transport whose choice of NICs depends on the peer's rank.
  virtual StatusOr<std::unique_ptr<Link>> OpenTo(int /*peer*/, bool dialer) { return Open(dialer); }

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
