#include "transport/network/link.h"

#include <algorithm>
#include <cstring>

namespace hccl::network {
namespace {

// Even an idle rank polls within this time. So buffers that are out for longer are with a peer that
// has stopped, which must not hold up the others.
constexpr std::chrono::milliseconds kWaitBeforeGrowing{250};

// A link with one socket needs a rail only to name it in messages.
std::vector<rails::Rail> OrNamed(std::vector<rails::Rail> list, absl::string_view name) {
  if (list.empty()) name.copy(list.emplace_back().name.data(), name.size());
  return list;
}

}  // namespace

NetworkLink::NetworkLink(Context& context, int peer, bool dialer, rails::Choice choice, int streams,
                         DeviceAccess* device_access)
    : context_(context),
      nics_(std::move(choice.nics)),
      params_{rails::DescribeShape(context.traits.name, context.shape, context.bonding.plan),
              streams,
              {},
              choice.rails},
      bond_(context.bonding, *this, peer, dialer,
            OrNamed(std::move(choice.rails), context.traits.name)),
      // Only a wire that writes consults the threshold, so the others need not time any copies.
      threshold_(context.traits.can_write ? ZeroCopyThreshold::CopiedBytesPerNs() : 0,
                 context.shape.slot_bytes * context.shape.slots / 2) {
  for (int index = 0; index < context.shape.lanes; ++index) {
    lanes_.emplace_back(*this, index,
                        rails::SlotsOfLane(context.shape, context.bonding.plan, index),
                        device_access);
  }
  failover_ = this;
  context_.Add(*this);
}

Status NetworkLink::Start(Fd socket) {
  if (broken()) return health_;
  if (socket.valid()) HCCL_RETURN_IF_ERROR(context_.Watch(socket.get(), this));
  context_.GrowPools();
  started_ = true;
  bond_.Start(std::move(socket));
  ScheduleFlush();
  return OkStatus();
}

Status NetworkLink::health() {
  if (started_ && !broken()) bond_.OnWaiting(rails::Clock::now());
  return health_;
}

bool NetworkLink::OnEvents(uint32_t /*events*/) {
  bond_.OnSocketReadable();
  return true;
}

void NetworkLink::Break(const Status& cause) {
  if (!broken()) Stop(name_.empty() ? cause : WithContext(cause, name_));
}

void NetworkLink::Stop(Status health) {
  if (broken()) return;
  health_ = std::move(health);
  broken_at_ = rails::Clock::now();
  context_.epoll.Unwatch(bond_.socket().get());
  // The peer takes the side channel's end to mean that this end's memory is out of its reach.
  CloseAllPaths();
  bond_.Stop();
}

void NetworkLink::Close() {
  trusted_ = false;
  Stop(absl::AbortedError(""));  // A status without text is not allocated.
}

void NetworkLink::Drop(int path) {
  ClosePath(path);
  for (NetworkLane& lane : lanes_) {
    lane.sender().OnPathClosed(path);
    lane.receiver().OnPathClosed();
  }
  threshold_.OnPingLost();
  ScheduleFlush();
}

void NetworkLink::ReleaseMemory() {
  for (NetworkLane& lane : lanes_) {
    lane.sender().ReleaseMemory();
    lane.receiver().ReleaseMemory();
  }
}

bool NetworkLink::Flush() {
  bool all = true;
  if (started_ && !broken()) {
    if (ping_is_due_ || pong_is_due_) [[unlikely]]
      all = SendPings();
    for (NetworkLane& lane : lanes_) all &= lane.Transmit();
  }
  return FlushPaths() && (all || broken());
}

// A link that is scheduled again meanwhile is added to the list again.
bool NetworkLink::FlushScheduled() {
  flush_scheduled_ = false;
  return !Flush() && !std::exchange(flush_scheduled_, true);
}

void NetworkLink::FetchOverdue() {
  fetch_scheduled_ = false;
  for (NetworkLane& lane : lanes_) lane.receiver().FetchOverdue();
}

void NetworkLink::OnMessage(const Header& header, std::span<const std::byte> body) {
  PartialFrame partial;
  Receive(header, body, header.kind == Kind::kBytes ? &partial : nullptr);
  if (partial.unfilled.empty()) return;
  std::ranges::copy(body, partial.unfilled.begin());
  partial.Fill(body.size());
}

void NetworkLink::OnHeader(const Header& header, PartialFrame& partial) {
  Receive(header, {}, header.kind == Kind::kBytes ? &partial : nullptr);
}

void NetworkLink::Receive(const Header& header, std::span<const std::byte> body,
                          PartialFrame* partial) {
  if (!trusted_) return;
  if (const Status status = Dispatch(header, body, partial); !status.ok()) [[unlikely]] {
    trusted_ = false;
    Break(Error(hcclRemoteError, "the peer broke the protocol: it sent %s", status.message()));
  }
}

Status NetworkLink::Dispatch(const Header& header, std::span<const std::byte> body,
                             PartialFrame* partial) {
  const WireTraits& traits = context_.traits;
  const bool is_offer = header.kind == Kind::kAdvertisement || header.kind == Kind::kGrant;
  const bool is_written = header.kind == Kind::kWritten || header.kind == Kind::kWrittenToGrant;
  const bool has_reference = is_offer || header.kind == Kind::kReference;
  if (header.kind < Kind::kBytes || header.kind >= Kind::kFirstOfWire ||
      ((is_offer || is_written) && !traits.can_write)) {
    return Error(hcclRemoteError, "a message of unknown kind %#x", static_cast<int>(header.kind));
  }
  if (header.lane >= lanes_.size()) {
    return Error(hcclRemoteError, "a message for lane %d, with only %d lanes", header.lane,
                 lanes_.size());
  }
  if (header.size > context_.shape.slot_bytes) {
    return Error(hcclRemoteError, "a frame of %d bytes, over the limit of %d", header.size,
                 context_.shape.slot_bytes);
  }
  const size_t body_bytes = has_reference ? Reference::BytesFor(bond_.peer_rails().size())
                            : partial != nullptr && !traits.is_stream ? header.size
                                                                      : 0;
  if (body.size() != body_bytes) return Error(hcclRemoteError, "a malformed message");

  NetworkLane& lane = lanes_[header.lane];
  HCCL_RETURN_IF_ERROR(lane.sender().OnAck(header.ack));
  Reference reference;
  if (has_reference) std::memcpy(&reference, body.data(), body.size());
  if (header.is_frame()) {
    if (header.written_on.generation != 0) [[unlikely]]
      bond_.OnGivenUp(header.written_on.index, header.written_on.generation);
    return lane.receiver().OnFrame(header, partial, has_reference ? &reference : nullptr);
  }
  if (is_offer) lane.sender().OnOffer(header, reference);
  if (header.kind == Kind::kAckRequest) lane.receiver().OnAckRequest(header.number);
  if (header.kind == Kind::kPong) threshold_.OnPong(NowNs());
  if (header.kind == Kind::kPing) {
    pong_is_due_ = true;
    ScheduleFlush();
  }
  return OkStatus();
}

// Where a copy has to be read by the peer too, it takes the same round trips, and saves nothing.
bool NetworkLink::BeatsCopying(uint64_t block_bytes) {
  // A stream copies the last frames in the end, so a block of less than one frame saves nothing.
  if (context_.traits.is_stream) return block_bytes >= context_.shape.slot_bytes;
  if (!context_.traits.can_write) return true;
  if (threshold_.WantsPing()) {
    ping_is_due_ = true;
    ScheduleFlush();
  }
  return block_bytes >= threshold_.bytes();
}

bool NetworkLink::SendPings() {
  if (pong_is_due_) pong_is_due_ = !lanes_.front().Send({.kind = Kind::kPong});
  if (ping_is_due_) {
    threshold_.OnPingSent(NowNs());
    ping_is_due_ = !lanes_.front().Send({.kind = Kind::kPing});
  }
  return !ping_is_due_ && !pong_is_due_;
}

int64_t NetworkLink::NowNs() const {
  const auto& simulated = context_.bonding.plan.simulated_ns;
  return simulated ? simulated()
                   : std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch())
                         .count();
}

