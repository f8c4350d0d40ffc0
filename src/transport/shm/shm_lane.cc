#include "transport/shm/shm_lane.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace hccl {
namespace {

// AMD's caches migrate a line only where each core writes it in turn. Otherwise the reader keeps a
// shared copy, and the sender's next ordinary stores take several times as long.
void WriteEachLine([[maybe_unused]] std::span<std::byte> buffer) {
#if defined(__x86_64__)
  if (!__builtin_cpu_is("amd")) return;
  for (size_t i = 0; i < buffer.size(); i += 64) buffer[i] = {};
#endif
}

}  // namespace

ShmLane::ShmLane(ShmLaneState& state, std::byte* buffers, int out, int in, const LinkShape& shape,
                 LinkActivity& link, Owner* owner)
    : out_(state.directions[out]),
      in_(state.directions[in]),
      taken_(state.taken),
      buffers_(buffers),
      stride_(Stride(shape)),
      slots_(shape.slots),
      link_(link),
      owner_(owner),
      pool_bytes_(MulticastPool::BytesFor(shape)),
      tuner_(out_.copy_requests, in_.copy_requests) {
  HCCL_CHECK(shape.slots <= kMaxShmSlots);
  if (owner == nullptr) return;
  zero_copy_ = this;
  peer_memory_ = this;
  copy_tuner_ = &tuner_;
  multicast_ = &owner->pool();
  zero_copy_sends_.reserve(kMaxShmSlots);
}

ShmLane::~ShmLane() {
  RetireCompletedSends();
  for (const ZeroCopySend& send : zero_copy_sends_)
    out_.cells[send.number % kMaxShmSlots].zero_copy.store(ZeroCopyState::kRevoked);
}

std::byte* ShmLane::ReserveBuffer() {
  if (reserved_ < 0 && num_spares_ > 0) reserved_ = spares_[--num_spares_];
  while (reserved_ < 0) {
    uint64_t seen = taken_.load(std::memory_order_relaxed);
    const int buffer = std::countr_one(seen);
    HCCL_CHECK(static_cast<uint64_t>(buffer) < 3 * slots_);
    if (taken_.compare_exchange_weak(seen, seen | uint64_t{1} << buffer,
                                     std::memory_order_acquire)) {
      reserved_ = buffer;
    }
  }
  return buffers_ + reserved_ * stride_;
}

bool ShmLane::PostSend(const Label& label, std::span<const std::byte> data) {
  std::byte* slot = Reserve(data.size());
  if (slot == nullptr) return false;
  MulticastPool& pool = owner_->pool();
  if (const std::optional<size_t> buffer = pool.NumberOf(data.data());
      buffer && owner_->access().ExportPool(pool.file())) {
    pool.AddReader(*buffer, *this, sent_ + 1);
    // The lane's own buffer stays reserved for a later frame.
    const int own = std::exchange(reserved_, static_cast<int>(*buffer));
    Publish(label, data.size(), ZeroCopyState::kMulticast);
    reserved_ = own;
  } else if (const std::optional<uint64_t> offset = HeapOffsetOf(data)) {
    RetireCompletedSends();
    if (zero_copy_sends_.empty()) owner_->OnZeroCopySend(*this);
    zero_copy_sends_.push_back({sent_, data.data()});
    unread_since_ = {};
    Publish(label, data.size(), ZeroCopyState::kPosted, *offset);
  } else {
    std::copy(data.begin(), data.end(), slot);
    Commit(label, data.size());
  }
  return true;
}

std::optional<uint64_t> ShmLane::HeapOffsetOf(std::span<const std::byte> data) {
  return data.size() >= kMinZeroCopyBytes ? owner_->access().ExportHeap(data) : std::nullopt;
}

// A copy within the first-level cache costs less than the wait for the peer's ack. Lines that a far
// peer has read take several times as long to write again, by hccl or by the caller. Taking
// lines back even from a near peer costs more than a copy within the second-level cache.
bool ShmLane::BeatsCopying(uint64_t block_bytes, uint64_t overwritten_bytes) {
  static const int64_t first_level_bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE);
  static const int64_t second_level_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (overwritten_bytes > 0 && std::cmp_less(overwritten_bytes, second_level_bytes)) return false;
  return std::cmp_greater(block_bytes, first_level_bytes) && !owner_->distance().IsFar();
}

void ShmLane::RetireCompletedSends() {
  while (!zero_copy_sends_.empty() && zero_copy_sends_.front().number < credited_) {
    zero_copy_sends_.erase(zero_copy_sends_.begin());
    unread_since_ = {};
  }
}

