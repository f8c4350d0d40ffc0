#include "transport/verbs/lane.h"

#include <algorithm>
#include <cstring>

#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

// A READ costs a further round trip, in which about this much could be copied.
constexpr size_t kMinRendezvousBytes = 16 << 10;

using WrContext = QueuePair::WrContext;

}  // namespace

VerbsLane::VerbsLane(VerbsLink& link, CommonState& common, uint16_t index)
    : link_(link),
      common_(common),
      index_(index),
      outgoing_(rails::SlotsOfLane(common.shape, common.bonding.plan, index)),
      incoming_(rails::SlotsOfLane(common.shape, common.bonding.plan, index)) {
  zero_copy_ = this;
  receives_ = this;
  device_access_ = this;
}

VerbsLane::~VerbsLane() {
  for (uint64_t number = outgoing_.retired(); number < outgoing_.sent(); ++number) {
    FreeSendBuffer(outgoing_[number].buffer);
  }
  if (reserved_ != nullptr) {
    common_.send_pool.GiveBack(reserved_);
    common_.send_pool.CountReserved(-1);
  }
  for (uint64_t number = incoming_.released(); number < seen_end_; ++number) {
    if (incoming_[number].buffer != nullptr) link_.GiveBackReceived(incoming_[number].buffer);
  }
}

std::byte* VerbsLane::Reserve(size_t size) {
  HCCL_CHECK(size <= common_.shape.slot_bytes);
  if (!outgoing_.has_credit() || link_.broken()) return nullptr;
  reserved_small_ = sizeof(Header) + size <= kSmallMessageBytes;
  if (reserved_small_) return &outgoing_[outgoing_.sent()].small[sizeof(Header)];
  if (reserved_ == nullptr) {
    reserved_ = common_.send_pool.Take(/*may_pass_budget=*/buffers_in_flight_ == 0);
    if (reserved_ == nullptr) {
      if (const Status stuck = common_.send_pool.CanSend(); !stuck.ok()) link_.Break(stuck);
      return nullptr;
    }
    common_.send_pool.CountReserved(1);
  }
  return reserved_->body();
}

void VerbsLane::Commit(const Label& label, size_t size) { Enqueue(label, size, size, nullptr); }

bool VerbsLane::SavesCopy(std::span<const std::byte> buffer) {
  return buffer.size() >= kMinRendezvousBytes;
}

bool VerbsLane::PostSend(const Label& label, std::span<const std::byte> data) {
  if (!outgoing_.has_credit()) return false;
  RegionUse source_region;
  if (!data.empty()) source_region = common_.regions.Use(data, /*to_write=*/false);
  if (source_region != nullptr && !SavesCopy(data) && !source_region->on_device)
    source_region = nullptr;
  Reference reference;
  const std::span<const std::byte> body =
      source_region != nullptr ? link_.MakeReference(data.data(), source_region->pinned, reference)
                               : data;
  std::byte* room = Reserve(body.size());
  if (room == nullptr) return false;
  if (!body.empty()) std::memcpy(room, body.data(), body.size());
  Enqueue(label, data.size(), body.size(), std::move(source_region));
  return true;
}

void VerbsLane::Enqueue(const Label& label, size_t size, size_t body_bytes,
                        RegionUse source_region) {
  const Header header{
      {}, label, static_cast<uint32_t>(outgoing_.sent()), static_cast<uint32_t>(size)};
  Outgoing& entry = outgoing_.Push(/*zero_copy=*/source_region != nullptr);
  entry.message_bytes = static_cast<uint32_t>(sizeof header + body_bytes);
  entry.source_region = std::move(source_region);
  if (!reserved_small_) {
    entry.buffer = std::exchange(reserved_, nullptr);
    common_.send_pool.CountReserved(-1);
    ++buffers_in_flight_;
  }
  std::memcpy(reserved_small_ ? entry.small.data() : entry.buffer->message, &header, sizeof header);
  link_.ScheduleFlush();
}

const Frame* VerbsLane::Peek(PeekMode /*mode*/) {
  const Incoming* entry = incoming_.front();
  return entry != nullptr ? &entry->frame : nullptr;
}

void VerbsLane::Release() {
  Incoming& entry = incoming_[incoming_.released()];
  incoming_.Release();
  link_.GiveBackReceived(std::exchange(entry.buffer, nullptr));
  entry.posted_recv.reset();
  link_.ScheduleFlush();
  ResumeFetching();
}

void VerbsLane::PostRecv(int ahead, const Label& label, std::span<std::byte> destination) {
  Incoming& entry = incoming_[incoming_.released() + ahead];
  entry.posted_recv = {label, destination};
  if (entry.unfetched()) link_.ScheduleFlush();
}

// Copying lets the caller release the frame at once, be it in a slot or in an unexpected queue.
bool VerbsLane::Upload(const std::byte* data, std::span<std::byte> destination) {
  if (uploading_ >= common_.shape.slots) return false;
  RegionUse target = common_.regions.Use(destination, /*to_write=*/true);
  HCCL_CHECK(target != nullptr && destination.size() <= common_.shape.slot_bytes);
  Buffer* buffer = common_.send_pool.Take(/*may_pass_budget=*/uploading_ == 0);
  if (buffer == nullptr) return false;
  std::memcpy(buffer->body(), data, destination.size());
  ++uploading_;
  link_.loopback().Add({this, destination, std::move(target), buffer});
  return true;
}

