// The data path between the executor and every transport.
//
// A Lane is a pair of frame queues, one in each direction, with their own credits. It has four
// calls, which copy. Whatever else a lane can do is a capability, which is null where it is absent.
// No call blocks, and the worker's lock serialises all of them. Once traffic is steady, none
// allocates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/label.h"

namespace hccl {

class CopyTuner;
class DeviceAccess;
class ZeroCopy;

// Below this size, a copy costs less than waiting for the peer to read the frame in place.
inline constexpr size_t kMinZeroCopyBytes = 8 << 10;

struct Frame {
  Label label;
  const std::byte* data = nullptr;  // Aligned to 8 bytes, unless it is in the user's memory.
  size_t size = 0;
  // True if `data` is in the peer's memory, and must be read as PeerMemory describes.
  bool in_peer_memory = false;
  // True if the frame arrived in a posted GPU buffer, which the CPU must not read.
  bool on_device = false;
  // True if `data` is the destination of a posted receive, and so outlasts the frame's release.
  bool in_posted_buffer = false;
};

enum class PeekMode : uint8_t {
  kMayReadSocket,
  kNoSystemCall,  // Peek may then miss a frame until Transport::Poll.
};

// After a link breaks, its lanes still deliver the frames that had arrived. Then they stall.
class Lane {
 public:
  virtual ~Lane() = default;

  // Returns a buffer for the next frame, aligned to 8 bytes, or null while there is no credit.
  // Until Commit, it may be called again with the same size.
  virtual std::byte* Reserve(size_t size) = 0;
  virtual void Commit(const Label& label, size_t size) = 0;

  // Returns the oldest frame that has fully arrived and is not released, or null.
  virtual const Frame* Peek(PeekMode mode) = 0;
  const Frame* Peek() { return Peek(PeekMode::kMayReadSocket); }
  virtual void Release() = 0;

  // On a lane without this capability, a send is complete as soon as it is committed.
  ZeroCopy* zero_copy() const { return zero_copy_; }
  DeviceAccess* device_access() const { return device_access_; }
  // A lane has it if another core reads the very buffers that this end fills.
  CopyTuner* copy_tuner() const { return copy_tuner_; }

 protected:
  ZeroCopy* zero_copy_ = nullptr;
  DeviceAccess* device_access_ = nullptr;
  CopyTuner* copy_tuner_ = nullptr;
};

// The receiving half of ZeroCopy on a network, where the link writes frames to the user's buffers.
class PostedReceives {
 public:
  // Posts a receive for the frame that is `ahead` places behind the oldest unreleased one, where
  // `ahead` is below the number of slots. If that frame has this label and size, the link may put
  // it in `destination`, which Peek then gives as its data. Otherwise `destination` is not touched.
  // On the shared lane, other routes' frames may come in between. A frame has one receive at most,
  // which stays posted until the frame has come.
  virtual void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) = 0;
  // Returns whether a send of the peer cannot complete until this end has sent its ack.
  virtual bool owes_acks() const = 0;
  // For the sender: returns whether a block of this many bytes is worth the wait for its acks.
  virtual bool BeatsCopying(uint64_t block_bytes) = 0;

 protected:
  ~PostedReceives() = default;
};

// The receiving half of ZeroCopy on one host, where the receiver reads the sender's own buffer. The
// first two calls must surround the reading of a frame that is in_peer_memory.
class PeerMemory {
 public:
  // Stops the sender from moving the frame. Returns false if the sender has just moved it, and the
  // caller must then Peek again.
  virtual bool BeginRead() = 0;
  // Returns false if the peer has failed and may have reused the memory. The bytes that were read
  // are then invalid, and the lane stalls.
  virtual bool ValidateRead() = 0;
  // For the sender: returns whether the peer should read in place a block of this many bytes, in
  // a call that fits the caches. If the call itself goes on to overwrite the block,
  // `overwritten_bytes` is the size of the buffer that holds it. Otherwise it is 0.
  virtual bool BeatsCopying(uint64_t block_bytes, uint64_t overwritten_bytes) = 0;

 protected:
  ~PeerMemory() = default;
};

// Buffers that all peers on this host can read. A frame that is written to one can be given to
// PostSend on each lane that has this capability, and those sends are complete at once.
class Multicast {
 public:
  // Names a buffer's content. No two runs of plans have the same number, and none has 0.
  struct Key {
    uint64_t run;
    uint64_t iteration;
    uint32_t entry;

    bool operator==(const Key&) const = default;
  };

  // Returns the buffer that was acquired with this key, or null if it has been reused since.
  virtual std::byte* Find(const Key& key) = 0;
  // Returns room for a frame, or null if peers have yet to read all buffers. It must be filled and
  // posted before the next call.
  virtual std::byte* Acquire(const Key& key) = 0;

 protected:
  ~Multicast() = default;
};

// Transfers that use the user's buffers directly, and so complete later than they are issued.
class ZeroCopy {
 public:
  // Returns whether posting this buffer may save a copy. Any buffer may be posted.
  virtual bool SavesCopy(std::span<const std::byte> buffer) = 0;
  // Sends `data` as the next frame, or returns false while there is no credit. The link may read
  // `data` until the send completes. Completion needs only the peer's Transport::Poll: it never
  // waits for the peer to reach this frame.
  virtual bool PostSend(const Label& label, std::span<const std::byte> data) = 0;

  // Neither count ever falls. Once completed() reaches an earlier value of sent(), the frames that
  // had been posted or committed by then are complete: the link no longer reads their buffers, and
  // the peer needs no further call at this end to get them.
  virtual uint64_t sent() const = 0;
  virtual uint64_t completed() = 0;

  // Exactly one of these two is not null.
  PostedReceives* receives() const { return receives_; }
  PeerMemory* peer_memory() const { return peer_memory_; }
  // It is the same for all of a worker's lanes on shared memory, and null for others.
  Multicast* multicast() const { return multicast_; }

  bool OwesAcks() const { return receives_ != nullptr && receives_->owes_acks(); }
  // Returns whether the peer needs no further call at this end, in either direction.
  bool AllCompleted() { return completed() >= sent() && !OwesAcks(); }

 protected:
  ~ZeroCopy() = default;

  PostedReceives* receives_ = nullptr;
  PeerMemory* peer_memory_ = nullptr;
  Multicast* multicast_ = nullptr;
};

// A lane with this capability accepts registered GPU memory of any size in PostSend and PostRecv.
// A frame may still arrive in host memory, and then has to be uploaded.
class DeviceAccess {
 public:
  // Starts to fill `destination` from a copy of `data`, or returns false while it has no room.
  virtual bool Upload(const std::byte* data, std::span<std::byte> destination) = 0;
  // The GPU has the bytes of all uploads once this is false.
  virtual bool uploading() const = 0;

 protected:
  ~DeviceAccess() = default;
};

}  // namespace hccl
