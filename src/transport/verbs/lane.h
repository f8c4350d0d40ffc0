// One lane of a verbs link. Copied frames are sent eagerly. Large frames in registered memory use a
// rendezvous: the sender sends a reference, and the receiver fetches the bytes by RDMA READ and
// acks.
#pragma once

#include <optional>

#include "transport/link.h"
#include "transport/rails/sliding_window.h"
#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {

class VerbsLink;

class VerbsLane final : public Lane, public ZeroCopy, private PostedReceives, public DeviceAccess {
 public:
  VerbsLane(VerbsLink& link, CommonState& common, uint16_t index);
  VerbsLane(const VerbsLane&) = delete;
  ~VerbsLane() override;

  std::byte* Reserve(size_t size) override;
  void Commit(const Label& label, size_t size) override;
  const Frame* Peek(PeekMode mode) override;
  void Release() override;

  bool SavesCopy(std::span<const std::byte> buffer) override;
  bool PostSend(const Label& label, std::span<const std::byte> data) override;
  uint64_t sent() const override { return outgoing_.sent(); }
  uint64_t completed() override;
  void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) override;
  bool owes_acks() const override { return incoming_.sender_awaits_ack(); }

  bool Upload(const std::byte* data, std::span<std::byte> destination) override;
  bool uploading() const override { return uploading_ > 0; }

  // Adds the requests that are due, and returns whether there was room for all.
  bool Transmit();

  // These two fail if the peer breaks the protocol. The second says whether it keeps the buffer.
  Status OnAck(rails::Ack ack);
  StatusOr<bool> OnFrame(Body body, Buffer* buffer, size_t message_bytes);
  // These report a work request's completion. A request that has not `succeeded` is posted again.
  void OnSent(uint64_t number, Buffer* buffer, bool succeeded);
  void OnRead(uint64_t number, bool succeeded);
  // Finishes a READ, after its GPUDirect flush if it needed one.
  void EndFetch(uint64_t number, bool succeeded);
  void OnUploaded();
  // Sends the last ack again, because it may have been on a path that has failed.
  void RepeatAck() { incoming_.Repeat(); }

  // Queues a LossCheck. The peer's NICs must have acknowledged every frame that was sent.
  void StartLossCheck() {
    loss_check_due_ = outgoing_.sent() > outgoing_.acknowledged() ? outgoing_.sent() : 0;
  }
  void OnLossCheck(uint32_t frames);
  // Returns whether a frame is missing although a NIC of this end has acknowledged it.
  bool HasLostFrame();

  // Fetches the rendezvous frames that have arrived, even those with no posted receive.
  void FetchAll();
  bool reading() const { return reading_ > 0; }
  bool has_unsent() const { return outgoing_.has_waiting() || incoming_.ack_is_urgent(); }
  uint64_t resent() const { return outgoing_.resent() + reread_; }
  uint64_t bytes_read() const { return bytes_read_; }

  // Releases the user's memory. All queue pairs must have halted.
  void Abandon();

 private:
  // A frame's message stays here, or in its buffer, until the peer's device has acknowledged it.
  struct Outgoing : rails::SentFrame {
    uint32_t message_bytes = 0;
    // Set while the frame is queued. Once it is posted, its WrContext holds the buffer.
    Buffer* buffer = nullptr;
    RegionUse source_region;  // Held until the peer has read the frame.
    alignas(8) std::array<std::byte, kSmallMessageBytes> small;
  };
  struct PostedRecv {
    Label label;
    std::span<std::byte> destination;
  };
  struct Incoming : rails::ReceivedFrame {
    bool reading = false;
    uint8_t rail = 0;          // The rail that the READ uses.
    Buffer* buffer = nullptr;  // Null until the frame or its reference has come.
    Frame frame;
    Reference source;
    std::optional<PostedRecv> posted_recv;
    RegionUse target;  // Held while a READ writes the user's memory.

    bool unfetched() const { return buffer != nullptr && !received && !reading; }
  };

  void Enqueue(const Label& label, size_t size, size_t body_bytes, RegionUse source_region);
  bool Send(uint64_t number, Outgoing& entry);
  bool SendAck();
  bool SendLossCheck();
  bool Fetch(uint64_t number, Incoming& entry);
  void ResumeFetching();
  void FreeSendBuffer(Buffer*& buffer);

  VerbsLink& link_;
  CommonState& common_;
  const uint16_t index_;

  rails::SendWindow<Outgoing> outgoing_;
  Buffer* reserved_ = nullptr;
  // The last Reserve returned the next entry's `small` array.
  bool reserved_small_ = false;
  int buffers_in_flight_ = 0;
  uint64_t loss_check_due_ = 0;  // The frame count for the next LossCheck, or 0.
  LossCheck loss_check_{};       // This must stay valid until the batch is posted.

  rails::ReceiveWindow<Incoming> incoming_;
  rails::Ack standalone_ack_;  // This must stay valid until the batch is posted.
  uint64_t seen_end_ = 0;      // One past the highest sequence number seen.
  uint64_t overdue_ = 0;       // Frames before this one are fetched even with no posted receive.
  uint64_t acked_by_nic_ = 0;  // The highest frame count in the peer's LossChecks.
  int unfetched_ = 0;
  int reading_ = 0;
  int uploading_ = 0;
  bool fetching_put_off_ = false;
  uint64_t reread_ = 0;
  uint64_t bytes_read_ = 0;
};

}  // namespace hccl::verbs
