#include "transport/verbs/lane.h"

#include <algorithm>
#include <cstring>

#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

// A READ costs a further round trip, in which about this much could be copied.
constexpr size_t kDirectThreshold = 16 << 10;

using Errand = QueuePair::Errand;

}  // namespace

VerbsLane::VerbsLane(VerbsLink& link, Hub& hub, uint16_t index)
    : link_(link),
      hub_(hub),
      index_(index),
      outgoing_(rails::SlotsOfLane(hub.shape, hub.commons.plan, index)),
      incoming_(rails::SlotsOfLane(hub.shape, hub.commons.plan, index)) {
  direct_threshold_ = kDirectThreshold;
}

VerbsLane::~VerbsLane() {
  for (uint64_t number = outgoing_.retired(); number < outgoing_.sent(); ++number) {
    FreeSendBuffer(outgoing_[number].buffer);
  }
  if (reserved_ != nullptr) {
    hub_.send_pool.GiveBack(reserved_);
    hub_.send_pool.CountReserved(-1);
  }
  for (uint64_t number = incoming_.released(); number < heard_of_; ++number) {
    if (incoming_[number].buffer != nullptr) link_.GiveBackReceived(incoming_[number].buffer);
  }
}

std::byte* VerbsLane::Reserve(size_t size) {
  HCCL_CHECK(size <= hub_.shape.slot_bytes);
  if (!outgoing_.has_credit() || link_.broken()) return nullptr;
  reserved_small_ = sizeof(Header) + size <= kSmallMessageBytes;
  if (reserved_small_) return &outgoing_[outgoing_.sent()].small[sizeof(Header)];
  if (reserved_ == nullptr) {
    reserved_ = hub_.send_pool.Take(/*may_pass_budget=*/buffers_on_the_way_ == 0);
    if (reserved_ == nullptr) {
      if (const Status stuck = hub_.send_pool.CanSend(); !stuck.ok()) link_.Break(stuck);
      return nullptr;
    }
    hub_.send_pool.CountReserved(1);
  }
  return reserved_->body();
}

void VerbsLane::Commit(const Label& label, size_t size) { Enqueue(label, size, size, nullptr); }

bool VerbsLane::Lend(const Label& label, std::span<const std::byte> data) {
  if (!outgoing_.has_credit()) return false;
  RegionUse loan;
  if (!data.empty()) loan = hub_.regions.Use(data, /*to_write=*/false);
  if (loan != nullptr && data.size() < direct_threshold_ && !loan->on_device) loan = nullptr;
  Reference reference;
  const std::span<const std::byte> body =
      loan != nullptr ? link_.Refer(data.data(), loan->pinned, reference) : data;
  std::byte* room = Reserve(body.size());
  if (room == nullptr) return false;
  if (!body.empty()) std::memcpy(room, body.data(), body.size());
  Enqueue(label, data.size(), body.size(), std::move(loan));
  return true;
}

void VerbsLane::Enqueue(const Label& label, size_t size, size_t body_bytes, RegionUse loan) {
  const Header header{
      {}, label, static_cast<uint32_t>(outgoing_.sent()), static_cast<uint32_t>(size)};
  Outgoing& entry = outgoing_.Push(/*lent=*/loan != nullptr);
  entry.message_bytes = static_cast<uint32_t>(sizeof header + body_bytes);
  entry.loan = std::move(loan);
  if (!reserved_small_) {
    entry.buffer = std::exchange(reserved_, nullptr);
    hub_.send_pool.CountReserved(-1);
    ++buffers_on_the_way_;
  }
  std::memcpy(reserved_small_ ? entry.small.data() : entry.buffer->message, &header, sizeof header);
  link_.ScheduleFlush();
}

const Frame* VerbsLane::Peek() {
  const Incoming* entry = incoming_.front();
  return entry != nullptr ? &entry->frame : nullptr;
}

void VerbsLane::Release() {
  Incoming& entry = incoming_[incoming_.released()];
  incoming_.Release();
  link_.GiveBackReceived(std::exchange(entry.buffer, nullptr));
  entry.expectation.reset();
  link_.ScheduleFlush();
  ResumeFetching();
}

void VerbsLane::Expect(int ahead, const Label& label, std::span<std::byte> destination) {
  Incoming& entry = incoming_[incoming_.released() + ahead];
  entry.expectation = {label, destination};
  if (entry.unfetched()) link_.ScheduleFlush();
}

