// A lane in memory that both ends have mapped.
//
// Each direction is a single-producer, single-consumer ring of cells. A cell announces a frame, and
// holds it if it is small. Larger frames use buffers that the two directions share: a receiver
// keeps the buffer that it has just read for its own next send. Those lines are already in its
// cache, whereas a one-way ring must take each line back from its reader, which is 2.6 times slower
// between distant cores.
//
// A frame in the SharedHeap is sent with zero copy: the cell holds its offset, and the peer reads
// it in place. If the peer takes too long, the sender falls back to copying the frame to a buffer.
// A frame for several peers lies in the MulticastPool, and the cell holds its buffer's number.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "transport/copy_tuner.h"
#include "transport/link.h"
#include "transport/shm/memory_access.h"
#include "transport/shm/multicast_pool.h"
#include "transport/shm/peer_distance.h"

namespace hccl {

inline constexpr int kMaxShmSlots = 16;

// The shared part of a lane, without its buffers. All zeros is the empty state.
struct ShmLaneState {
  // This is two cache lines, because CPUs prefetch lines in pairs.
  static constexpr size_t kFalseSharingBytes = 128;

  // Both ends compare-and-swap from kPosted: the reader to kReading, and the sender to kCopying.
  // The winner has the frame. A kMulticast frame stays as it is.
  enum class ZeroCopyState : uint8_t { kNone, kPosted, kReading, kCopying, kRevoked, kMulticast };

  struct alignas(kFalseSharingBytes) Cell {
    Label label;
    uint32_t size;
    uint8_t buffer;
    // Piggybacked credits: the frames that the sender has released since its previous cell.
    uint8_t credits;
    std::atomic<ZeroCopyState> zero_copy;
    // The frame's number plus one. Its release store publishes all of the frame.
    std::atomic<uint8_t> ready;
    // It shares a cache line with `ready`. For a frame that is not small, it holds a LargeFrame.
    std::array<std::byte, 32> tiny;
    std::array<std::byte, 192> small;
  };

  struct Direction {
    std::array<Cell, kMaxShmSlots> cells;
    // The receiver stores this with release order after reading. The sender loads it only when it
    // runs out of credit or waits for a completion.
    alignas(kFalseSharingBytes) std::atomic<uint64_t> released;
    alignas(kFalseSharingBytes) CopyTuner::Requests copy_requests;
  };

  std::array<Direction, 2> directions;
  // A bit for each buffer that one end holds. Acquire and release order the two ends' uses of it.
  alignas(kFalseSharingBytes) std::atomic<uint64_t> taken;
};

class ShmLane final : public Lane, private ZeroCopy, private PeerMemory {
 public:
  struct LinkActivity;
  // What all lanes of one transport have done lately.
  struct TransportActivity {
    // The links whose peers have something new to see, and so may have to be woken by Flush.
    LinkActivity* first_dirty = nullptr;
    bool just_sent = false;  // A short frame has been sent since a lane last looked for a frame.
  };
  struct LinkActivity {
    void MarkDirty() {
      if (dirty) return;
      dirty = true;
      next_dirty = std::exchange(transport.first_dirty, this);
    }

    TransportActivity& transport;
    bool dirty = false;
    LinkActivity* next_dirty = nullptr;
  };

  // What a lane needs of its link for zero copy.
  class Owner {
   public:
    virtual MemoryAccess& access() = 0;
    virtual MulticastPool& pool() = 0;
    virtual PeerDistance& distance() = 0;
    // Asks for calls of FallBackToCopy for as long as the lane has zero-copy sends in flight.
    virtual void OnZeroCopySend(ShmLane& lane) = 0;

   protected:
    ~Owner() = default;
  };

  using Clock = std::chrono::steady_clock;

  // From one buffer to the next.
  static size_t Stride(const LinkShape& shape) { return (shape.slot_bytes + 63) / 64 * 64; }
  // Shared bytes for one lane's buffers.
  static size_t BufferBytes(const LinkShape& shape) { return Stride(shape) * 3 * shape.slots; }

