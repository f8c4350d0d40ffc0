// A sliding-window protocol with cumulative acks. It delivers a lane's frames exactly once and in
// order, over paths that reorder and fail. Each frame has a sequence number. The sender can
// retransmit a frame until an ack covers it, and the receiver drops duplicates.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/status.h"

namespace hccl::rails {

// Both counts are cumulative, modulo 2^32, so an ack may be lost, duplicated or reordered.
struct Ack {
  uint32_t released = 0;
  uint32_t arrived = 0;  // The frames that have fully arrived, with no gap before them.
};

// Extends a 32-bit sequence number to the 64-bit value that is nearest to `near`.
constexpr int64_t Widen(uint32_t bits, uint64_t near) {
  return static_cast<int64_t>(near) + static_cast<int32_t>(bits - static_cast<uint32_t>(near));
}

struct SentFrame {
  bool waiting = false;    // The frame is queued until a path can take it.
  bool zero_copy = false;  // The user's memory is needed until an ack covers the frame.
  uint32_t transmissions = 0;
};

// `Entry` extends SentFrame.
template <typename Entry>
class SendWindow {
 public:
  explicit SendWindow(size_t frames) : ring_(frames) {}

  Entry& operator[](uint64_t number) { return ring_[number % ring_.size()]; }
  uint64_t sent() const { return sent_; }
  // Frames before this one have left the window, and their entries may be reused.
  uint64_t retired() const { return retired_; }
  uint64_t acknowledged() const { return acknowledged_; }
  uint64_t resent() const { return resent_; }
  bool has_credit() const { return sent_ - std::min(credited_, retired_) < ring_.size(); }
  bool has_waiting() const { return first_waiting_ < sent_; }

  // Queues the next frame, and returns its entry.
  Entry& Push(bool zero_copy) {
    Entry& entry = (*this)[sent_++];
    static_cast<SentFrame&>(entry) = {.waiting = true, .zero_copy = zero_copy};
    return entry;
  }

  // Offers `send` the waiting frames, oldest first, and returns whether it took them all.
  template <typename Send>
  bool Dispatch(Send send) {
    for (; first_waiting_ < sent_; ++first_waiting_) {
      Entry& entry = (*this)[first_waiting_];
      if (!entry.waiting) continue;
      if (!send(first_waiting_, entry)) return false;
      entry.waiting = false;
      if (entry.transmissions++ > 0) ++resent_;
    }
    return true;
  }

  // Queues a frame again because its path has failed. It must not have been retired.
  void Retransmit(uint64_t number) {
    (*this)[number].waiting = true;
    first_waiting_ = std::min(first_waiting_, number);
  }

  Status OnAck(Ack ack) {
    const int64_t arrived = Widen(ack.arrived, acknowledged_);
    const int64_t released = Widen(ack.released, credited_);
    if (arrived > static_cast<int64_t>(sent_) || released > arrived) {
      return Error(hcclRemoteError, "the peer gave an ack for a frame that it did not have");
    }
    acknowledged_ = std::max<int64_t>(acknowledged_, arrived);
    credited_ = std::max<int64_t>(credited_, released);
    return OkStatus();
  }

  // Retires the oldest entries for as long as `can_retire` returns true.
  template <typename CanRetire>
  void Retire(CanRetire can_retire) {
    while (retired_ < sent_ && can_retire(retired_, (*this)[retired_])) ++retired_;
    first_waiting_ = std::max(first_waiting_, retired_);
  }

 private:
  std::vector<Entry> ring_;
  uint64_t sent_ = 0;
  uint64_t first_waiting_ = 0;
  uint64_t acknowledged_ = 0;
  uint64_t credited_ = 0;
  uint64_t retired_ = 0;
  uint64_t resent_ = 0;
};

struct ReceivedFrame {
  bool received = false;
  bool zero_copy = false;  // The sender waits for an ack.
};

// `Entry` extends ReceivedFrame.
template <typename Entry>
class ReceiveWindow {
 public:
  enum class Disposition : uint8_t { kWanted, kDuplicate, kWithoutCredit };

  explicit ReceiveWindow(size_t frames) : ring_(frames) {}

  Entry& operator[](uint64_t number) { return ring_[number % ring_.size()]; }
  size_t size() const { return ring_.size(); }
  uint64_t released() const { return released_; }
  uint64_t arrived() const { return arrived_; }
  // Returns the oldest unreleased frame, or null until it has fully arrived.
  Entry* front() { return released_ < arrived_ ? &(*this)[released_] : nullptr; }

  // Says what to do with an incoming frame, and gives its full sequence number.
  std::pair<Disposition, uint64_t> Classify(uint32_t bits) {
    const int64_t number = Widen(bits, arrived_);
    if (number >= static_cast<int64_t>(granted_ + ring_.size())) {
      return {Disposition::kWithoutCredit, number};
    }
    const bool had = number < static_cast<int64_t>(arrived_) || (*this)[number].received;
    return {had ? Disposition::kDuplicate : Disposition::kWanted, number};
  }

  void MarkReceived(uint64_t number) {
    (*this)[number].received = true;
    for (; arrived_ < released_ + ring_.size() && (*this)[arrived_].received; ++arrived_) {
      sender_awaits_ack_ |= (*this)[arrived_].zero_copy;
    }
  }

  void Release() {
    HCCL_CHECK(released_ < arrived_);
    (*this)[released_++].received = false;
  }

  uint64_t credits_owed() const { return released_ - granted_; }
  bool sender_awaits_ack() const { return sender_awaits_ack_; }
  // Asks for the last ack to be sent again, because it may have been lost.
  void Repeat() { repeat_ = arrived_ > 0; }
  // Returns whether an ack must be sent even if there is no frame to piggyback it on.
  bool ack_is_urgent() const { return sender_awaits_ack_ || repeat_; }
  Ack ack() const { return {static_cast<uint32_t>(released_), static_cast<uint32_t>(arrived_)}; }
  void OnAckSent() {
    granted_ = released_;
    sender_awaits_ack_ = repeat_ = false;
  }

 private:
  std::vector<Entry> ring_;
  uint64_t arrived_ = 0;
  uint64_t released_ = 0;
  uint64_t granted_ = 0;
  bool sender_awaits_ack_ = false;
  bool repeat_ = false;
};

}  // namespace hccl::rails
