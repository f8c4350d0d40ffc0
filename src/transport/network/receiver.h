// The receiving half of a network lane. It drops duplicates, puts frames back in order, and matches
// them with posted receives.
//
// A credit is room in this end's memory, so a link can always take the next message, whichever lane
// it is for. That is why a full lane never holds up another.
#pragma once

#include <vector>

#include "transport/network/context.h"

namespace hccl::network {

class NetworkLane;
class Receiver;

// The body of a frame that is arriving on a stream. The stream owns this, and the lane may change
// it between reads.
struct PartialFrame {
  // Counts bytes that the stream has put in `unfilled`.
  void Fill(size_t bytes);
  // The stream has ended, so the frame must come again.
  void Abandon();

  std::span<std::byte> unfilled;
  size_t to_skip = 0;  // The bytes of a duplicate, which the stream must discard.
  Receiver* receiver = nullptr;
  uint64_t number = 0;
};

class Receiver {
 public:
  Receiver(NetworkLane& lane, NetworkLink& link, size_t slots);
  ~Receiver();

  // These are as in Lane and PostedReceives.
  const Frame* Peek() const { return released_ < arrived_ ? &At(released_).frame : nullptr; }
  void Release();
  void PostRecv(int ahead, const Label& label, std::span<std::byte> destination);

  Ack ack() const { return {static_cast<uint32_t>(released_), static_cast<uint32_t>(arrived_)}; }
  bool ack_is_awaited() const { return ack_is_awaited_; }
  // Returns whether an ack must be sent even if there is no message to piggyback it on.
  bool ack_is_due() const {
    return ack_is_awaited_ || released_ - reported_ > ring_.size() - slots_;
  }
  void OnAckSent() {
    reported_ = released_;
    ack_is_awaited_ = false;
  }

  // Posts the reads, advertisements and grants that are due. Returns whether all had room.
  bool Transmit();
  void FetchOverdue();

  // Only a frame of kind kBytes needs `partial`, and only one of kind kReference needs `source`.
  Status OnFrame(const Header& header, PartialFrame* partial, const Reference* source);
  void OnAckRequest(uint32_t number);
  void OnRead(uint64_t number, bool succeeded);
  Buffer AbandonRead(uint64_t number);
  // The last ack may have been on that path.
  void OnPathClosed() { ack_is_awaited_ |= arrived_ > 0; }

  bool is_reading() const { return reading_ > 0; }
  uint64_t rereads() const { return rereads_; }
  bool exposes_user_memory() const;
  // Neither the wire nor the peer can write to the user's memory any more.
  void ReleaseMemory();

 private:
  friend struct PartialFrame;

  struct Incoming {
    enum class State : uint8_t { kAbsent, kFilling, kUnfetched, kReading, kArrived };
    State state = State::kAbsent;
    bool wants_ack = false;
    bool wants_grant = false;
    bool may_be_fetched = false;  // Its receive is posted, or is overdue.
    uint32_t attempt = 0;
    Frame frame;
    Buffer buffer;  // While the frame is absent, this is its grant.
    std::span<std::byte> destination;
    RegionUse region;  // That of the destination, until the frame is there.
    PartialFrame* filler = nullptr;
    Reference source;
  };
  using State = Incoming::State;
  struct PostedRecv {
    Expected frame;
    std::span<std::byte> destination;
    RegionUse region;
    bool is_to_advertise = false;
  };

  Incoming& At(uint64_t number) { return ring_[number % ring_.size()]; }
  const Incoming& At(uint64_t number) const { return ring_[number % ring_.size()]; }
  std::vector<PostedRecv>::iterator PostedRecvFor(uint64_t number);
  void Match(uint64_t number);
  void Assign(Incoming& entry, PostedRecv& posted);
  void BeginFilling(uint64_t number, uint32_t attempt, PartialFrame& partial);
  Status AcceptWritten(uint64_t number, Kind kind);
  void MarkArrived(Incoming& entry);
  bool Fetch(uint64_t number, Incoming& entry);
  bool Advertise();
  bool Grant();
  void ResumeFetching();

  NetworkLane& lane_;
  NetworkLink& link_;
  Context& context_;
  const size_t slots_;

  // The counts obey reported_ <= released_ <= arrived_ <= matched_ <= seen_end_.
  std::vector<Incoming> ring_;
  uint64_t reported_ = 0;  // The count of released frames in the last ack.
  uint64_t released_ = 0;
  uint64_t arrived_ = 0;
  uint64_t matched_ = 0;   // The headers of all earlier frames have come.
  uint64_t seen_end_ = 0;  // One past the highest sequence number seen.
  bool ack_is_awaited_ = false;

  std::vector<PostedRecv> posted_;  // Those whose frames have not been seen.
  int unfetched_ = 0;
  int reading_ = 0;
  bool fetching_put_off_ = false;
  bool grants_are_due_ = false;
  size_t grants_ahead_ = 0;  // It grows with each frame that lacked a grant.
  uint64_t granted_end_ = 0;
  uint64_t rereads_ = 0;
};

}  // namespace hccl::network
