// One lane of a verbs link: its frames in both directions, and the RDMA READs that fetch lent ones.
#pragma once

#include <optional>

#include "transport/link.h"
#include "transport/rails/numbering.h"
#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {

class VerbsLink;

class VerbsLane final : public Lane {
 public:
  VerbsLane(VerbsLink& link, Hub& hub, uint16_t index);
  VerbsLane(const VerbsLane&) = delete;
  ~VerbsLane() override;

  std::byte* Reserve(size_t size) override;
  void Commit(const Label& label, size_t size) override;
  bool Lend(const Label& label, std::span<const std::byte> data) override;
  const Frame* Peek() override;
  void Release() override;
  void Expect(int ahead, const Label& label, std::span<std::byte> destination) override;
  bool Upload(const std::byte* data, std::span<std::byte> destination) override;
  bool uploading() const override { return uploading_ > 0; }
  bool settled() override { return SettledUpTo(outgoing_.sent()) && !owes_receipts(); }
  bool owes_receipts() const override { return incoming_.lender_waits(); }
  uint64_t Mark() const override { return outgoing_.sent(); }
  bool SettledUpTo(uint64_t mark) override;

  // Adds the requests that are due, and returns whether there was room for all.
  bool Transmit();

  // These two fail if the peer breaks the protocol. The second says whether it keeps the buffer.
  Status OnReceipt(rails::Receipt receipt);
  StatusOr<bool> OnFrame(Body body, Buffer* buffer, size_t message_bytes);
  // The device has finished with a request. Unless it `succeeded`, it is made again.
  void OnSent(uint64_t number, Buffer* buffer, bool succeeded);
  void OnRead(uint64_t number, bool succeeded);
  // The same after the flush, if the READ needed one.
  void EndFetch(uint64_t number, bool succeeded);
  void OnUploaded();
  // A path has failed, perhaps with a receipt on it.
  void RepeatReceipt() { incoming_.Repeat(); }

  // The peer's devices have acknowledged every frame that was sent. This tells the peer so.
  void StartAudit() {
    audit_due_ = outgoing_.sent() > outgoing_.acknowledged() ? outgoing_.sent() : 0;
  }
  void OnAudit(uint32_t frames);
  // Whether a frame that a device of this end has acknowledged is not here.
  bool LacksAuditedFrame();

  // Stops waiting to be told where the lent frames that have arrived belong.
  void FetchAll();
  bool reading() const { return reading_ > 0; }
  bool has_unsent() const { return outgoing_.has_waiting() || incoming_.receipt_is_urgent(); }
  uint64_t resent() const { return outgoing_.resent() + reread_; }
  uint64_t bytes_read() const { return bytes_read_; }

  // All queue pairs have halted: lets go of the user's memory.
  void Abandon();

 private:
  // A frame's message stays here, or in its buffer, until the peer's device has acknowledged it.
  struct Outgoing : rails::SentFrame {
    uint32_t message_bytes = 0;
    Buffer* buffer = nullptr;  // While it waits. A request's errand has it otherwise.
    RegionUse loan;            // Until the peer has read it.
    alignas(8) std::array<std::byte, kSmallMessageBytes> small;
  };
  struct Expectation {
    Label label;
    std::span<std::byte> destination;
  };
  struct Incoming : rails::ReceivedFrame {
    bool reading = false;
    uint8_t rail = 0;          // Of the READ.
    Buffer* buffer = nullptr;  // Null until the frame or its reference has come.
    Frame frame;
    Reference source;
    std::optional<Expectation> expectation;
    RegionUse target;  // While a READ writes the user's memory.

    bool unfetched() const { return buffer != nullptr && !whole && !reading; }
  };

  void Enqueue(const Label& label, size_t size, size_t body_bytes, RegionUse loan);
  bool Send(uint64_t number, Outgoing& entry);
  bool SendReceipt();
  bool SendAudit();
  bool Fetch(uint64_t number, Incoming& entry);
  void ResumeFetching();
  void FreeSendBuffer(Buffer*& buffer);

  VerbsLink& link_;
  Hub& hub_;
  const uint16_t index_;

  rails::SendWindow<Outgoing> outgoing_;
  Buffer* reserved_ = nullptr;
  bool reserved_small_ = false;  // The last Reserve gave the next entry's own room.
  int buffers_on_the_way_ = 0;
  uint64_t audit_due_ = 0;  // The count of frames for the next audit, or 0.
  Audit audit_{};           // Of the batch that is being made.

  rails::ReceiveWindow<Incoming> incoming_;
  rails::Receipt lone_receipt_;  // Of the batch that is being made.
  uint64_t heard_of_ = 0;        // One past the latest frame that has come.
  uint64_t overdue_ = 0;         // Lent frames before this one are fetched even if not expected.
  uint64_t audited_ = 0;         // The count of frames in the peer's audits.
  int unfetched_ = 0;
  int reading_ = 0;
  int uploading_ = 0;
  bool fetching_put_off_ = false;
  uint64_t reread_ = 0;
  uint64_t bytes_read_ = 0;
};

}  // namespace hccl::verbs
