#include "transport/network/sender.h"

#include <algorithm>
#include <tuple>

#include "transport/network/link.h"

namespace hccl::network {

Sender::Sender(NetworkLane& lane, NetworkLink& link, size_t window)
    : lane_(lane), link_(link), context_(link.context()), ring_(window) {
  if (context_.traits.can_write) offers_.reserve(window);
}

// Unless the wire has called ReleaseMemory, the peer may yet read these buffers. They are never
// reused, so that it cannot take other bytes for its frames.
Sender::~Sender() {
  for (uint64_t number = acked_; number < transmitted_; ++number) {
    if (!IsEager(At(number))) std::ignore = At(number).buffer.release();
  }
}

// Registered buffers are waited for, since they come back as soon as peers poll. But a lane that
// has none makes the pool grow, so that peers that are slow to poll cannot hold up the others.
Buffer Sender::TakeBuffer(size_t size) {
  BufferPool& pool = context_.OutgoingPool(size);
  const bool is_large = &pool == &context_.outgoing;
  if (is_large && !context_.traits.is_stream && large_buffers_ > 0 && pool.available() == 0) {
    return nullptr;
  }
  Buffer buffer = link_.TakeBuffer(pool, starved_since_);
  if (buffer != nullptr && is_large) ++large_buffers_;
  return buffer;
}

void Sender::GiveBack(Buffer& buffer) {
  if (buffer != nullptr && buffer->pool == &context_.outgoing) --large_buffers_;
  buffer.reset();
}

std::byte* Sender::Reserve(size_t size) {
  HCCL_CHECK(size <= context_.shape.slot_bytes);
  if (reserved_ == nullptr || reserved_->pool != &context_.OutgoingPool(size)) {
    GiveBack(reserved_);
    reserved_ = TakeBuffer(size);
  }
  return reserved_ != nullptr ? reserved_->data : nullptr;
}

void Sender::Commit(const Label& label, size_t size) {
  Push(label, {reserved_->data, size}).buffer = std::move(reserved_);
}

// Memory that only this end's NIC can read has to be written to the peer, which takes a grant.
RegionUse Sender::RegionToSendFrom(std::span<const std::byte> data) {
  RegionUse region = context_.regions.Use(data, /*to_write=*/false);
  if (region == nullptr || region->on_device) return region;
  const bool saves_copy = data.size() > context_.traits.eager_bytes &&
                          link_.LetsPeerReadUserMemory() &&
                          (region->access.remote_read || ExpectsGrant());
  return saves_copy ? std::move(region) : nullptr;
}

bool Sender::SavesCopy(std::span<const std::byte> data) {
  return data.size() > context_.small.buffer_bytes() &&
         (context_.traits.is_stream || RegionToSendFrom(data) != nullptr);
}

bool Sender::PostSend(const Label& label, std::span<const std::byte> data) {
  HCCL_CHECK(data.size() <= context_.shape.slot_bytes);
  RegionUse region = RegionToSendFrom(data);
  if (region != nullptr || (context_.traits.is_stream && SavesCopy(data))) {
    GiveBack(reserved_);
    Outgoing& frame = Push(label, data);
    frame.region = std::move(region);
    frame.needs_ack = true;
    return true;
  }
  std::byte* const room = Reserve(data.size());
  if (room == nullptr) return false;
  std::ranges::copy(data, room);
  Commit(label, data.size());
  return true;
}

Sender::Outgoing& Sender::Push(const Label& label, std::span<const std::byte> bytes) {
  link_.ScheduleFlush();
  context_.looks_for_offers |= bytes.size() > context_.traits.eager_bytes;
  return At(sent_++) = {label, bytes};
}

// A frame stays complete if its path fails. Any Poll retransmits it, and the path may have ended
// only because the peer received the frame and exited.
uint64_t Sender::completed() const {
  uint64_t number = retired_;
  while (number < sent_ && At(number).has_left && !At(number).needs_ack) ++number;
  return number;
}

bool Sender::Transmit() {
  for (; first_unsent_ < sent_; ++first_unsent_) {
    Outgoing& frame = At(first_unsent_);
    if (frame.path == rails::Bond::kNoPath && !Send(first_unsent_, frame)) return false;
  }
  return true;
}

bool Sender::IsEager(const Outgoing& frame) const {
  return frame.bytes.size() <= context_.traits.eager_bytes && frame.region == nullptr;
}

bool Sender::Names(const Offer& offer, uint64_t number, const Label& label) const {
  return offer.frame.Names(number, label, lane_.is_shared() && !offer.is_grant);
}

// Memory that the peer can read leaves a grant unused, because the peer may yet post a receive for
// the frame, and would then have to copy it.
const Sender::Offer* Sender::OfferFor(uint64_t number, const Outgoing& frame) const {
  const Offer* grant = nullptr;
  for (const Offer& offer : offers_) {
    if (!Names(offer, number, frame.label)) continue;
    if (offer.is_grant) {
      grant = &offer;
    } else if (offer.frame.Fits(frame.label, frame.bytes.size())) {
      return &offer;
    }
  }
  return frame.region == nullptr || !frame.region->access.remote_read ? grant : nullptr;
}

bool Sender::ExpectsGrant() const {
  return acked_ < granted_end_ || std::ranges::any_of(offers_, [&](const Offer& offer) {
           return offer.is_grant && offer.frame.number == sent_;
         });
}

// Copies a frame that the peer has to read after all to where it can.
bool Sender::Stage(Outgoing& frame) {
  // Later frames cannot leave before this one, so waiting for their buffers would never end.
  frame.buffer = link_.TakeBuffer(context_.outgoing, starved_since_);
  if (frame.buffer == nullptr) return false;
  ++large_buffers_;
  std::ranges::copy(frame.bytes, frame.buffer->data);
  frame.bytes = {frame.buffer->data, frame.bytes.size()};
  frame.region = nullptr;
  return true;
}

bool Sender::Send(uint64_t number, Outgoing& frame) {
  if (frame.is_with_wire) return false;  // Its failed path has yet to let go of it.
  const bool is_eager = IsEager(frame);
  const Offer* const offer = is_eager || frame.attempts > 0 ? nullptr : OfferFor(number, frame);
  const bool is_private = frame.region != nullptr && !frame.region->access.remote_read;
  const bool wants_grant = !is_eager && (frame.region == nullptr || is_private);
  if (wants_grant && offer == nullptr) {
    frame.lacked_grant = true;
    // While an earlier frame keeps the link busy, waiting for the grant that it frees is quicker
    // than a read, whose request would queue behind the peer's own frames.
    if (frame.attempts == 0 && acked_ < granted_end_) return false;
  }
  if (offer == nullptr && is_private && !Stage(frame)) return false;

  // One ack serves a run of zero-copy frames, so only the last asks for it.
  const bool next_asks =
      number + 1 < sent_ && At(number + 1).needs_ack && frame.attempts == 0 && !wants_grant;
  Header header = {.wants_ack = (frame.needs_ack || !is_eager) && !next_asks,
                   .wants_grant = wants_grant,
                   .lacked_grant = frame.lacked_grant,
                   .attempt = frame.attempts,
                   .number = static_cast<uint32_t>(number),
                   .size = static_cast<uint32_t>(frame.bytes.size()),
                   .label = frame.label,
                   .written_on = frame.written_on};
  const Request request = {.kind = Request::Kind::kFrame, .number = number};
  const Registration* const registration = frame.region != nullptr   ? &frame.region->registration
                                           : frame.buffer != nullptr ? frame.buffer->registration
                                                                     : nullptr;
  NetworkLane::Sent sent;
  if (is_eager) {
    header.kind = Kind::kBytes;
    sent = lane_.Send(header, frame.bytes, request);
  } else if (offer != nullptr) {
    header.kind = offer->is_grant ? Kind::kWrittenToGrant : Kind::kWritten;
    sent = lane_.Write(header, frame.bytes, *registration, offer->reference, request);
  } else {
    header.kind = Kind::kReference;
    sent = lane_.SendReference(header, frame.bytes.data(), *registration, request);
  }
  if (!sent) return false;

  if (offer != nullptr) frame.written_on = link_.IdOf(sent.path);
  if (header.kind == Kind::kWrittenToGrant) granted_end_ = number + 1;
  frame.path = sent.path;
  frame.is_with_wire = sent.is_pending;
  frame.has_left |= !sent.is_pending || offer != nullptr;
  frame.needs_ack |= header.kind == Kind::kReference && frame.attempts == 0;
  if (frame.attempts++ > 0) {
    ++retransmissions_;
  } else {
    transmitted_ = number + 1;
    std::erase_if(offers_, [&](const Offer& each) { return Names(each, number, frame.label); });
  }
  return true;
}

// The frame may have crossed the offer, which must then not be left for a later one.
void Sender::OnOffer(const Header& header, const Reference& reference) {
  const int64_t number = Widen(header.number, sent_);
  const int64_t first_unseen = std::max(number, Widen(header.ack.arrived, sent_));
  if (number < 0 || first_unseen + ring_.size() < sent_ || offers_.size() >= 2 * ring_.size())
    return;
  const Offer offer = {{static_cast<uint64_t>(number), header.label, header.size},
                       header.kind == Kind::kGrant,
                       reference};
  if (offer.is_grant && offer.frame.number < transmitted_) return;
  for (uint64_t each = first_unseen; each < transmitted_; ++each) {
    if (Names(offer, each, At(each).label)) return;
  }
  offers_.push_back(offer);
}

Status Sender::OnAck(Ack ack) {
  const int64_t arrived = Widen(ack.arrived, acked_);
  const int64_t released = Widen(ack.released, credited_);
  if (arrived > static_cast<int64_t>(transmitted_) || released > arrived) {
    return Error(hcclRemoteError, "an ack for a frame that it did not have");
  }
  acked_ = std::max<int64_t>(acked_, arrived);
  credited_ = std::max<int64_t>(credited_, released);
  Retire();
  return OkStatus();
}

void Sender::OnCompleted(uint64_t number, bool succeeded) {
  Outgoing& frame = At(number);
  frame.is_with_wire = false;
  frame.has_left |= succeeded;
  Retire();
}

void Sender::Retire() {
  for (; retired_ < acked_ && !At(retired_).is_with_wire; ++retired_) {
    GiveBack(At(retired_).buffer);
    At(retired_).region = nullptr;
  }
  first_unsent_ = std::max(first_unsent_, acked_);
}

void Sender::OnPathClosed(int path) {
  for (uint64_t number = acked_; number < transmitted_; ++number) {
    if (At(number).path != path) continue;
    At(number).path = rails::Bond::kNoPath;
    first_unsent_ = std::min(first_unsent_, number);
  }
}

bool Sender::exposes_user_memory() const {
  for (uint64_t number = retired_; number < transmitted_; ++number) {
    if (At(number).region != nullptr) return true;
  }
  return false;
}

void Sender::ReleaseMemory() {
  for (Outgoing& frame : ring_) {
    GiveBack(frame.buffer);
    frame.region = nullptr;
  }
}

}  // namespace hccl::network