std::span<const std::byte> NetworkLink::MakeReference(const std::byte* data,
                                                      const Registration& registration,
                                                      Reference& reference) const {
  reference.address = reinterpret_cast<uintptr_t>(data) - registration.origin;
  for (size_t rail = 0; rail < nics_.size(); ++rail) {
    reference.keys[rail] = registration.nics[nics_[rail]].remote_key;
  }
  return std::as_bytes(std::span(&reference, 1)).first(Reference::BytesFor(nics_.size()));
}

Transfer NetworkLink::TransferOn(int path, std::span<std::byte> local,
                                 const Registration& registration, const Reference& remote) const {
  const rails::Pair pair = bond_.PairOf(path);
  return {local, registration.nics[nics_[pair.own]].local_key, remote.address,
          remote.keys[pair.peer]};
}

Buffer NetworkLink::TakeBuffer(BufferPool& pool) {
  Buffer buffer = pool.TakeOrGrow();
  if (buffer == nullptr) Break(pool.refusal());
  return buffer;
}

Buffer NetworkLink::AwaitBuffer(BufferPool& pool) {
  if (pool.available() > 0) return pool.Take();
  const rails::Clock::time_point now = rails::Clock::now();
  if (!pool.empty_since) pool.empty_since = now;
  const bool may_grow = now >= *pool.empty_since + kWaitBeforeGrowing;
  if (may_grow && pool.Grow()) return pool.Take();
  const auto due =
      *pool.empty_since + (may_grow ? context_.bonding.link_timeout : kWaitBeforeGrowing);
  now < due ? context_.bonding.timer.FireBy(due) : Break(pool.refusal());
  return nullptr;
}

uint64_t NetworkLink::retries() const {
  uint64_t total = 0;
  for (const NetworkLane& lane : lanes_) total += lane.retries();
  return total;
}

bool NetworkLink::HasUnsent() {
  return std::ranges::any_of(lanes_, [](NetworkLane& lane) {
    return lane.sender().has_unsent() || lane.receiver().ack_is_awaited();
  });
}

uint64_t NetworkLink::UnsentFrames() {
  uint64_t total = 0;
  for (NetworkLane& lane : lanes_) total += lane.sender().unsent();
  return total;
}

bool NetworkLink::AllCompleted() { return std::ranges::all_of(lanes_, &NetworkLane::AllCompleted); }

bool NetworkLink::AwaitsCompletion() {
  return std::ranges::any_of(lanes_, [](NetworkLane& lane) {
    return lane.sender().awaits_completion() || lane.receiver().is_reading();
  });
}

bool NetworkLink::ExposesUserMemory() {
  return std::ranges::any_of(lanes_, [](NetworkLane& lane) {
    return lane.sender().exposes_user_memory() || lane.receiver().exposes_user_memory();
  });
}

bool NetworkLink::Confirm() {
  bool all = true;
  for (NetworkLane& lane : lanes_) all &= lane.Confirm();
  return all;
}

}  // namespace hccl::network
