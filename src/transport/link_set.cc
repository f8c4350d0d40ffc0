#include "transport/link_set.h"

#include <algorithm>

#include "transport/link_probe.h"
#include "transport/multiplexer.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// A shared lane with no open route is checked only once in this many polls, one peer at a time.
constexpr size_t kPollsPerCheck = 32;
// Serve holds up the control thread, so it stops even if frames keep coming.
constexpr int kMostPollsToServe = 64;

Status Closed() { return Error(hcclAborted, "the communicator's links are closed"); }

}  // namespace

LinkSet::LinkSet(int rank, int ranks, const LinkShape& shape, std::function<void(int)> want)
    : rank_(rank),
      shape_(shape),
      want_(std::move(want)),
      transports_to_(ranks),
      lanes_(static_cast<size_t>(ranks) * shape.lanes),
      peers_(ranks) {
  HCCL_CHECK(shape.lanes == kLanesPerLink);
}

LinkSet::~LinkSet() = default;

Status LinkSet::Prepare(Choices choices) {
  choices_ = std::move(choices);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) transports_to_[peer].store(choices_.allowed(peer));
  }
  for (int i = 0; i < shape_.lanes; ++i) {
    HCCL_ASSIGN_OR_RETURN(self_lanes_.emplace_back(), MakeSelfLane(shape_));
    lanes_[rank_ * shape_.lanes + i] = self_lanes_.back().get();
  }
  linked_.push_back(rank_);
  return OkStatus();
}

Status LinkSet::Need(TransportKind kind) {
  if (Find(kind) != nullptr) return OkStatus();
  if (!choices_.make) return Closed();
  Status& make_error = make_errors_[static_cast<size_t>(kind)];
  HCCL_RETURN_IF_ERROR(make_error);
  StatusOr<std::unique_ptr<Transport>> transport = choices_.make(kind);
  make_error = transport.status();
  if (make_error.ok()) Adopt(kind, *std::move(transport));
  return make_error;
}

Transport* LinkSet::Find(TransportKind kind) const {
  const auto found = std::ranges::find(transports_, kind, &TransportEntry::kind);
  return found != transports_.end() ? found->transport.get() : nullptr;
}

void LinkSet::Adopt(TransportKind kind, std::unique_ptr<Transport> transport) {
  transports_.push_back({kind, std::move(transport)});
  has_network_ |= kind != TransportKind::kShm;
}

void LinkSet::Close() {
  std::fill(lanes_.begin(), lanes_.end(), nullptr);
  linked_.clear();
  multiplexing_.clear();
  for (Peer& peer : peers_) peer = {.wanted = true};
  transports_.clear();
  choices_ = {};
  self_lanes_.clear();
}

Multiplexer* LinkSet::MultiplexerOf(int peer) {
  std::unique_ptr<Multiplexer>& multiplexer = peers_[peer].multiplexer;
  if (multiplexer == nullptr && LinkLane(peer, kSharedLane) != nullptr) {
    multiplexer = std::make_unique<Multiplexer>(*LinkLane(peer, kSharedLane),
                                                *LinkLane(peer, kCreditLane), shape_.slots);
  }
  return multiplexer.get();
}

Lane* LinkSet::OpenSharedLane(int peer, Route route, bool sends, bool receives) {
  Multiplexer* multiplexer = MultiplexerOf(peer);
  if (multiplexer == nullptr) return nullptr;
  KeepServing(*multiplexer);
  return &multiplexer->Open(route, sends, receives);
}

void LinkSet::KeepServing(Multiplexer& multiplexer) {
  if (std::find(multiplexing_.begin(), multiplexing_.end(), &multiplexer) == multiplexing_.end()) {
    multiplexing_.push_back(&multiplexer);
  }
}

// Unexpected frames, for which no receive is posted, would fill the lane. Their sender might then
// never reach the message or the collective that this rank waits for.
bool LinkSet::ClearSharedLane(int peer) {
  return LinkLane(peer, kSharedLane)->Peek(PeekMode::kNoSystemCall) != nullptr &&
         MultiplexerOf(peer)->BufferAllUnexpected();
}

bool LinkSet::ClearSharedLanes() {
  bool buffered = false;
  for (const int peer : linked_) buffered |= ClearSharedLane(peer);
  return buffered;
}

void LinkSet::CloseSharedLane(int peer, Lane& lane, bool sends, bool receives) {
  peers_[peer].multiplexer->Close(lane, sends, receives);
}

bool LinkSet::HasFrame(int peer, Route route) {
  if (route < kDedicatedLanes) {
    Lane* lane = LinkLane(peer, static_cast<int>(route));
    return lane != nullptr && lane->Peek(PeekMode::kNoSystemCall) != nullptr;
  }
  Multiplexer* multiplexer = MultiplexerOf(peer);
  if (multiplexer == nullptr) return false;
  const bool found = multiplexer->HasFrame(route);
  if (multiplexer->in_use()) KeepServing(*multiplexer);
  return found;
}

std::vector<Label> LinkSet::UnreadCollectives(int peer) {
  std::vector<Label> labels = MultiplexerOf(peer)->Unread();
  std::erase_if(labels, [](const Label& label) { return !IsOfCollective(label.route); });
  for (Label& label : labels)
    label.route = IsCaptured(label.route) ? WithoutChannel(label.route) : 0;
  for (int index = kCollectiveRoute; index < kDedicatedLanes; ++index) {
    if (const Frame* frame = LinkLane(peer, index)->Peek()) labels.push_back(frame->label);
  }
  return labels;
}

