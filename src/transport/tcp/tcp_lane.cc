#include "transport/tcp/tcp_lane.h"

#include <cstring>
#include <utility>

#include "transport/tcp/tcp_link.h"

namespace hccl::tcp {
namespace {

// Below this, a copy costs less than the bookkeeping that avoids it.
constexpr size_t kMinPostedBytes = 4 << 10;

}  // namespace

TcpLane::TcpLane(TcpLink& link, BufferPool& pool, uint16_t index, int slots)
    : link_(link),
      pool_(pool),
      index_(index),
      slots_(slots),
      outgoing_(WindowFor(slots)),
      incoming_(WindowFor(slots)) {
  zero_copy_ = this;
  receives_ = this;
}

bool TcpLane::HasCredit() {
  const auto has_credit = [this] { return outgoing_.has_credit(); };
  return link_.writable() && (has_credit() || link_.ExchangeUntil(has_credit));
}

std::byte* TcpLane::Reserve(size_t size) {
  if (!HasCredit()) return nullptr;
  if (!BufferPool::Holds(reserved_, size)) reserved_ = pool_.Take(size);
  return reserved_.get();
}

void TcpLane::Commit(const Label& label, size_t size) {
  HCCL_CHECK(BufferPool::Holds(reserved_, size));
  const std::span<const std::byte> data(reserved_.get(), size);
  Send(label, data, std::move(reserved_));
}

bool TcpLane::SavesCopy(std::span<const std::byte> buffer) {
  return buffer.size() >= kMinPostedBytes;
}

bool TcpLane::PostSend(const Label& label, std::span<const std::byte> data) {
  if (!HasCredit()) return false;
  // A bonded link may retransmit, so a zero-copy send takes a round trip. A short copy costs less.
  constexpr size_t kMinBondedZeroCopyBytes = 64 << 10;
  if (link_.bonded() && data.size() < kMinBondedZeroCopyBytes) {
    std::copy(data.begin(), data.end(), Reserve(data.size()));
    Commit(label, data.size());
  } else {
    Send(label, data, nullptr);
  }
  return true;
}

void TcpLane::Send(const Label& label, std::span<const std::byte> data, BufferPool::Buffer buffer) {
  Outgoing& entry = outgoing_.Push(/*zero_copy=*/buffer == nullptr && link_.bonded());
  entry.label = label;
  entry.payload = data;
  entry.buffer = std::move(buffer);
  entry.connection = nullptr;
  entry.written = entry.ever_written = false;
  Dispatch();
}

void TcpLane::Dispatch() {
  outgoing_.Dispatch([this](uint64_t number, Outgoing& entry) {
    entry.connection = link_.ConnectionFor(entry.payload.size());
    if (entry.connection == nullptr) return false;
    entry.connection->Queue({{entry.zero_copy ? RecordKind::kZeroCopyFrame : RecordKind::kFrame,
                              index_, static_cast<uint32_t>(entry.payload.size()), entry.label,
                              static_cast<uint32_t>(number), entry.transmissions},
                             entry.payload});
    return true;
  });
}

void TcpLane::OnWritten(const RecordHeader& header) {
  if (!header.is_frame()) {
    ack_queued_on_ = nullptr;
    if (AckIsDue()) link_.WantFlush();
    return;
  }
  Outgoing& entry = outgoing_[rails::Widen(header.number, outgoing_.retired())];
  entry.written = entry.ever_written = true;
  Retire();
}

Status TcpLane::OnAck(rails::Ack ack) {
  HCCL_RETURN_IF_ERROR(outgoing_.OnAck(ack));
  Retire();
  return OkStatus();
}

// With one socket, the kernel's copy is the only one that is ever needed. With several, a frame's
// first transmission may be acked while a send queue still points at it for the second.
void TcpLane::Retire() {
  outgoing_.Retire([this](uint64_t number, Outgoing& entry) {
    if (link_.bonded() ? number >= outgoing_.acknowledged() || !(entry.written || entry.waiting)
                       : !entry.written) {
      return false;
    }
    entry.buffer.reset();
    return true;
  });
}

void TcpLane::Retransmit(const TcpConnection& connection) {
  for (uint64_t number = outgoing_.retired(); number < outgoing_.sent(); ++number) {
    Outgoing& entry = outgoing_[number];
    if (entry.connection != &connection) continue;
    entry.connection = nullptr;
    entry.written = false;
    outgoing_.Retransmit(number);
  }
  Retire();
  if (ack_queued_on_ == &connection) ack_queued_on_ = nullptr;
  incoming_.Repeat();
}

// A copied frame stays completed if its path fails. Any Poll retransmits it, and the path may have
// ended only because the peer received the frame and exited.
uint64_t TcpLane::completed() {
  uint64_t number = outgoing_.retired();
  while (number < sent() && outgoing_[number].ever_written && !outgoing_[number].zero_copy)
    ++number;
  return number;
}

bool TcpLane::owes_acks() const {
  return link_.bonded() && link_.writable() &&
         (incoming_.sender_awaits_ack() || ack_queued_on_ != nullptr);
}

const Frame* TcpLane::Peek(PeekMode mode) {
  const auto has_frame = [this] { return incoming_.released() < incoming_.arrived(); };
  if (!has_frame() && mode == PeekMode::kMayReadSocket) link_.ExchangeUntil(has_frame);
  return has_frame() ? &incoming_.front()->frame : nullptr;
}

void TcpLane::Release() {
  Incoming& entry = incoming_[incoming_.released()];
  incoming_.Release();
  entry.buffer.reset();
  entry.destination = {};
  if (AckIsDue()) link_.WantFlush();
}

void TcpLane::PostRecv(int ahead, const Label& label, std::span<std::byte> destination) {
  HCCL_CHECK(static_cast<uint64_t>(ahead) < slots_);
  Incoming& entry = incoming_[incoming_.released() + ahead];
  if (entry.received) return;
  entry.posted_label = label;
  entry.destination = destination;
  if (entry.filler != nullptr && entry.MatchesPostedRecv()) {
    // Moving the part that has arrived saves copying the whole frame later.
    const size_t filled = destination.size() - entry.unfilled.size();
    std::memmove(destination.data(), entry.frame.data, filled);
    entry.frame.data = destination.data();
    entry.unfilled = destination.subspan(filled);
    entry.buffer.reset();
  }
}

std::pair<TcpLane::Disposition, uint64_t> TcpLane::BeginFrame(const RecordHeader& header,
                                                              TcpConnection& connection) {
  const auto [disposition, number] = incoming_.Classify(header.number);
  if (disposition != Disposition::kWanted) return {disposition, number};
  Incoming& entry = incoming_[number];
  if (entry.filler != nullptr) {
    // The sender has abandoned the earlier attempt's socket, so only the later one is sure to
    // finish.
    if (header.attempt <= entry.attempt) return {Disposition::kDuplicate, number};
    entry.filler->SkipFrame(entry.unfilled.size());
  }
  entry.filler = &connection;
  entry.attempt = header.attempt;
  entry.zero_copy = header.kind == RecordKind::kZeroCopyFrame;
  entry.frame = {.label = header.label, .size = header.amount};
  entry.buffer.reset();
  if (entry.MatchesPostedRecv()) {
    entry.unfilled = entry.destination;
  } else {
    entry.buffer = pool_.Take(header.amount);
    entry.unfilled = {entry.buffer.get(), header.amount};
  }
  entry.frame.data = entry.unfilled.data();
  return {disposition, number};
}

bool TcpLane::Fill(uint64_t number, size_t bytes) {
  Incoming& entry = incoming_[number];
  entry.unfilled = entry.unfilled.subspan(bytes);
  if (!entry.unfilled.empty()) return false;
  entry.filler = nullptr;
  incoming_.MarkReceived(number);
  if (incoming_.sender_awaits_ack()) link_.WantFlush();
  return true;
}

void TcpLane::QueueAck(TcpConnection& connection, bool with_frames) {
  if (ack_queued_on_ != nullptr || !((with_frames && incoming_.credits_owed() > 0) || AckIsDue())) {
    return;
  }
  const rails::Ack ack = incoming_.ack();
  incoming_.OnAckSent();
  connection.Queue({.header = {RecordKind::kAck, index_, ack.released, {}, ack.arrived}});
  ack_queued_on_ = &connection;
}

}  // namespace hccl::tcp
