// The one lane of TCP, verbs and libfabric. It joins a Sender and a Receiver, and piggybacks the
// receiver's ack on every message.
#pragma once

#include "transport/network/receiver.h"
#include "transport/network/sender.h"
#include "transport/route.h"

namespace hccl::network {

class NetworkLane final : public Lane, public ZeroCopy, private PostedReceives {
 public:
  NetworkLane(NetworkLink& link, uint16_t index, int slots, DeviceAccess* device_access);

  std::byte* Reserve(size_t size) override { return HasCredit() ? sender_.Reserve(size) : nullptr; }
  void Commit(const Label& label, size_t size) override { sender_.Commit(label, size); }
  const Frame* Peek(PeekMode mode) override;
  void Release() override { receiver_.Release(); }

  bool SavesCopy(std::span<const std::byte> buffer) override { return sender_.SavesCopy(buffer); }
  bool BeatsCopying(uint64_t block_bytes) override;
  // A send that has reserved its slot is taken even if the link has broken since.
  bool PostSend(const Label& label, std::span<const std::byte> data) override {
    return (sender_.has_reserved() || HasCredit()) && sender_.PostSend(label, data);
  }
  uint64_t sent() const override { return sender_.sent(); }
  uint64_t completed() override { return sender_.completed(); }
  void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) override {
    receiver_.PostRecv(ahead, label, destination);
  }
  bool owes_acks() const override;

  uint16_t index() const { return index_; }
  bool is_shared() const { return index_ == kSharedLane; }
  uint64_t retries() const { return sender_.retransmissions() + receiver_.rereads(); }
  Sender& sender() { return sender_; }
  Receiver& receiver() { return receiver_; }

  // It is false if there was no path, or no room on it.
  struct Sent {
    explicit operator bool() const { return path != rails::Bond::kNoPath; }

    int path = rails::Bond::kNoPath;
    bool is_pending = false;
  };
  // These choose a path, and add the lane's number and its ack to the header.
  Sent Send(Header header, std::span<const std::byte> body = {}, Request request = {});
  Sent SendReference(const Header& header, const std::byte* data, const Registration& registration,
                     const Request& request = {});
  Sent Write(Header header, std::span<const std::byte> bytes, const Registration& registration,
             const Reference& to, Request request);

  // Gives the wire all that is due, and returns whether it had room.
  bool Transmit();
  void OnCompleted(const Request& request, bool succeeded);
  // Returns whether the peer has acked every frame. If not, this asks it for an ack.
  bool Confirm();

 private:
  bool HasCredit();

  NetworkLink& link_;
  const uint16_t index_;
  Sender sender_;
  Receiver receiver_;
  int awaited_acks_pending_ = 0;  // Counts the messages with such an ack that are with the wire.
  uint64_t confirming_ = 0;       // The peer has been asked to ack this many frames.
  bool ack_request_is_due_ = false;
};

}  // namespace hccl::network