  // Sends in direction `out` and receives in direction `in`. They are equal for a lane to oneself,
  // which has no `owner` and so no zero copy.
  ShmLane(ShmLaneState& state, std::byte* buffers, int out, int in, const LinkShape& shape,
          LinkActivity& link, Owner* owner);
  // Revokes the zero-copy sends that are still in flight.
  ~ShmLane() override;

  // These four are inline, so that the executor's handlers for shared memory make no call for them.
  std::byte* Reserve(size_t size) override;
  void Commit(const Label& label, size_t size) override {
    Publish(label, size, ZeroCopyState::kNone);
  }
  const Frame* Peek(PeekMode mode) override;
  void Release() override;

  bool SavesCopy(std::span<const std::byte> buffer) override {
    return HeapOffsetOf(buffer).has_value();
  }
  bool PostSend(const Label& label, std::span<const std::byte> data) override;
  uint64_t sent() const override { return sent_; }
  uint64_t completed() override;
  bool BeginRead() override;
  bool ValidateRead() override;
  bool BeatsCopying(uint64_t block_bytes, uint64_t overwritten_bytes) override;

  // Copies the newest zero-copy send to its buffer if the peer has read none for `timeout`. Returns
  // true if it did so, or if all sends have completed.
  bool FallBackToCopy(Clock::time_point now, Clock::duration timeout);
  bool PeerHasReleased(uint64_t frames) {
    if (credited_ < frames) credited_ = out_.released.load(std::memory_order_acquire);
    return credited_ >= frames;
  }
  bool has_zero_copy_sends() const { return !zero_copy_sends_.empty(); }

 private:
  using Cell = ShmLaneState::Cell;
  using ZeroCopyState = ShmLaneState::ZeroCopyState;
  struct LargeFrame {
    CopyTuner::Stamp stamp;
    uint64_t heap_offset;  // For a zero-copy send.
  };
  struct ZeroCopySend {
    uint64_t number;
    const std::byte* data;
  };

  // The cache lines of a frame up to this size are fetched in parallel, so it costs only latency.
  static constexpr size_t kShortFrameBytes = 1024;
  // This is one page, by the end of which the CPU's own prefetcher has caught up.
  static constexpr size_t kPrefetchedBytes = 4096;

  static bool IsSmall(size_t size) { return size <= sizeof(Cell::small); }
  static bool IsTiny(size_t size) { return size <= sizeof(Cell::tiny); }
  static LargeFrame LargeFrameIn(const Cell& cell);
  static void AwaitStores();
  std::byte* ReserveBuffer();
  void ReleaseBuffer(const Cell& cell);
  void KeepOrFree(uint8_t buffer, bool had_ordinary_stores);
  void Publish(const Label& label, size_t size, ZeroCopyState zero_copy, uint64_t heap_offset = 0);
  std::optional<uint64_t> HeapOffsetOf(std::span<const std::byte> data);
  const Frame* PeekBuffer(const Cell& cell);
  void RetireCompletedSends();

  ShmLaneState::Direction& out_;
  ShmLaneState::Direction& in_;
  std::atomic<uint64_t>& taken_;
  std::byte* const buffers_;
  const size_t stride_;
  const uint64_t slots_;
  LinkActivity& link_;
  Owner* const owner_;
  const size_t pool_bytes_;

  Cell* next_out_ = out_.cells.data();
  Cell* next_in_ = in_.cells.data();
  uint64_t sent_ = 0;
  uint64_t credited_ = 0;  // Frames that the peer is known to have released.
  uint64_t released_ = 0;
  // This and the next count the credits that were piggybacked on cells.
  uint64_t credits_sent_ = 0;
  uint64_t credits_received_ = 0;
  Frame front_;
  // Tiny frames are put together here. Writing the cell in one burst gives a polling peer no time
  // to take its line away in between.
  alignas(8) decltype(Cell::tiny) staged_{};

  // A stack of buffers held for sending, with the most recently read on top. With the frames in
  // flight they never exceed 2 * slots_, so of 3 * slots_ buffers one is free for an end that has
  // credit. A lower limit would make both ends give up cached buffers while their credits are in
  // flight.
  std::array<uint8_t, size_t{2} * kMaxShmSlots> spares_{};
  uint64_t num_spares_ = 0;
  int reserved_ = -1;

