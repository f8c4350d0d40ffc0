#include "transport/network/receiver.h"

#include <algorithm>
#include <cstring>

#include "transport/network/link.h"

namespace hccl::network {

void PartialFrame::Fill(size_t bytes) {
  unfilled = unfilled.subspan(bytes);
  if (!unfilled.empty()) return;
  Receiver& owner = *receiver;
  Abandon();
  owner.MarkArrived(owner.At(number));
}

void PartialFrame::Abandon() {
  if (receiver != nullptr) std::exchange(receiver, nullptr)->At(number).filler = nullptr;
  unfilled = {};
  to_skip = 0;
}

Receiver::Receiver(NetworkLane& lane, NetworkLink& link, size_t slots)
    : lane_(lane),
      link_(link),
      context_(link.context()),
      slots_(slots),
      ring_(WindowFor(static_cast<int>(slots))) {
  posted_.reserve(slots);
}

Receiver::~Receiver() {
  for (const Incoming& entry : ring_) {
    if (entry.state == State::kReading && entry.buffer != nullptr) --context_.buffers_being_read;
  }
}

void Receiver::Release() {
  HCCL_CHECK(released_ < arrived_);
  Incoming& entry = At(released_++);
  grants_are_due_ |= entry.wants_grant && context_.traits.can_write;
  entry.state = State::kAbsent;
  entry.wants_ack = entry.may_be_fetched = false;
  entry.buffer.reset();
  entry.destination = {};
  if (grants_are_due_ || ack_is_due()) link_.ScheduleFlush();
  ResumeFetching();
}

void Receiver::PostRecv(int ahead, const Label& label, std::span<std::byte> destination) {
  if (link_.broken()) return;
  PostedRecv posted = {{released_ + ahead, label, destination.size()},
                       destination,
                       context_.regions.Use(destination, /*to_write=*/true)};
  // Beyond a gap, only a frame in the very place can be known to be the first of its route.
  const uint64_t end = std::min(std::max(matched_, posted.frame.number + 1), seen_end_);
  for (uint64_t number = posted.frame.number; number < end; ++number) {
    Incoming& entry = At(number);
    if (entry.state != State::kAbsent &&
        posted.frame.Names(number, entry.frame.label, lane_.is_shared())) {
      return Assign(entry, posted);
    }
  }
  // A GPU sees a NIC's writes only after a flush, which follows a read.
  posted.is_to_advertise = posted.region != nullptr && posted.region->access.remote_write &&
                           !posted.region->on_device &&
                           destination.size() > context_.traits.eager_bytes;
  if (posted.is_to_advertise) link_.ScheduleFlush();
  posted_.push_back(std::move(posted));
}

std::vector<Receiver::PostedRecv>::iterator Receiver::PostedRecvFor(uint64_t number) {
  return std::ranges::find_if(posted_, [&](const PostedRecv& posted) {
    return posted.frame.Names(number, At(number).frame.label, lane_.is_shared());
  });
}

void Receiver::Match(uint64_t number) {
  const auto posted = PostedRecvFor(number);
  if (posted == posted_.end() || (number > matched_ && number != posted->frame.number)) return;
  Assign(At(number), *posted);
  posted_.erase(posted);
}

// It has no effect on a frame that is already in a buffer, or being read into one.
void Receiver::Assign(Incoming& entry, PostedRecv& posted) {
  if (!posted.frame.Fits(entry.frame.label, entry.frame.size) || posted.destination.empty()) return;
  if (entry.state == State::kUnfetched) {
    entry.may_be_fetched = true;
    link_.ScheduleFlush();
    if (posted.region == nullptr) return;
    entry.destination = posted.destination;
    entry.region = std::move(posted.region);
  } else if (entry.state == State::kFilling && !(posted.region && posted.region->on_device)) {
    entry.destination = posted.destination;
    if (entry.filler == nullptr) return;
    // Moving the part that has arrived saves copying the whole frame later.
    const size_t filled = entry.frame.size - entry.filler->unfilled.size();
    std::memcpy(entry.destination.data(), entry.frame.data, filled);
    entry.frame.data = entry.destination.data();
    entry.filler->unfilled = entry.destination.subspan(filled);
    entry.buffer.reset();
  }
}

Status Receiver::OnFrame(const Header& header, PartialFrame* partial, const Reference* source) {
  const int64_t number = Widen(header.number, arrived_);
  if (number >= static_cast<int64_t>(reported_ + ring_.size())) {
    return Error(hcclRemoteError, "a frame without credit");
  }
  Incoming& entry = At(number);
  const bool is_new = number >= static_cast<int64_t>(arrived_) && entry.state == State::kAbsent;
  // The sender has given up an earlier attempt's stream, so only a later one is sure to finish.
  const bool replaces = number >= static_cast<int64_t>(arrived_) &&
                        entry.state == State::kFilling && partial != nullptr &&
                        header.size == entry.frame.size &&
                        (entry.filler == nullptr || header.attempt > entry.attempt);
  if (header.wants_ack) OnAckRequest(header.number);
  if (!is_new) {
    if (replaces) {
      BeginFilling(number, header.attempt, *partial);
    } else if (partial != nullptr) {
      partial->to_skip = header.size;
    }
    return OkStatus();
  }

  entry.frame = {.label = header.label, .size = header.size};
  entry.wants_grant = header.wants_grant;
  if (header.lacked_grant) grants_ahead_ = std::min(grants_ahead_ + 1, ring_.size());
  if (partial != nullptr) {
    entry.state = State::kFilling;
  } else if (source != nullptr) {
    entry.state = State::kUnfetched;
    entry.source = *source;
    ++unfetched_;
    link_.ScheduleFetch();
  } else {
    HCCL_RETURN_IF_ERROR(AcceptWritten(number, header.kind));
  }
  seen_end_ = std::max<uint64_t>(seen_end_, number + 1);
  if (static_cast<uint64_t>(number) > matched_) Match(number);
  for (; matched_ < seen_end_ && At(matched_).state != State::kAbsent; ++matched_) Match(matched_);
  if (partial != nullptr) BeginFilling(number, header.attempt, *partial);
  if (entry.state == State::kArrived) MarkArrived(entry);
  return OkStatus();
}

Status Receiver::AcceptWritten(uint64_t number, Kind kind) {
  Incoming& entry = At(number);
  if (kind == Kind::kWrittenToGrant) {
    if (entry.buffer == nullptr) return Error(hcclRemoteError, "a frame without its grant");
    entry.frame.data = entry.buffer->data;
  } else {
    const auto posted = PostedRecvFor(number);
    if (posted == posted_.end() || !posted->frame.Fits(entry.frame.label, entry.frame.size)) {
      return Error(hcclRemoteError, "a frame for a receive that is not posted");
    }
    entry.destination = posted->destination;
    entry.frame.data = entry.destination.data();
    entry.buffer.reset();
    posted_.erase(posted);
  }
  entry.state = State::kArrived;
  return OkStatus();
}

void Receiver::BeginFilling(uint64_t number, uint32_t attempt, PartialFrame& partial) {
  Incoming& entry = At(number);
  if (PartialFrame* const earlier = entry.filler) {
    const size_t left = earlier->unfilled.size();
    earlier->Abandon();
    earlier->to_skip = left;
  }
  entry.buffer.reset();
  std::span<std::byte> room = entry.destination;
  if (room.empty()) {
    entry.buffer = link_.TakeBuffer(context_.IncomingPool(entry.frame.size));
    if (entry.buffer == nullptr) return;
    room = {entry.buffer->data, entry.frame.size};
  }
  entry.frame.data = room.data();
  entry.attempt = attempt;
  entry.filler = &partial;
  partial = {.unfilled = room, .receiver = this, .number = number};
  partial.Fill(0);  // An empty frame is complete already.
}

void Receiver::MarkArrived(Incoming& entry) {
  entry.state = State::kArrived;
  entry.region = nullptr;
  entry.frame.in_posted_buffer = !entry.destination.empty();
  for (; arrived_ < matched_ && At(arrived_).state == State::kArrived; ++arrived_) {
    ack_is_awaited_ |= At(arrived_).wants_ack;
  }
  if (ack_is_awaited_) link_.ScheduleFlush();
}

void Receiver::OnAckRequest(uint32_t bits) {
  const int64_t number = Widen(bits, arrived_);
  if (number < static_cast<int64_t>(arrived_)) {
    ack_is_awaited_ = true;
    link_.ScheduleFlush();
  } else if (number < static_cast<int64_t>(released_ + ring_.size())) {
    At(number).wants_ack = true;
  }
}

bool Receiver::Transmit() {
  bool all = true;
  for (uint64_t number = arrived_; all && unfetched_ > 0 && number < seen_end_; ++number) {
    Incoming& entry = At(number);
    if (entry.state == State::kUnfetched && entry.may_be_fetched) all = Fetch(number, entry);
  }
  // A fetch that finds no buffer may have broken the link, which releases the receives' regions.
  return !link_.broken() && Advertise() && (!grants_are_due_ || Grant()) && all;
}

bool Receiver::Fetch(uint64_t number, Incoming& entry) {
  const int path = link_.ChoosePath(entry.frame.size);
  if (path == rails::Bond::kNoPath) return false;
  if (entry.region != nullptr && !link_.CanReadInto(path, *entry.region)) {
    entry.region = nullptr;
    entry.destination = {};
  }
  if (entry.region != nullptr) {
    entry.buffer.reset();
  } else if (entry.buffer == nullptr) {
    entry.buffer = link_.AwaitBuffer(context_.incoming);
    if (entry.buffer == nullptr) return false;
  }
  const bool in_place = entry.region != nullptr;
  const std::span room =
      in_place ? entry.destination : std::span(entry.buffer->data, entry.frame.size);
  Transfer transfer = link_.TransferOn(
      path, room, in_place ? entry.region->registration : *entry.buffer->registration,
      entry.source);
  transfer.region = entry.region.get();
  if (!link_.Read(path, transfer, {Request::Kind::kRead, false, lane_.index(), number}))
    return false;
  link_.Charge(path, room.size());
  entry.state = State::kReading;
  entry.frame.data = room.data();
  entry.frame.on_device = in_place && entry.region->on_device;
  if (!in_place) ++context_.buffers_being_read;
  --unfetched_;
  ++reading_;
  return true;
}

void Receiver::OnRead(uint64_t number, bool succeeded) {
  Incoming& entry = At(number);
  --reading_;
  const bool must_move = entry.buffer != nullptr && !context_.CanSpareIncoming();
  if (entry.buffer != nullptr) --context_.buffers_being_read;
  if (succeeded) {
    if (Buffer spare = must_move ? context_.overflow.TakeOrGrow() : nullptr) {
      std::memcpy(spare->data, entry.frame.data, entry.frame.size);
      entry.frame.data = spare->data;
      entry.buffer = std::move(spare);
    }
    MarkArrived(entry);
  } else {
    entry.state = State::kUnfetched;
    ++unfetched_;
    ++rereads_;
    link_.ScheduleFlush();
  }
  ResumeFetching();
}

Buffer Receiver::AbandonRead(uint64_t number) {
  OnRead(number, /*succeeded=*/false);
  return std::move(At(number).buffer);
}

// A frame that is read into a buffer has to be copied or uploaded afterwards. So that is put off
// while the reader is about to post more receives, which it can do without this frame's sender.
void Receiver::FetchOverdue() {
  const Frame* const front = Peek();
  const DeviceAccess* const device = lane_.device_access();
  fetching_put_off_ =
      (front != nullptr && front->on_device) || (device != nullptr && device->uploading());
  for (uint64_t number = arrived_; !fetching_put_off_ && number < seen_end_; ++number) {
    Incoming& entry = At(number);
    fetching_put_off_ = entry.region != nullptr;
    if (entry.state == State::kUnfetched && !std::exchange(entry.may_be_fetched, true)) {
      link_.ScheduleFlush();
    }
  }
}

void Receiver::ResumeFetching() {
  if (std::exchange(fetching_put_off_, false) && unfetched_ > 0) link_.ScheduleFetch();
}

bool Receiver::Advertise() {
  for (PostedRecv& posted : posted_) {
    if (!posted.is_to_advertise) continue;
    const Header header = {.kind = Kind::kAdvertisement,
                           .number = static_cast<uint32_t>(posted.frame.number),
                           .size = static_cast<uint32_t>(posted.frame.size),
                           .label = posted.frame.label};
    if (!lane_.SendReference(header, posted.destination.data(), posted.region->registration)) {
      return false;
    }
    posted.is_to_advertise = false;
  }
  return true;
}

// A grant cannot be taken back before its frame has come, so it takes only a buffer that is spare.
bool Receiver::Grant() {
  granted_end_ = std::max(granted_end_, seen_end_);
  for (; granted_end_ < released_ + grants_ahead_; ++granted_end_) {
    if (context_.incoming.available() == 0 || !context_.CanSpareIncoming()) break;
    Buffer buffer = context_.incoming.Take();
    const Header header = {.kind = Kind::kGrant, .number = static_cast<uint32_t>(granted_end_)};
    if (!lane_.SendReference(header, buffer->data, *buffer->registration)) return false;
    At(granted_end_).buffer = std::move(buffer);
  }
  grants_are_due_ = false;
  return true;
}

bool Receiver::exposes_user_memory() const {
  return std::ranges::any_of(ring_, [](const Incoming& entry) {
    return entry.state == State::kReading && entry.region != nullptr;
  });
}

// A frame that the peer wrote before the link broke may still be announced, so the receives stay.
void Receiver::ReleaseMemory() {
  for (Incoming& entry : ring_) entry.region = nullptr;
  for (PostedRecv& posted : posted_) {
    if (posted.region != nullptr && posted.region->on_device) posted.destination = {};
    posted.region = nullptr;
  }
}

}  // namespace hccl::network