void VerbsLane::OnUploaded() {
  --uploading_;
  ResumeFetching();
}

// A copied frame stays completed if its path fails. Any Poll retransmits it, and the path may have
// ended only because the peer received the frame and exited.
uint64_t VerbsLane::completed() {
  uint64_t number = outgoing_.retired();
  while (number < sent() && outgoing_[number].transmissions > 0 && !outgoing_[number].zero_copy) {
    ++number;
  }
  return number;
}

bool VerbsLane::Transmit() {
  if (!outgoing_.Dispatch(
          [this](uint64_t number, Outgoing& entry) { return Send(number, entry); })) {
    return false;
  }
  if ((incoming_.credits_owed() > 0 || incoming_.ack_is_urgent()) && !SendAck()) return false;
  if (loss_check_due_ != 0 && !SendLossCheck()) return false;
  int left = unfetched_;
  for (uint64_t number = incoming_.arrived(); left > 0; ++number) {
    Incoming& entry = incoming_[number];
    if (!entry.unfetched()) continue;
    --left;
    if ((entry.posted_recv || number < overdue_) && !Fetch(number, entry)) return false;
  }
  return true;
}

bool VerbsLane::Send(uint64_t number, Outgoing& entry) {
  QueuePair* queue_pair = link_.PathFor(entry.message_bytes);
  if (queue_pair == nullptr) return false;
  const Tag tag{index_, entry.zero_copy ? Body::kReference : Body::kBytes};
  const WrContext context{WrContext::Kind::kFrame, index_, number,
                          std::exchange(entry.buffer, nullptr)};
  const rails::Ack ack = incoming_.ack();
  std::memcpy(context.buffer != nullptr ? context.buffer->message : entry.small.data(), &ack,
              sizeof ack);
  if (context.buffer != nullptr) {
    queue_pair->SendBuffer(tag, entry.message_bytes, context);
  } else if (!queue_pair->SendSmall(tag, std::span(entry.small).first(entry.message_bytes), context,
                                    /*needed=*/true)) {
    return false;
  }
  incoming_.OnAckSent();
  return true;
}

bool VerbsLane::SendAck() {
  QueuePair* queue_pair = link_.PathFor(sizeof standalone_ack_);
  standalone_ack_ = incoming_.ack();
  if (queue_pair == nullptr ||
      !queue_pair->SendSmall({index_, Body::kAck}, std::as_bytes(std::span(&standalone_ack_, 1)),
                             {}, /*needed=*/incoming_.ack_is_urgent())) {
    return false;
  }
  incoming_.OnAckSent();
  return true;
}

bool VerbsLane::SendLossCheck() {
  QueuePair* queue_pair = link_.PathFor(sizeof loss_check_);
  loss_check_ = {incoming_.ack(), static_cast<uint32_t>(loss_check_due_)};
  if (queue_pair == nullptr || !queue_pair->SendSmall({index_, Body::kLossCheck},
                                                      std::as_bytes(std::span(&loss_check_, 1)), {},
                                                      /*needed=*/incoming_.ack_is_urgent())) {
    return false;
  }
  incoming_.OnAckSent();
  loss_check_due_ = 0;
  return true;
}

void VerbsLane::OnLossCheck(uint32_t frames) {
  acked_by_nic_ = std::max<int64_t>(acked_by_nic_, rails::Widen(frames, incoming_.arrived()));
}

bool VerbsLane::HasLostFrame() {
  const uint64_t end = std::min(acked_by_nic_, incoming_.released() + incoming_.size());
  for (uint64_t number = incoming_.arrived(); number < end; ++number) {
    if (incoming_[number].buffer == nullptr) return true;
  }
  return false;
}

bool VerbsLane::Fetch(uint64_t number, Incoming& entry) {
  QueuePair* queue_pair = link_.PathFor(entry.frame.size);
  if (queue_pair == nullptr) return false;
  std::span<std::byte> destination(entry.buffer->body(), entry.frame.size);
  const Pinned* pinned = entry.buffer->pinned;
  if (entry.posted_recv && entry.posted_recv->label == entry.frame.label &&
      entry.posted_recv->destination.size() == entry.frame.size) {
    entry.target = common_.regions.Use(entry.posted_recv->destination, /*to_write=*/true);
    entry.rail = static_cast<uint8_t>(link_.RailOf(*queue_pair));
    if (entry.target != nullptr && entry.target->on_device) {
      entry.frame.on_device = link_.loopback().WorksOn(entry.rail);
      if (!entry.frame.on_device) entry.target = nullptr;
    }
    if (entry.target != nullptr) {
      destination = entry.posted_recv->destination;
      pinned = &entry.target->pinned;
    }
  }
  queue_pair->Read(entry.source.address, entry.source.keys[link_.PeerRailOf(*queue_pair)],
                   destination, *pinned, {WrContext::Kind::kRead, index_, number});
  entry.frame.data = destination.data();
  entry.reading = true;
  --unfetched_;
  ++reading_;
  return true;
}

