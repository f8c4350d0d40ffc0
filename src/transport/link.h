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

// The same at both ends.
struct LinkShape {
  int lanes = 1;
  // A sender whose frames have all been released can send this many more, provided that the
  // receiver has called Transport::Flush since. It never has more than twice as many outstanding.
  // At most 16.
  int slots = 8;
  size_t slot_bytes = 32 << 10;  // The largest frame. A frame may be empty.
};

// Below this, a copy costs less than waiting to hear that the peer has read a frame in place.
inline constexpr size_t kLeastSharedBytes = 8 << 10;

struct Frame {
  Label label;
  const std::byte* data = nullptr;  // Aligned to 8 bytes, unless it is in the user's memory.
  size_t size = 0;
  bool borrowed = false;   // It lies in the peer's memory. Read it between Claim and Intact.
  bool on_device = false;  // It lies where it was expected, and the CPU must not read it there.
};

// After a link breaks, its lanes still deliver the frames that had arrived. Then they stall.
class Lane {
 public:
  virtual ~Lane() = default;

  // Room for the next frame, aligned to 8 bytes, or null while there is no credit. Until Commit,
  // it may be called again with the same size.
  virtual std::byte* Reserve(size_t size) = 0;
  virtual void Commit(const Label& label, size_t size) = 0;

  // Sends `data` as the next frame, or returns false while there is no credit. The link may go on
  // reading `data` until the lane is settled. That takes no more of the peer than Transport::Poll:
  // it never waits for the peer to reach this frame.
  virtual bool Lend(const Label& label, std::span<const std::byte> data) = 0;
  // Whether the peer would read `data` where it is, if it were lent.
  virtual bool Shares(std::span<const std::byte> /*data*/) { return false; }

  // The oldest frame that has arrived whole and is not released, or null.
  virtual const Frame* Peek() = 0;
  // The same with no system call, so it may miss a frame until Transport::Poll.
  virtual const Frame* Arrived() { return Peek(); }
  virtual void Release() = 0;

  // Keeps a borrowed frame where it is. If it has just moved, this returns false: Peek again.
  virtual bool Claim() { return true; }
  // False if the peer has failed and may have reused the memory. What was read is then void, and
  // the lane stalls.
  virtual bool Intact() { return true; }

  // Says where the frame that is `ahead` places behind the oldest unreleased one belongs. If it has
  // this label and size, the link may put it there, and Peek then gives `destination` as its data.
  // Otherwise `destination` is not touched. `ahead` is below the number of slots. It holds until
  // that frame is released, or is expected anew.
  virtual void Expect(int ahead, const Label& label, std::span<std::byte> destination) = 0;

  // For memory that was registered on a device. Lend and Expect take it whatever the size, but a
  // frame may still arrive elsewhere. Upload then starts to fill `destination` from a copy of
  // `data`, or returns false while it has no room. The device has the bytes of a frame that is
  // on_device, and those of all uploads once the lane is no longer uploading.
  virtual bool Upload(const std::byte* /*data*/, std::span<std::byte> /*destination*/) {
    return false;
  }
  virtual bool uploading() const { return false; }

  // The smallest frame for which Lend and Expect may save a copy.
  size_t direct_threshold() const { return direct_threshold_; }

  // Nothing is borrowed, and the peer needs no further call at this end to get the frames that were
  // sent, or to learn that the ones that it lent were read.
  virtual bool settled() { return unsettled_ == 0 && !owes_receipts(); }
  // The last part alone. It is all that a receiver has to wait for.
  virtual bool owes_receipts() const { return receipts_owed_ > 0; }
  // The first parts alone, and only for the frames that were sent before the mark was taken.
  virtual uint64_t Mark() const = 0;
  virtual bool SettledUpTo(uint64_t mark) = 0;

 protected:
  size_t direct_threshold_ = std::numeric_limits<size_t>::max();
  int unsettled_ = 0;
  int receipts_owed_ = 0;
};

// What one end tells the other to set a link up.
struct Greeting {
  std::string bytes;
  int fd = -1;  // Passed along, on one host. Not owned.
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
  // Takes over the authenticated, non-blocking stream socket that carried the greetings. Its end
  // tells of the peer's.
  virtual Status Start(Fd socket) = 0;

  virtual Lane& lane(int index) = 0;

  // Why the link broke, or that the peer closed it. That is a failure only if it is still needed.
  virtual Status health() = 0;
  // Which rails have failed, while no path works but the link still waits for one.
  virtual Status outage() const { return OkStatus(); }
  // While it is on trial, another transport may yet take its place, and it gives no warnings.
  virtual void SetOnTrial(bool /*on_trial*/) {}
  // Everything sent has reached the peer's host, so closing the link loses nothing.
  virtual bool Delivered() = 0;
  // Frames that were sent again, after their path had failed.
  virtual uint64_t retries() const { return 0; }
};

// Memory of a GPU, which the CPU cannot touch.
struct DeviceRegion {
  std::span<std::byte> bytes;
  // A descriptor, which may be closed once it is registered, or why there is none.
  StatusOr<int> dma_buf;
  uint64_t offset = 0;  // Of the bytes in the dma-buf.
};

// Direct access to the user's memory, for transports that must be told of it first.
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

// It outlives its links.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual StatusOr<std::unique_ptr<Link>> Open(bool dialer) = 0;
  // The same, for a transport whose choice of NICs depends on the peer's rank.
  virtual StatusOr<std::unique_ptr<Link>> OpenTo(int /*peer*/, bool dialer) { return Open(dialer); }

  // Pushes out the frames and credits that lane calls have batched. Called after every pass of the
  // executor, so it must be cheap when there are none.
  virtual void Flush() = 0;

  // Moves traffic on all links, and returns whether any moved. Called in a loop whenever the
  // executor can do nothing else.
  virtual bool Poll() = 0;

  // Returns false if there may be more to do. Otherwise wake_fd() becomes readable when a frame or
  // a credit arrives or a lane can settle, and not before: frames that wait unread, and links that
  // have broken, do not keep it readable. The caller looks at its lanes once more before it sleeps.
  virtual bool PrepareToSleep() = 0;
  virtual int wake_fd() const = 0;

  // Null if the transport has no use for registration.
  virtual MemoryRegistry* registry() = 0;
};

}  // namespace hccl
