// One lane of a libfabric link. It keeps the credits, and puts frames back in order. Small frames
// are sent eagerly. Large ones use a rendezvous, in which the receiver fetches them by an RMA read.
#pragma once

#include <optional>
#include <vector>

#include "transport/link.h"
#include "transport/ofi/memory.h"

namespace hccl::ofi {

class OfiLink;
class OfiTransport;

class OfiLane final : public Lane, public ZeroCopy, private PostedReceives {
 public:
  OfiLane(OfiTransport& transport, OfiLink& link, uint32_t index);
  OfiLane(const OfiLane&) = delete;
  ~OfiLane() override;

  std::byte* Reserve(size_t size) override;
  void Commit(const Label& label, size_t size) override;
  const Frame* Peek(PeekMode mode) override;
  void Release() override;

  bool SavesCopy(std::span<const std::byte> buffer) override {
    return buffer.size() > kLargestBody;
  }
  bool PostSend(const Label& label, std::span<const std::byte> data) override;
  uint64_t sent() const override { return committed_; }
  uint64_t completed() override { return completed_; }
  void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) override;
  bool owes_acks() const override;

  // Posts what is due, and returns whether the provider took it all.
  bool Transmit();
  bool SendAck(Body body = Body::kNone);
  // Fetches the rendezvous frames that have arrived, even those with no posted receive.
  void FetchAll();
  // Returns whether the peer has acked every frame. If not, this asks it for an ack.
  bool Confirm();

  // Fails if the peer breaks the protocol. Otherwise it takes the buffer.
  Status OnMessage(const Header& header, Buffer* buffer, size_t body_bytes);
  // Handles the completion of one of this lane's sends or reads, and takes the buffer back.
  void OnCompleted(Buffer* buffer, bool succeeded);

  bool has_buffers_in_flight() const { return buffers_in_flight_ > 0; }
  // Returns whether the provider or the peer may still touch the user's memory.
  bool exposes_memory() const;
  // Releases the user's memory. The endpoint must have closed.
  void ReleaseRegions();

 private:
  struct Outgoing {
    Label label;
    uint32_t size = 0;
    bool sent = false;
    // The frame is in one of these three: a message until it is posted, or else a buffer or the
    // user's memory until the peer has read it.
    Buffer* message = nullptr;
    Buffer* staged = nullptr;
    RegionUse source_region;
    Reference reference{};

    bool awaits_read() const { return staged != nullptr || source_region != nullptr; }
  };
  struct PostedRecv {
    Label label;
    std::span<std::byte> destination;
  };
  struct Incoming {
    enum class State : uint8_t { kAbsent, kUnfetched, kOverdue, kReading, kArrived };
    State state = State::kAbsent;
    bool zero_copy = false;
    Buffer* buffer = nullptr;  // Null while a read has it.
    Frame frame;
    std::optional<PostedRecv> posted_recv;
    RegionUse target;  // Held while a read writes the user's memory.
  };

  Outgoing& outgoing(uint64_t number) { return outgoing_[number % window_]; }
  Incoming& incoming(uint64_t number) { return incoming_[number % window_]; }
  bool has_credit() const;
  bool ack_is_due() const;
  Outgoing& Enqueue(const Label& label, size_t size);
  bool SendFrame(Outgoing& entry);
  bool Send(Buffer* buffer, Header header, size_t body_bytes);
  bool Fetch(uint64_t number);
  Status OnAck(rails::Ack ack);
  Status OnFrame(const Header& header, Buffer* buffer);
  void AdvanceCompleted();
  void CountArrivedFrames();

  OfiTransport& transport_;
  OfiLink& link_;
  const uint32_t index_;
  // The window is twice the slots, so that credits can wait to be piggybacked until half are owed.
  const size_t window_;

  // The counts of outgoing frames obey credited_ <= acked_ <= completed_ <= posted_ <= committed_
  // <= credited_ + window_.
  std::vector<Outgoing> outgoing_;
  uint64_t credited_ = 0;
  uint64_t acked_ = 0;
  uint64_t completed_ = 0;
  uint64_t posted_ = 0;
  uint64_t committed_ = 0;
  uint64_t queried_ = 0;
  bool query_is_due_ = false;
  Buffer* reserved_ = nullptr;
  int buffers_in_flight_ = 0;  // Counts only buffers that hold frames.

  // Frames in: released_ <= arrived_ <= released_ + window_.
  std::vector<Incoming> incoming_;
  uint64_t released_ = 0;
  uint64_t arrived_ = 0;
  int unfetched_ = 0;
  // The peer waits for an ack that says that arrived_ has reached these.
  uint64_t read_ = 0;
  uint64_t asked_ = 0;
  // The counts in the last ack that was posted, and the highest in an ack whose send has completed.
  uint64_t reported_released_ = 0;
  uint64_t reported_arrived_ = 0;
  uint64_t delivered_arrived_ = 0;
};

}  // namespace hccl::ofi
