// One lane of a TCP link: its frames and credits in both directions.
//
// Credits are room in the receiver's memory, so a link can always read its sockets, whichever lane
// the next frame is for. That is why a full lane never holds up another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/link.h"
#include "transport/rails/sliding_window.h"
#include "transport/tcp/buffer_pool.h"
#include "transport/tcp/record.h"

namespace hccl::tcp {

class TcpConnection;
class TcpLink;

class TcpLane final : public Lane, public ZeroCopy, private PostedReceives {
  struct Outgoing : rails::SentFrame {
    Label label;
    std::span<const std::byte> payload;
    BufferPool::Buffer buffer;            // Holds the payload, unless that is in the user's memory.
    TcpConnection* connection = nullptr;  // Null while the frame waits for a path.
    bool written = false;
    bool ever_written = false;
  };
  struct Incoming : rails::ReceivedFrame {
    Frame frame;
    TcpConnection* filler = nullptr;
    uint32_t attempt = 0;  // Which transmission the filler is reading.
    std::span<std::byte> unfilled;
    BufferPool::Buffer buffer;  // Null if the frame goes to its destination.
    Label posted_label;
    std::span<std::byte> destination;

    bool MatchesPostedRecv() const {
      return !destination.empty() && frame.size == destination.size() &&
             frame.label == posted_label;
    }
  };

 public:
  using Disposition = rails::ReceiveWindow<Incoming>::Disposition;

  TcpLane(TcpLink& link, BufferPool& pool, uint16_t index, int slots);

  std::byte* Reserve(size_t size) override;
  void Commit(const Label& label, size_t size) override;
  const Frame* Peek(PeekMode mode) override;
  void Release() override;

  bool SavesCopy(std::span<const std::byte> buffer) override;
  bool PostSend(const Label& label, std::span<const std::byte> data) override;
  uint64_t sent() const override { return outgoing_.sent(); }
  uint64_t completed() override;
  void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) override;
  bool owes_acks() const override;

  // Connections call the following as they read.
  Status OnAck(rails::Ack ack);
  // If the frame is wanted, `connection` must then fill it.
  std::pair<Disposition, uint64_t> BeginFrame(const RecordHeader& header,
                                              TcpConnection& connection);
  // Returns where the rest of a partly read frame belongs. PostRecv may change that.
  std::span<std::byte> Unfilled(uint64_t number) { return incoming_[number].unfilled; }
  // Returns whether those bytes complete the frame.
  bool Fill(uint64_t number, size_t bytes);
  void AbandonFrame(uint64_t number) { incoming_[number].filler = nullptr; }

  // The following serve the write path. Dispatch gives queued frames to connections, if any is up.
  void Dispatch();
  void QueueAck(TcpConnection& connection, bool with_frames);
  void OnWritten(const RecordHeader& header);
  // Queues the frames and the ack that were on a failed connection again.
  void Retransmit(const TcpConnection& connection);
  // Frames that will never be written stay incomplete, but acks no longer matter.
  void OnWritesEnded() { ack_queued_on_ = nullptr; }

  bool has_unsent() const { return outgoing_.has_waiting() || incoming_.ack_is_urgent(); }
  uint64_t resent() const { return outgoing_.resent(); }

 private:
  bool HasCredit();
  void Send(const Label& label, std::span<const std::byte> data, BufferPool::Buffer buffer);
  void Retire();
  bool AckIsDue() const {
    return incoming_.credits_owed() > incoming_.size() - slots_ || incoming_.ack_is_urgent();
  }

  TcpLink& link_;
  BufferPool& pool_;
  const uint16_t index_;
  const uint64_t slots_;

  rails::SendWindow<Outgoing> outgoing_;
  BufferPool::Buffer reserved_;

  rails::ReceiveWindow<Incoming> incoming_;
  TcpConnection* ack_queued_on_ =
      nullptr;  // The connection whose send queue holds this lane's ack.
};

}  // namespace hccl::tcp