void LinkSet::FlushMultiplexers() {
  for (Multiplexer* multiplexer : multiplexing_) multiplexer->Flush();
  std::erase_if(multiplexing_, [](const Multiplexer* each) { return !each->in_use(); });
}

void LinkSet::Want(int peer) {
  if (peer != rank_ && !peers_[peer].started && !std::exchange(peers_[peer].wanted, true))
    want_(peer);
}

bool LinkSet::Poll() {
  bool moved = false;
  for (const TransportEntry& entry : transports_) moved |= entry.transport->Poll();
  for (Multiplexer* multiplexer : multiplexing_) moved |= multiplexer->Poll();
  if (++polls_ % kPollsPerCheck == 0 && !linked_.empty()) [[unlikely]] {
    const int peer = linked_[polls_ / kPollsPerCheck % linked_.size()];
    const Multiplexer* multiplexer = peers_[peer].multiplexer.get();
    if (multiplexer == nullptr || !multiplexer->in_use()) moved |= ClearSharedLane(peer);
  }
  return moved;
}

void LinkSet::Serve() {
  for (int polls = 0; polls < kMostPollsToServe && (Poll() || ClearSharedLanes()); ++polls) Flush();
  Flush();
}

bool LinkSet::PrepareToSleep(absl::FunctionRef<void(int)> watch) {
  for (const TransportEntry& entry : transports_) {
    if (!entry.transport->PrepareToSleep()) return false;
    watch(entry.transport->wake_fd());
  }
  return !ClearSharedLanes() &&
         std::all_of(multiplexing_.begin(), multiplexing_.end(),
                     [](Multiplexer* each) { return each->PrepareToSleep(); });
}

StatusOr<Greeting> LinkSet::Open(int peer, TransportKind kind, bool dialer) {
  Discard(peer);
  HCCL_RETURN_IF_ERROR(Need(kind));
  HCCL_ASSIGN_OR_RETURN(peers_[peer].link, Find(kind)->Open(peer, dialer));
  peers_[peer].kind = kind;
  peers_[peer].broken = OkStatus();
  return peers_[peer].link->greeting();
}

StatusOr<Greeting> LinkSet::Accept(int peer, const Greeting& greeting) {
  Link* link = peers_[peer].link.get();
  if (link == nullptr) return Closed();
  HCCL_RETURN_IF_ERROR(link->Accept(greeting));
  return link->greeting();
}

Status LinkSet::Start(int peer, Fd socket) {
  Link* link = peers_[peer].link.get();
  if (link == nullptr) return Closed();
  HCCL_RETURN_IF_ERROR(link->Start(std::move(socket)));
  Publish(peer);
  return OkStatus();
}

Status LinkSet::StartProbe(int peer, Fd socket, bool dialer) {
  Link* link = peers_[peer].link.get();
  if (link == nullptr) return Closed();
  peers_[peer].probe = std::make_unique<LinkProbe>(
      *link, link->lane(kCreditLane), shape_.slot_bytes, dialer, choices_.probe_timeout());
  return link->Start(std::move(socket));
}

StatusOr<bool> LinkSet::AdvanceProbe(int peer) {
  if (peers_[peer].probe == nullptr) return Closed();
  HCCL_ASSIGN_OR_RETURN(const bool passed, peers_[peer].probe->Advance());
  if (passed) Publish(peer);
  return passed;
}

void LinkSet::Publish(int peer) {
  Peer& entry = peers_[peer];
  linked_.push_back(peer);
  entry.probe.reset();
  entry.started = true;
  if (entry.kind == TransportKind::kShm) ++shm_links_;
  transports_to_[peer].store(Bit(entry.kind));
  for (int i = 0; i < shape_.lanes; ++i) lanes_[peer * shape_.lanes + i] = &entry.link->lane(i);
}

void LinkSet::Discard(int peer) {
  HCCL_CHECK(!peers_[peer].started);
  peers_[peer].probe.reset();
  peers_[peer].link.reset();
}

Status LinkSet::Health(int peer) {
  return peers_[peer].started ? peers_[peer].link->health() : peers_[peer].broken;
}

bool LinkSet::Delivered() {
  Poll();
  Flush();
  // Every link is asked, because asking may start the wait for its peer's answer.
  return std::ranges::count_if(peers_, [](const Peer& peer) {
           return peer.started && !peer.link->Delivered() && peer.link->health().ok();
         }) == 0;
}

Status LinkSet::Register(uint64_t id, std::span<std::byte> region) {
  for (const TransportEntry& entry : transports_) {
    MemoryRegistry* registry = entry.transport->registry();
    Status status = registry != nullptr ? registry->Register(id, region) : OkStatus();
    if (status.ok()) continue;
    // Undo the registration on the other transports. The caller will not, and they would go on
    // using these pages after the address is mapped to new ones.
    Deregister(id).IgnoreError();
    return status;
  }
  return OkStatus();
}

Status LinkSet::RegisterOnDevice(uint64_t id, const DeviceRegion& region) {
  for (const TransportEntry& entry : transports_) {
    const MemoryRegistry* registry = entry.transport->registry();
    if (registry == nullptr || registry->device_registry() == nullptr) continue;
    return registry->device_registry()->RegisterOnDevice(id, region);
  }
  return Error(hcclInvalidUsage, "no link of this rank uses verbs, which GPUDirect RDMA needs");
}

Status LinkSet::Deregister(uint64_t id) {
  for (const TransportEntry& entry : transports_) {
    MemoryRegistry* registry = entry.transport->registry();
    if (registry != nullptr) HCCL_RETURN_IF_ERROR(registry->Deregister(id));
  }
  return OkStatus();
}

}  // namespace hccl
