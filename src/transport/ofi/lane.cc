#include "transport/ofi/lane.h"

#include <algorithm>
#include <cstring>

#include "transport/ofi/link.h"
#include "transport/ofi/transport.h"

namespace hccl::ofi {
namespace {

// Past this, a lane waits for one of its own frames to leave before it takes another buffer.
constexpr size_t kSendBudgetBytes = 16 << 20;

}  // namespace

OfiLane::OfiLane(OfiTransport& transport, OfiLink& link, uint32_t index)
    : transport_(transport),
      link_(link),
      index_(index),
      window_(2 * transport.shape().slots),
      outgoing_(window_),
      incoming_(window_) {
  zero_copy_ = this;
  receives_ = this;
}

OfiLane::~OfiLane() {
  if (reserved_ != nullptr) reserved_->GiveBack();
  for (uint64_t number = posted_; number < committed_; ++number) {
    // Buffers of frames that were posted are not reused, because the peer may yet read them.
    for (Buffer* buffer : {outgoing(number).message, outgoing(number).staged}) {
      if (buffer != nullptr) buffer->GiveBack();
    }
  }
  for (const Incoming& entry : incoming_) {
    if (entry.buffer != nullptr) entry.buffer->GiveBack();
  }
}

bool OfiLane::has_credit() const { return committed_ - credited_ < window_ && !link_.broken(); }

std::byte* OfiLane::Reserve(size_t size) {
  HCCL_CHECK(size <= transport_.shape().slot_bytes);
  BufferPool& pool = size <= kLargestBody ? transport_.messages() : transport_.staged_frames();
  if (reserved_ != nullptr && reserved_->pool == &pool) return reserved_->body();
  if (reserved_ != nullptr) std::exchange(reserved_, nullptr)->GiveBack();
  if (!has_credit() || (buffers_in_flight_ > 0 && pool.taken_bytes() >= kSendBudgetBytes)) {
    return nullptr;
  }
  reserved_ = pool.Take();
  if (reserved_ != nullptr) return reserved_->body();
  if (!transport_.has_buffers_in_flight()) link_.Break(pool.refusal());
  return nullptr;
}

void OfiLane::Commit(const Label& label, size_t size) {
  Outgoing& entry = Enqueue(label, size);
  (size <= kLargestBody ? entry.message : entry.staged) = reserved_;
  if (entry.staged != nullptr)
    entry.reference = reserved_->registration->ReferTo(reserved_->body());
  reserved_ = nullptr;
  ++buffers_in_flight_;
}

bool OfiLane::PostSend(const Label& label, std::span<const std::byte> data) {
  HCCL_CHECK(data.size() <= transport_.shape().slot_bytes);
  if (!has_credit()) return false;
  RegionUse source_region;
  if (SavesCopy(data) && reserved_ == nullptr) {
    source_region = transport_.regions().Use(data, /*to_write=*/false);
  }
  if (source_region != nullptr) {
    Outgoing& entry = Enqueue(label, data.size());
    entry.reference = source_region->registration->ReferTo(data.data());
    entry.source_region = std::move(source_region);
    return true;
  }
  std::byte* body = Reserve(data.size());
  if (body == nullptr) return false;
  if (!data.empty()) std::memcpy(body, data.data(), data.size());
  Commit(label, data.size());
  return true;
}

OfiLane::Outgoing& OfiLane::Enqueue(const Label& label, size_t size) {
  link_.ScheduleFlush();
  return outgoing(committed_++) = {label, static_cast<uint32_t>(size)};
}

const Frame* OfiLane::Peek(PeekMode /*mode*/) {
  return released_ < arrived_ ? &incoming(released_).frame : nullptr;
}

void OfiLane::Release() {
  HCCL_CHECK(released_ < arrived_);
  Incoming& entry = incoming(released_++);
  entry.buffer->GiveBack();
  entry = {};
  if (ack_is_due()) link_.ScheduleFlush();
}

void OfiLane::PostRecv(int ahead, const Label& label, std::span<std::byte> destination) {
  Incoming& entry = incoming(released_ + ahead);
  entry.posted_recv = {label, destination};
  if (entry.state == Incoming::State::kUnfetched) link_.ScheduleFlush();
}

bool OfiLane::ack_is_due() const {
  return released_ - reported_released_ >= window_ / 2 || reported_arrived_ < read_ ||
         (reported_arrived_ < asked_ && asked_ <= arrived_);
}

bool OfiLane::owes_acks() const {
  return !link_.broken() && (delivered_arrived_ < read_ || ack_is_due());
}

bool OfiLane::Transmit() {
  for (; posted_ < committed_; ++posted_) {
    if (!SendFrame(outgoing(posted_))) return false;
  }
  if (query_is_due_ && !SendAck(Body::kQuery)) return false;
  query_is_due_ = false;
  if (ack_is_due() && !SendAck()) return false;
  for (uint64_t number = arrived_; unfetched_ > 0 && number < released_ + window_; ++number) {
    const Incoming& entry = incoming(number);
    const bool due = entry.state == Incoming::State::kOverdue ||
                     (entry.state == Incoming::State::kUnfetched && entry.posted_recv);
    if (due && !Fetch(number)) return false;
  }
  return true;
}

bool OfiLane::SendFrame(Outgoing& entry) {
  const bool by_reference = entry.awaits_read();
  Buffer* buffer = by_reference ? transport_.control_messages().Take() : entry.message;
  if (buffer == nullptr) return false;
  if (by_reference) std::memcpy(buffer->body(), &entry.reference, sizeof(Reference));
  buffer->use = Buffer::Use::kFrame;
  buffer->number = posted_;
  const Header header{.body = by_reference ? Body::kReference : Body::kBytes,
                      .number = static_cast<uint32_t>(posted_),
                      .size = entry.size,
                      .label = entry.label};
  if (!Send(buffer, header, by_reference ? sizeof(Reference) : entry.size)) {
    if (by_reference) buffer->GiveBack();
    return false;
  }
  entry.message = nullptr;
  return true;
}

bool OfiLane::SendAck(Body body) {
  Buffer* message = transport_.control_messages().Take();
  if (message == nullptr) return false;  // Every buffer is in flight.
  message->use = Buffer::Use::kAck;
  if (Send(message, {.body = body, .number = static_cast<uint32_t>(queried_)}, 0)) return true;
  message->GiveBack();
  return false;
}

bool OfiLane::Send(Buffer* buffer, Header header, size_t body_bytes) {
  buffer->lane = index_;
  header.lane = static_cast<uint16_t>(index_);
  header.ack = {static_cast<uint32_t>(released_), static_cast<uint32_t>(arrived_)};
  buffer->ack_arrived = arrived_;
  if (!link_.Send(buffer, header, body_bytes)) return false;
  reported_arrived_ = arrived_;
  reported_released_ = released_;
  return true;
}

bool OfiLane::Fetch(uint64_t number) {
  Incoming& entry = incoming(number);
  Reference source;
  std::memcpy(&source, entry.buffer->body(), sizeof source);
  RegionUse target;
  if (entry.posted_recv && entry.posted_recv->label == entry.frame.label &&
      entry.posted_recv->destination.size() == entry.frame.size) {
    target = transport_.regions().Use(entry.posted_recv->destination, /*to_write=*/true);
  }
  Buffer* buffer =
      (target != nullptr ? transport_.control_messages() : transport_.fetched_frames()).Take();
  if (buffer == nullptr) return false;
  const std::span<std::byte> destination = target != nullptr
                                               ? entry.posted_recv->destination
                                               : std::span(buffer->body(), entry.frame.size);
  buffer->use = Buffer::Use::kRead;
  buffer->lane = index_;
  buffer->number = number;
  if (!link_.Read(buffer, source, destination,
                  target != nullptr ? target->registration->descriptor : buffer->descriptor())) {
    buffer->GiveBack();
    return false;
  }
  entry.state = Incoming::State::kReading;
  std::exchange(entry.buffer, nullptr)->GiveBack();
  entry.frame.data = destination.data();
  entry.target = std::move(target);
  --unfetched_;
  return true;
}

void OfiLane::FetchAll() {
  if (unfetched_ == 0) return;
  for (Incoming& entry : incoming_) {
    if (entry.state == Incoming::State::kUnfetched) entry.state = Incoming::State::kOverdue;
  }
  link_.ScheduleFlush();
}

bool OfiLane::Confirm() {
  if (acked_ == committed_) return true;
  if (std::exchange(queried_, committed_) < committed_) {
    query_is_due_ = true;
    link_.ScheduleFlush();
  }
  return false;
}

Status OfiLane::OnMessage(const Header& header, Buffer* buffer, size_t body_bytes) {
  const bool is_frame = header.body == Body::kBytes || header.body == Body::kReference;
  if ((!is_frame && header.body != Body::kNone && header.body != Body::kQuery) ||
      header.size > transport_.shape().slot_bytes ||
      body_bytes != (header.body == Body::kReference ? sizeof(Reference) : header.size)) {
    return Error(hcclRemoteError, "the peer sent a malformed message");
  }
  HCCL_RETURN_IF_ERROR(OnAck(header.ack));
  if (is_frame) return OnFrame(header, buffer);
  if (header.body == Body::kQuery) {
    asked_ = std::max<int64_t>(asked_, rails::Widen(header.number, reported_arrived_));
    link_.ScheduleFlush();
  }
  buffer->GiveBack();
  return OkStatus();
}

Status OfiLane::OnAck(rails::Ack ack) {
  // An ack that was overtaken has older counts, which are ignored.
  const uint64_t acked = std::max<int64_t>(acked_, rails::Widen(ack.arrived, acked_));
  const uint64_t credited = std::max<int64_t>(credited_, rails::Widen(ack.released, credited_));
  if (acked > posted_ || credited > acked) {
    return Error(hcclRemoteError, "the peer sent an ack for a frame that it cannot have");
  }
  for (; acked_ < acked; ++acked_) {
    Outgoing& entry = outgoing(acked_);
    entry.sent = true;
    entry.source_region = nullptr;
    if (entry.staged == nullptr) continue;
    std::exchange(entry.staged, nullptr)->GiveBack();
    --buffers_in_flight_;
  }
  credited_ = credited;
  AdvanceCompleted();
  return OkStatus();
}

void OfiLane::AdvanceCompleted() {
  while (completed_ < posted_ && outgoing(completed_).sent && !outgoing(completed_).awaits_read()) {
    ++completed_;
  }
}

Status OfiLane::OnFrame(const Header& header, Buffer* buffer) {
  const int64_t ahead = rails::Widen(header.number, released_) - static_cast<int64_t>(released_);
  if (ahead >= 0 && released_ + ahead >= reported_released_ + window_) {
    return Error(hcclRemoteError, "the peer sent a frame without credit");
  }
  if (ahead < 0 || incoming(released_ + ahead).state != Incoming::State::kAbsent) {
    return Error(hcclRemoteError, "the peer sent frame %d twice", header.number);
  }
  Incoming& entry = incoming(released_ + ahead);
  entry.zero_copy = header.body == Body::kReference;
  entry.state = entry.zero_copy ? Incoming::State::kUnfetched : Incoming::State::kArrived;
  entry.buffer = buffer;
  entry.frame = {header.label, buffer->body(), header.size};
  if (entry.zero_copy) {
    ++unfetched_;
    transport_.ScheduleFetch();
    if (entry.posted_recv) link_.ScheduleFlush();
  }
  CountArrivedFrames();
  return OkStatus();
}

void OfiLane::CountArrivedFrames() {
  while (arrived_ < released_ + window_ && incoming(arrived_).state == Incoming::State::kArrived) {
    if (incoming(arrived_++).zero_copy) read_ = arrived_;
  }
  if (ack_is_due()) link_.ScheduleFlush();
}

void OfiLane::OnCompleted(Buffer* buffer, bool succeeded) {
  if (buffer->use == Buffer::Use::kRead) {
    Incoming& entry = incoming(buffer->number);
    entry.buffer = buffer;
    entry.target = nullptr;
    if (!succeeded) return;
    entry.state = Incoming::State::kArrived;
    return CountArrivedFrames();
  }
  if (buffer->pool != &transport_.control_messages()) --buffers_in_flight_;
  if (succeeded) {
    delivered_arrived_ = std::max(delivered_arrived_, buffer->ack_arrived);
    // The peer's ack may have come first, and another frame may have taken the entry since.
    if (buffer->use == Buffer::Use::kFrame && buffer->number >= completed_) {
      outgoing(buffer->number).sent = true;
      AdvanceCompleted();
    }
  }
  buffer->GiveBack();
}

bool OfiLane::exposes_memory() const {
  for (uint64_t number = acked_; number < posted_; ++number) {
    if (outgoing_[number % window_].source_region != nullptr) return true;
  }
  return std::any_of(incoming_.begin(), incoming_.end(),
                     [](const Incoming& entry) { return entry.target != nullptr; });
}

void OfiLane::ReleaseRegions() {
  for (Outgoing& entry : outgoing_) {
    if (std::exchange(entry.source_region, nullptr) != nullptr) entry.sent = false;
  }
  for (Incoming& entry : incoming_) entry.target = nullptr;
}

}  // namespace hccl::ofi