// The peer's Release is the ack, which this end reads straight from shared memory.
uint64_t ShmLane::completed() {
  RetireCompletedSends();
  if (!zero_copy_sends_.empty()) {
    credited_ = out_.released.load(std::memory_order_acquire);
    RetireCompletedSends();
  }
  return zero_copy_sends_.empty() ? sent_ : zero_copy_sends_.front().number;
}

bool ShmLane::FallBackToCopy(Clock::time_point now, Clock::duration timeout) {
  // Sends that have just completed count as progress, because a caller may be waiting for them.
  if (completed() == sent_) return true;
  if (unread_since_ == Clock::time_point()) unread_since_ = now;
  if (now - unread_since_ < timeout) return false;
  Cell& cell = out_.cells[zero_copy_sends_.back().number % kMaxShmSlots];
  ZeroCopyState seen = cell.zero_copy.load(std::memory_order_relaxed);
  if (seen != ZeroCopyState::kPosted ||
      !cell.zero_copy.compare_exchange_strong(seen, ZeroCopyState::kCopying)) {
    return false;
  }
  std::memcpy(buffers_ + cell.buffer * stride_, zero_copy_sends_.back().data, cell.size);
  cell.zero_copy.store(ZeroCopyState::kNone, std::memory_order_release);
  zero_copy_sends_.pop_back();
  link_.MarkDirty();
  return true;
}

ShmLane::LargeFrame ShmLane::LargeFrameIn(const Cell& cell) {
  LargeFrame large{};
  static_assert(sizeof large <= sizeof cell.tiny);
  std::memcpy(static_cast<void*>(&large), cell.tiny.data(), sizeof large);
  return large;
}

const Frame* ShmLane::PeekBuffer(const Cell& cell) {
  const LargeFrame large = LargeFrameIn(cell);
  tuner_.BeginRead(large.stamp);
  const ZeroCopyState zero_copy = cell.zero_copy.load(std::memory_order_acquire);
  if (zero_copy == ZeroCopyState::kNone || zero_copy == ZeroCopyState::kMulticast) {
    const std::byte* const buffers =
        zero_copy == ZeroCopyState::kNone ? buffers_ : owner_->access().ImportPool(pool_bytes_);
    if (buffers == nullptr) return nullptr;  // The link's health says why.
    front_.data = buffers + cell.buffer * stride_;
    // The sender times a multicast frame on only one of its lanes, so the other lanes' tuners would
    // never learn. Without a tuner, the frame is read in the way that suits a local copy.
    if (zero_copy == ZeroCopyState::kMulticast) copy_tuner_ = nullptr;
    // The first lines are prefetched while the executor gets ready to read them.
    for (size_t i = 0; i < std::min<size_t>(front_.size, kPrefetchedBytes); i += 64) {
      __builtin_prefetch(front_.data + i);
    }
    return &front_;
  }
  if (zero_copy != ZeroCopyState::kPosted && zero_copy != ZeroCopyState::kReading) return nullptr;
  front_.data = owner_->access().ImportHeap(large.heap_offset, cell.size);
  front_.in_peer_memory = true;
  // A frame that cannot be mapped counts as not yet arrived. The sender will fall back to a copy.
  return front_.data != nullptr ? &front_ : nullptr;
}

bool ShmLane::BeginRead() {
  ZeroCopyState seen = ZeroCopyState::kPosted;
  return next_in_->zero_copy.compare_exchange_strong(seen, ZeroCopyState::kReading) ||
         seen == ZeroCopyState::kReading;
}

bool ShmLane::ValidateRead() {
  std::atomic_thread_fence(std::memory_order_acquire);
  return next_in_->zero_copy.load() == ZeroCopyState::kReading;
}

void ShmLane::ReleaseBuffer(const Cell& cell) {
  const CopyTuner::Stamp stamp = LargeFrameIn(cell).stamp;
  if (cell.zero_copy.load(std::memory_order_relaxed) == ZeroCopyState::kMulticast) {
    copy_tuner_ = &tuner_;
  } else {
    KeepOrFree(cell.buffer, !front_.in_peer_memory && stamp.request.method == CopyMethod::kVector);
  }
  tuner_.EndRead(stamp, front_.size);
  if (owner_ != nullptr && front_.size >= kMinZeroCopyBytes) owner_->distance().WriteLine();
}

void ShmLane::KeepOrFree(uint8_t buffer, bool had_ordinary_stores) {
  const uint64_t held = num_spares_ + (sent_ - credited_) + (reserved_ >= 0 ? 1 : 0);
  if (held < 2 * slots_) {
    spares_[num_spares_++] = buffer;
    return;
  }
  if (had_ordinary_stores) WriteEachLine({buffers_ + buffer * stride_, front_.size});
  taken_.fetch_and(~(uint64_t{1} << buffer), std::memory_order_release);
}

}  // namespace hccl
