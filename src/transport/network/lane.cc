#include "transport/network/lane.h"

#include "transport/network/link.h"

namespace hccl::network {

NetworkLane::NetworkLane(NetworkLink& link, uint16_t index, int slots, DeviceAccess* device_access)
    : link_(link),
      index_(index),
      sender_(*this, link, WindowFor(slots)),
      receiver_(*this, link, slots) {
  zero_copy_ = this;
  receives_ = this;
  device_access_ = device_access;
}

bool NetworkLane::HasCredit() {
  const auto has_credit = [this] { return sender_.has_credit(); };
  if (!has_credit()) link_.ReceiveUntil(has_credit);
  return has_credit() && !link_.broken();
}

const Frame* NetworkLane::Peek(PeekMode mode) {
  const auto has_frame = [this] { return receiver_.Peek() != nullptr; };
  if (!has_frame() && mode == PeekMode::kMayReadSocket) link_.ReceiveUntil(has_frame);
  return receiver_.Peek();
}

bool NetworkLane::BeatsCopying(uint64_t block_bytes) { return link_.BeatsCopying(block_bytes); }

bool NetworkLane::owes_acks() const {
  return (receiver_.ack_is_awaited() || awaited_acks_pending_ > 0) && !link_.broken();
}

NetworkLane::Sent NetworkLane::Send(Header header, std::span<const std::byte> body,
                                    Request request) {
  const int path = link_.ChoosePath(body.size());
  if (path == rails::Bond::kNoPath) return {};
  header.lane = request.lane = index_;
  header.ack = receiver_.ack();
  request.has_awaited_ack = receiver_.ack_is_awaited();
  const Wire::Posted posted = link_.Send(path, header, body, request);
  if (posted == Wire::Posted::kNoRoom) return {};
  link_.Charge(path, sizeof header + body.size());
  receiver_.OnAckSent();
  const bool is_pending = posted == Wire::Posted::kPending;
  if (is_pending && request.has_awaited_ack) ++awaited_acks_pending_;
  return {path, is_pending};
}

NetworkLane::Sent NetworkLane::SendReference(const Header& header, const std::byte* data,
                                             const Registration& registration,
                                             const Request& request) {
  Reference reference;
  return Send(header, link_.MakeReference(data, registration, reference), request);
}

NetworkLane::Sent NetworkLane::Write(Header header, std::span<const std::byte> bytes,
                                     const Registration& registration, const Reference& to,
                                     Request request) {
  const int path = link_.ChoosePath(bytes.size());
  if (path == rails::Bond::kNoPath) return {};
  header.lane = request.lane = index_;
  header.ack = receiver_.ack();
  const std::span source(const_cast<std::byte*>(bytes.data()), bytes.size());
  if (!link_.Write(path, link_.TransferOn(path, source, registration, to), header, request)) {
    return {};
  }
  link_.Charge(path, sizeof header + bytes.size());
  receiver_.OnAckSent();
  return {path, /*is_pending=*/true};
}

// The receiver's messages are short, and the peer may be waiting for them, so they go first.
bool NetworkLane::Transmit() {
  bool all = receiver_.Transmit();
  all &= sender_.Transmit();
  if (ack_request_is_due_) [[unlikely]] {
    ack_request_is_due_ =
        !Send({.kind = Kind::kAckRequest, .number = static_cast<uint32_t>(confirming_ - 1)});
    all &= !ack_request_is_due_;
  }
  return (!receiver_.ack_is_due() || Send({.kind = Kind::kAck})) && all;
}

void NetworkLane::OnCompleted(const Request& request, bool succeeded) {
  if (request.has_awaited_ack) --awaited_acks_pending_;
  if (request.kind == Request::Kind::kFrame) sender_.OnCompleted(request.number, succeeded);
  if (request.kind == Request::Kind::kRead) receiver_.OnRead(request.number, succeeded);
}

bool NetworkLane::Confirm() {
  if (sender_.is_all_acked()) return true;
  if (std::exchange(confirming_, sender_.sent()) < sender_.sent()) {
    ack_request_is_due_ = true;
    link_.ScheduleFlush();
  }
  return false;
}

}  // namespace hccl::network
