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

// A lane that has registered buffers in flight waits for the next, since they come back as soon as
// its peer polls. Any other lane must be able to send, whatever other peers do.
Buffer Sender::TakeBuffer(size_t size) {
  BufferPool* pool = &context_.OutgoingPool(size);
  if (pool == &context_.outgoing && !context_.traits.is_stream) {
    if (is_overflowing_ || (pool->available() == 0 && large_buffers_ > 0)) return nullptr;
    if (pool->available() == 0) pool = &context_.overflow;
  }
  Buffer buffer = link_.TakeBuffer(*pool);
  if (buffer != nullptr && pool == &context_.outgoing) ++large_buffers_;
  return buffer;
}

void Sender::GiveBack(Buffer& buffer) {
  if (buffer != nullptr && buffer->pool == &context_.outgoing) --large_buffers_;
  buffer.reset();
}

std::byte* Sender::Reserve(size_t size) {
  HCCL_CHECK(size <= context_.shape.slot_bytes);
  const bool is_small = &context_.OutgoingPool(size) == &context_.small;
  if (reserved_ == nullptr || (reserved_->pool == &context_.small) != is_small) {
    GiveBack(reserved_);
    reserved_ = TakeBuffer(size);
  }
  return reserved_ != nullptr ? reserved_->data : nullptr;
}

void Sender::Commit(const Label& label, size_t size) {
  is_overflowing_ |= reserved_->pool == &context_.overflow;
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
uint64_t Sender::completed() {
  if (context_.traits.is_stream) CopyUnacked();
  uint64_t number = retired_;
  while (number < sent_ && At(number).has_left && !At(number).needs_ack) ++number;
  return number;
}

// On a stream, an ack of its own costs a system call at each end, and then the wait for it. So a
// frame is written from the user's memory, and copied only if no other message has acked it by the
// time that memory is wanted back.
void Sender::CopyUnacked() {
  for (uint64_t number = acked_; number < transmitted_; ++number) {
    Outgoing& frame = At(number);
    if (frame.needs_ack && frame.has_left && !frame.is_with_wire) {
      // The peer may have read it and left, and a broken link sends nothing again.
      frame.needs_ack = !link_.broken() && !Stage(frame, link_.TakeBuffer(context_.outgoing));
    }
  }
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
  return frame.is_in_registered_region() ? nullptr : grant;
}

bool Sender::ExpectsGrant() const {
  return acked_ < granted_end_ || std::ranges::any_of(offers_, [&](const Offer& offer) {
           return offer.is_grant && offer.frame.number == sent_;
         });
}

// One ack serves a run of zero-copy frames, so only the last asks for it. Another route's frame
// cannot do that, since the receiver may stop calling before it has taken that one.
bool Sender::NextAsksForAck(uint64_t number) const {
  if (number + 1 == sent_ || !At(number + 1).needs_ack) return false;
  return At(number + 1).label.route >> kSequenceBits == At(number).label.route >> kSequenceBits;
}

// Copies a frame to a buffer of Context::outgoing, or returns false if that is null.
bool Sender::Stage(Outgoing& frame, Buffer buffer) {
  if (buffer == nullptr) return false;
  ++large_buffers_;
  if (frame.buffer != nullptr) is_overflowing_ = false;
  std::ranges::copy(frame.bytes, buffer->data);
  frame.bytes = {buffer->data, frame.bytes.size()};
  frame.buffer = std::move(buffer);
  frame.region = nullptr;
  return true;
}

// Puts a large frame where the wire can move it from, or returns false if it has to wait.
bool Sender::Prepare(Outgoing& frame, bool has_offer) {
  if (frame.is_in_registered_region()) return true;
  frame.lacked_grant |= !has_offer;
  // While an earlier frame keeps the link busy, waiting for the grant that it frees is quicker than
  // a read, whose request would queue behind the peer's own frames.
  if (!has_offer && frame.attempts == 0 && acked_ < granted_end_) return false;
  // On-demand paging lets this end write a frame, but not the peer read it.
  const bool is_ready =
      frame.region != nullptr ? has_offer : frame.buffer->pool == &context_.outgoing;
  return is_ready || Stage(frame, link_.AwaitBuffer(context_.outgoing));
}

bool Sender::Send(uint64_t number, Outgoing& frame) {
  // A failed path may have yet to let go of the frame. A broken link has released its memory.
  if (frame.is_with_wire || link_.broken()) return false;
  const bool is_eager = IsEager(frame);
  const Offer* const offer = is_eager || frame.attempts > 0 ? nullptr : OfferFor(number, frame);
  if (!is_eager && !Prepare(frame, offer != nullptr)) return false;

  const bool wants_grant = !is_eager && !frame.is_in_registered_region();
  const bool asks_itself = wants_grant || frame.attempts > 0 || !NextAsksForAck(number);
  Header header = {.wants_ack = !is_eager && asks_itself,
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