// The copy lets the frame go at once, whether it is in a slot or has been parked.
bool VerbsLane::Upload(const std::byte* data, std::span<std::byte> destination) {
  if (uploading_ >= hub_.shape.slots) return false;
  RegionUse target = hub_.regions.Use(destination, /*to_write=*/true);
  HCCL_CHECK(target != nullptr && destination.size() <= hub_.shape.slot_bytes);
  Buffer* buffer = hub_.send_pool.Take(/*may_pass_budget=*/uploading_ == 0);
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

// A copied frame stays settled if its path fails. Any Poll sends it again, and the path may have
// ended only because the peer has had the frame and left.
bool VerbsLane::SettledUpTo(uint64_t mark) {
  for (uint64_t number = outgoing_.retired(); number < mark; ++number) {
    if (outgoing_[number].sendings == 0 || outgoing_[number].lent) return false;
  }
  return true;
}

bool VerbsLane::Transmit() {
  if (!outgoing_.Dispatch(
          [this](uint64_t number, Outgoing& entry) { return Send(number, entry); })) {
    return false;
  }
  if ((incoming_.credits_owed() > 0 || incoming_.receipt_is_urgent()) && !SendReceipt())
    return false;
  if (audit_due_ != 0 && !SendAudit()) return false;
  int left = unfetched_;
  for (uint64_t number = incoming_.arrived(); left > 0; ++number) {
    Incoming& entry = incoming_[number];
    if (!entry.unfetched()) continue;
    --left;
    if ((entry.expectation || number < overdue_) && !Fetch(number, entry)) return false;
  }
  return true;
}

bool VerbsLane::Send(uint64_t number, Outgoing& entry) {
  QueuePair* queue_pair = link_.PathFor(entry.message_bytes);
  if (queue_pair == nullptr) return false;
  const Tag tag{index_, entry.lent ? Body::kReference : Body::kBytes};
  const Errand errand{Errand::Kind::kFrame, index_, number, std::exchange(entry.buffer, nullptr)};
  const rails::Receipt receipt = incoming_.receipt();
  std::memcpy(errand.buffer != nullptr ? errand.buffer->message : entry.small.data(), &receipt,
              sizeof receipt);
  if (errand.buffer != nullptr) {
    queue_pair->SendBuffer(tag, entry.message_bytes, errand);
  } else if (!queue_pair->SendSmall(tag, std::span(entry.small).first(entry.message_bytes), errand,
                                    /*needed=*/true)) {
    return false;
  }
  incoming_.OnReceiptSent();
  return true;
}

bool VerbsLane::SendReceipt() {
  QueuePair* queue_pair = link_.PathFor(sizeof lone_receipt_);
  lone_receipt_ = incoming_.receipt();
  if (queue_pair == nullptr ||
      !queue_pair->SendSmall({index_, Body::kReceipt}, std::as_bytes(std::span(&lone_receipt_, 1)),
                             {}, /*needed=*/incoming_.receipt_is_urgent())) {
    return false;
  }
  incoming_.OnReceiptSent();
  return true;
}

bool VerbsLane::SendAudit() {
  QueuePair* queue_pair = link_.PathFor(sizeof audit_);
  audit_ = {incoming_.receipt(), static_cast<uint32_t>(audit_due_)};
  if (queue_pair == nullptr ||
      !queue_pair->SendSmall({index_, Body::kAudit}, std::as_bytes(std::span(&audit_, 1)), {},
                             /*needed=*/incoming_.receipt_is_urgent())) {
    return false;
  }
  incoming_.OnReceiptSent();
  audit_due_ = 0;
  return true;
}

void VerbsLane::OnAudit(uint32_t frames) {
  audited_ = std::max<int64_t>(audited_, rails::Widen(frames, incoming_.arrived()));
}

bool VerbsLane::LacksAuditedFrame() {
  const uint64_t end = std::min(audited_, incoming_.released() + incoming_.size());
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
  if (entry.expectation && entry.expectation->label == entry.frame.label &&
      entry.expectation->destination.size() == entry.frame.size) {
    entry.target = hub_.regions.Use(entry.expectation->destination, /*to_write=*/true);
    entry.rail = static_cast<uint8_t>(link_.RailOf(*queue_pair));
    if (entry.target != nullptr && entry.target->on_device) {
      entry.frame.on_device = link_.loopback().WorksOn(entry.rail);
      if (!entry.frame.on_device) entry.target = nullptr;
    }
    if (entry.target != nullptr) {
      destination = entry.expectation->destination;
      pinned = &entry.target->pinned;
    }
  }
  queue_pair->Read(entry.source.address, entry.source.keys[link_.PeerRailOf(*queue_pair)],
                   destination, *pinned, {Errand::Kind::kRead, index_, number});
  entry.frame.data = destination.data();
  entry.reading = true;
  --unfetched_;
  ++reading_;
  return true;
}

// A frame for a GPU that is fetched into a slot has to be uploaded. So this waits while the reader
// is about to expect more, which then takes nothing of any peer.
void VerbsLane::FetchAll() {
  const Incoming& oldest = incoming_[incoming_.released()];
  const auto is_expected_on_device = [&] {
    if (!oldest.unfetched() || !oldest.expectation) return false;
    const RegionUse target = hub_.regions.Use(oldest.expectation->destination, /*to_write=*/true);
    return target != nullptr && target->on_device;
  };
  fetching_put_off_ = uploading() || (oldest.buffer != nullptr && oldest.frame.on_device) ||
                      is_expected_on_device();
  if (fetching_put_off_) return;
  overdue_ = heard_of_;
  if (unfetched_ > 0) link_.ScheduleFlush();
}

void VerbsLane::ResumeFetching() {
  if (!fetching_put_off_) return;
  fetching_put_off_ = false;
  link_.ScheduleFetch();
}

Status VerbsLane::OnReceipt(rails::Receipt receipt) {
  HCCL_RETURN_IF_ERROR(outgoing_.OnReceipt(receipt));
  outgoing_.Retire([this](uint64_t number, Outgoing& entry) {
    if (number >= outgoing_.acknowledged()) return false;
    FreeSendBuffer(entry.buffer);
    entry.loan = nullptr;
    return true;
  });
  return OkStatus();
}

StatusOr<bool> VerbsLane::OnFrame(Body body, Buffer* buffer, size_t message_bytes) {
  using Verdict = rails::ReceiveWindow<Incoming>::Verdict;
  Header header;
  std::memcpy(&header, buffer->message, sizeof header);
  const bool lent = body == Body::kReference;
  const size_t body_bytes = lent ? link_.peer_reference_bytes() : header.size;
  if (message_bytes != sizeof header + body_bytes || header.size > hub_.shape.slot_bytes) {
    return Error(hcclRemoteError, "the peer sent a malformed frame");
  }
  const auto [verdict, number] = incoming_.Judge(header.number);
  if (verdict == Verdict::kWithoutCredit) {
    return Error(hcclRemoteError, "the peer sent a frame without credit");
  }
  if (verdict == Verdict::kDuplicate || incoming_[number].buffer != nullptr) return false;
  Incoming& entry = incoming_[number];
  heard_of_ = std::max(heard_of_, number + 1);
  entry.buffer = buffer;
  entry.frame = {header.label, buffer->body(), header.size};
  entry.lent = lent;
  if (!lent) {
    incoming_.MarkWhole(number);
    if (incoming_.lender_waits()) link_.ScheduleFlush();  // It has filled a gap.
    return true;
  }
  std::memcpy(&entry.source, buffer->body(), body_bytes);
  ++unfetched_;
  link_.ScheduleFetch();
  if (entry.expectation) link_.ScheduleFlush();
  return true;
}

void VerbsLane::OnSent(uint64_t number, Buffer* buffer, bool succeeded) {
  if (succeeded || number < outgoing_.retired() || link_.broken()) return FreeSendBuffer(buffer);
  outgoing_[number].buffer = buffer;
  outgoing_.Recall(number);
  link_.ScheduleFlush();
}

// The lender is told only after the flush, so that a frame whose rail fails first can be read
// again.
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
    incoming_.MarkWhole(number);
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
  hub_.send_pool.GiveBack(std::exchange(buffer, nullptr));
  --buffers_on_the_way_;
}

void VerbsLane::Abandon() {
  for (uint64_t number = outgoing_.retired(); number < outgoing_.sent(); ++number) {
    FreeSendBuffer(outgoing_[number].buffer);
    outgoing_[number].loan = nullptr;
  }
  for (uint64_t number = incoming_.released(); number < heard_of_; ++number) {
    incoming_[number].target = nullptr;
  }
}

}  // namespace hccl::verbs