// A frame for a GPU that is read into a host buffer has to be uploaded afterwards. So fetching is
// put off while the reader is about to post more receives, which it can do without waiting for a
// peer.
void VerbsLane::FetchAll() {
  const Incoming& oldest = incoming_[incoming_.released()];
  const auto is_posted_on_device = [&] {
    if (!oldest.unfetched() || !oldest.posted_recv) return false;
    const RegionUse target =
        common_.regions.Use(oldest.posted_recv->destination, /*to_write=*/true);
    return target != nullptr && target->on_device;
  };
  fetching_put_off_ =
      uploading() || (oldest.buffer != nullptr && oldest.frame.on_device) || is_posted_on_device();
  if (fetching_put_off_) return;
  overdue_ = seen_end_;
  if (unfetched_ > 0) link_.ScheduleFlush();
}

void VerbsLane::ResumeFetching() {
  if (!fetching_put_off_) return;
  fetching_put_off_ = false;
  link_.ScheduleFetch();
}

Status VerbsLane::OnAck(rails::Ack ack) {
  HCCL_RETURN_IF_ERROR(outgoing_.OnAck(ack));
  outgoing_.Retire([this](uint64_t number, Outgoing& entry) {
    if (number >= outgoing_.acknowledged()) return false;
    FreeSendBuffer(entry.buffer);
    entry.source_region = nullptr;
    return true;
  });
  return OkStatus();
}

StatusOr<bool> VerbsLane::OnFrame(Body body, Buffer* buffer, size_t message_bytes) {
  using Disposition = rails::ReceiveWindow<Incoming>::Disposition;
  Header header;
  std::memcpy(&header, buffer->message, sizeof header);
  const bool zero_copy = body == Body::kReference;
  const size_t body_bytes = zero_copy ? link_.peer_reference_bytes() : header.size;
  if (message_bytes != sizeof header + body_bytes || header.size > common_.shape.slot_bytes) {
    return Error(hcclRemoteError, "the peer sent a malformed frame");
  }
  const auto [disposition, number] = incoming_.Classify(header.number);
  if (disposition == Disposition::kWithoutCredit) {
    return Error(hcclRemoteError, "the peer sent a frame without credit");
  }
  if (disposition == Disposition::kDuplicate || incoming_[number].buffer != nullptr) return false;
  Incoming& entry = incoming_[number];
  seen_end_ = std::max(seen_end_, number + 1);
  entry.buffer = buffer;
  entry.frame = {header.label, buffer->body(), header.size};
  entry.zero_copy = zero_copy;
  if (!zero_copy) {
    incoming_.MarkReceived(number);
    if (incoming_.sender_awaits_ack()) link_.ScheduleFlush();  // The frame has filled a gap.
    return true;
  }
  std::memcpy(&entry.source, buffer->body(), body_bytes);
  ++unfetched_;
  link_.ScheduleFetch();
  if (entry.posted_recv) link_.ScheduleFlush();
  return true;
}

void VerbsLane::OnSent(uint64_t number, Buffer* buffer, bool succeeded) {
  if (succeeded || number < outgoing_.retired() || link_.broken()) return FreeSendBuffer(buffer);
  outgoing_[number].buffer = buffer;
  outgoing_.Retransmit(number);
  link_.ScheduleFlush();
}

// The sender is acked only after the GPUDirect flush, so that a frame whose rail fails first can be
// read again.
void VerbsLane::OnRead(uint64_t number, bool succeeded) {
  Incoming& entry = incoming_[number];
  if (!succeeded || !entry.frame.on_device) return EndFetch(number, succeeded);
  if (entry.target == nullptr) return EndFetch(number, false);  // The link has broken.
  const std::span destination(const_cast<std::byte*>(entry.frame.data), entry.frame.size);
  link_.loopback().Add(
      {this, destination, std::move(entry.target), entry.buffer, number, entry.rail});
}

void VerbsLane::EndFetch(uint64_t number, bool succeeded) {
  Incoming& entry = incoming_[number];
  entry.reading = false;
  entry.target = nullptr;
  --reading_;
  if (succeeded) {
    bytes_read_ += entry.frame.size;
    incoming_.MarkReceived(number);
  } else {
    entry.frame.on_device = false;
    ++unfetched_;
    ++reread_;
    overdue_ = std::max(overdue_, number + 1);
  }
  link_.ScheduleFlush();
}

void VerbsLane::FreeSendBuffer(Buffer*& buffer) {
  if (buffer == nullptr) return;
  common_.send_pool.GiveBack(std::exchange(buffer, nullptr));
  --buffers_in_flight_;
}

void VerbsLane::Abandon() {
  for (uint64_t number = outgoing_.retired(); number < outgoing_.sent(); ++number) {
    FreeSendBuffer(outgoing_[number].buffer);
    outgoing_[number].source_region = nullptr;
  }
  for (uint64_t number = incoming_.released(); number < seen_end_; ++number) {
    incoming_[number].target = nullptr;
  }
}

}  // namespace hccl::verbs