  // The oldest is first. Each holds a buffer, in case it falls back to a copy.
  std::vector<ZeroCopySend> zero_copy_sends_;
  // This is cleared whenever a zero-copy send is posted or completes.
  Clock::time_point unread_since_;
  CopyTuner tuner_;
};

// No later load starts, even speculatively, until the earlier stores own their cache lines.
inline void ShmLane::AwaitStores() {
#if defined(__x86_64__)
  std::atomic_thread_fence(std::memory_order_seq_cst);
  __builtin_ia32_lfence();
#endif
}

inline std::byte* ShmLane::Reserve(size_t size) {
  if (sent_ - credited_ == slots_) [[unlikely]] {
    credited_ = out_.released.load(std::memory_order_acquire);
    if (sent_ - credited_ == slots_) return nullptr;
  }
  if (IsTiny(size)) return staged_.data();
  return IsSmall(size) ? next_out_->small.data() : ReserveBuffer();
}

inline void ShmLane::Publish(const Label& label, size_t size, ZeroCopyState zero_copy,
                             uint64_t heap_offset) {
  Cell& cell = *next_out_;
  const uint64_t credits = std::min<uint64_t>(released_ - credits_sent_, UINT8_MAX);
  credits_sent_ += credits;
  const auto ready = static_cast<uint8_t>(++sent_);
  const Cell& next = *(next_out_ = &out_.cells[sent_ % kMaxShmSlots]);
  cell.label = label;
  cell.size = static_cast<uint32_t>(size);
  cell.credits = static_cast<uint8_t>(credits);
  if (IsTiny(size)) {
    cell.tiny = staged_;
  } else if (!IsSmall(size)) {
    cell.buffer = static_cast<uint8_t>(std::exchange(reserved_, -1));
    const LargeFrame large = {tuner_.TakeStamp(), heap_offset};
    std::memcpy(cell.tiny.data(), &large, sizeof large);
    cell.zero_copy.store(zero_copy, std::memory_order_relaxed);
  }
  cell.ready.store(ready, std::memory_order_release);
  // Owning the next cell in advance takes a transfer between caches off the next frame's path.
  __builtin_prefetch(&next, /*rw=*/1);
  if (!IsTiny(size) && IsSmall(size)) {
    for (size_t i = 0; i < size; i += 64) __builtin_prefetch(&next.small[i], /*rw=*/1);
  }
  link_.transport.just_sent = size <= kShortFrameBytes;
  link_.MarkDirty();
}

inline const Frame* ShmLane::Peek(PeekMode /*mode*/) {
  // A rank that arrives late must take its cell's cache line back from the peer that polls it. If
  // it read meanwhile, it would finish first and start polling the peer's next cell, so every
  // exchange would cost two cache-line transfers. By waiting, it finishes together with the peer,
  // and the next exchange costs one.
  if (std::exchange(link_.transport.just_sent, false)) AwaitStores();
  const Cell& cell = *next_in_;
  // A frame is often the size of the previous one. Prefetching then loads its lines in parallel
  // with the flag, and not after it.
  if (!IsTiny(front_.size) && IsSmall(front_.size)) {
    for (size_t i = 0; i < front_.size; i += 64) __builtin_prefetch(&cell.small[i]);
  }
  if (cell.ready.load(std::memory_order_acquire) != static_cast<uint8_t>(released_ + 1)) {
    return nullptr;
  }
  credited_ = std::max(credited_, credits_received_ + cell.credits);
  const size_t size = cell.size;
  front_.label = cell.label;
  front_.size = size;
  front_.in_peer_memory = false;
  if (!IsSmall(size)) return PeekBuffer(cell);
  front_.data = IsTiny(size) ? cell.tiny.data() : cell.small.data();
  return &front_;
}

inline void ShmLane::Release() {
  const Cell& cell = *next_in_;
  credits_received_ += cell.credits;
  if (!IsSmall(front_.size)) ReleaseBuffer(cell);
  next_in_ = &in_.cells[++released_ % kMaxShmSlots];
  in_.released.store(released_, std::memory_order_release);
  link_.MarkDirty();
}

}  // namespace hccl
