// The sending half of a network lane: a sliding window that keeps each frame until the peer acks
// it, and sends it again if its path fails.
//
// A frame that fits a message is sent eagerly. A larger one is written to the peer if that has said
// where, which takes half a round trip. Otherwise the peer is sent a reference, and reads it.
#pragma once

#include <vector>

#include "transport/network/context.h"

namespace hccl::network {

class NetworkLane;

class Sender {
 public:
  Sender(NetworkLane& lane, NetworkLink& link, size_t window);
  ~Sender();

  // These are as in Lane and ZeroCopy, but the first and the third need a credit.
  std::byte* Reserve(size_t size);
  void Commit(const Label& label, size_t size);
  bool PostSend(const Label& label, std::span<const std::byte> data);
  bool SavesCopy(std::span<const std::byte> data);
  uint64_t sent() const { return sent_; }
  uint64_t completed();

  bool has_credit() const { return sent_ - std::min(credited_, retired_) < ring_.size(); }
  bool has_reserved() const { return reserved_ != nullptr; }
  uint64_t unsent() const { return sent_ - first_unsent_; }
  bool has_unsent() const { return first_unsent_ < sent_; }
  bool is_all_acked() const { return acked_ == sent_; }
  // Returns whether an acked frame still waits for the wire to let go of it.
  bool awaits_completion() const { return retired_ < acked_; }
  bool exposes_user_memory() const;
  uint64_t retransmissions() const { return retransmissions_; }

  // Gives the wire the frames that wait, and returns whether it took them all.
  bool Transmit();

  Status OnAck(Ack ack);
  // Takes an advertisement or a grant.
  void OnOffer(const Header& header, const Reference& reference);
  void OnCompleted(uint64_t number, bool succeeded);
  void OnPathClosed(int path);
  // Neither the wire nor the peer can read the frames any more.
  void ReleaseMemory();

 private:
  struct Outgoing {
    Label label;
    std::span<const std::byte> bytes;
    Buffer buffer;  // It holds the bytes, unless those are the user's.
    RegionUse region;
    int path = rails::Bond::kNoPath;  // It is kNoPath while the frame waits to be sent.
    PathId written_on;
    uint32_t attempts = 0;
    bool is_with_wire = false;
    bool needs_ack = false;  // It is not complete before the peer has acked it.
    bool has_left = false;
    bool lacked_grant = false;

    // It is false for a copy, and for memory that only on-demand paging covers.
    bool is_in_registered_region() const { return region != nullptr && region->access.remote_read; }
  };
  struct Offer {
    Expected frame;
    bool is_grant;
    Reference reference;
  };

  Outgoing& At(uint64_t number) { return ring_[number % ring_.size()]; }
  const Outgoing& At(uint64_t number) const { return ring_[number % ring_.size()]; }
  Outgoing& Push(const Label& label, std::span<const std::byte> bytes);
  Buffer TakeBuffer(size_t size);
  void GiveBack(Buffer& buffer);
  bool IsEager(const Outgoing& frame) const;
  bool Names(const Offer& offer, uint64_t number, const Label& label) const;
  const Offer* OfferFor(uint64_t number, const Outgoing& frame) const;
  // Returns whether the next frame has a grant, or will wait for one.
  bool ExpectsGrant() const;
  RegionUse RegionToSendFrom(std::span<const std::byte> data);
  bool NextAsksForAck(uint64_t number) const;
  bool Stage(Outgoing& frame, Buffer buffer);
  void CopyUnacked();
  bool Prepare(Outgoing& frame, bool has_offer);
  bool Send(uint64_t number, Outgoing& frame);
  void Retire();

  NetworkLane& lane_;
  NetworkLink& link_;
  Context& context_;

  // The counts obey retired_ <= acked_ <= transmitted_ <= sent_, and credited_ <= acked_.
  std::vector<Outgoing> ring_;
  uint64_t retired_ = 0;  // The entries of earlier frames may be reused.
  uint64_t credited_ = 0;
  uint64_t acked_ = 0;
  uint64_t transmitted_ = 0;  // Earlier frames have been given to the wire at least once.
  uint64_t first_unsent_ = 0;
  uint64_t sent_ = 0;

  Buffer reserved_;
  int large_buffers_ = 0;        // Counts the buffers of Context::outgoing that it holds.
  bool is_overflowing_ = false;  // One of its frames is in Context::overflow.
  std::vector<Offer> offers_;
  uint64_t granted_end_ = 0;  // One past the last frame that was written to a grant.
  uint64_t retransmissions_ = 0;
};

}  // namespace hccl::network
