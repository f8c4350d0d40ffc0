#include "transport/link_set.h"

#include <algorithm>

#include "transport/link_probe.h"
#include "transport/multiplexer.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// A shared lane that no run uses is looked at only this often, and only one peer's at a time.
constexpr size_t kPollsPerLook = 32;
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
  Status& unmade = unmade_[static_cast<size_t>(kind)];
  HCCL_RETURN_IF_ERROR(unmade);
  StatusOr<std::unique_ptr<Transport>> transport = choices_.make(kind);
  unmade = transport.status();
  if (unmade.ok()) Adopt(kind, *std::move(transport));
  return unmade;
}

Transport* LinkSet::Find(TransportKind kind) const {
  const auto found = std::ranges::find(carriers_, kind, &Carrier::kind);
  return found != carriers_.end() ? found->transport.get() : nullptr;
}

void LinkSet::Adopt(TransportKind kind, std::unique_ptr<Transport> transport) {
  carriers_.push_back({kind, std::move(transport)});
  has_network_ |= kind != TransportKind::kShm;
}

void LinkSet::Close() {
  std::fill(lanes_.begin(), lanes_.end(), nullptr);
  linked_.clear();
  multiplexing_.clear();
  for (Peer& peer : peers_) peer = {.wanted = true};
  carriers_.clear();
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

// Frames that no receive has asked for would fill the lane. Their sender might then never reach the
// message or the collective that this rank waits for.
bool LinkSet::ClearSharedLane(int peer) {
  return LinkLane(peer, kSharedLane)->Arrived() != nullptr && MultiplexerOf(peer)->ParkAll();
}

bool LinkSet::ClearSharedLanes() {
  bool parked = false;
  for (const int peer : linked_) parked |= ClearSharedLane(peer);
  return parked;
}

void LinkSet::CloseSharedLane(int peer, Lane& lane, bool sends, bool receives) {
  peers_[peer].multiplexer->Close(lane, sends, receives);
}

bool LinkSet::HasFrame(int peer, Route route) {
  if (route < kOwnLanes) {
    Lane* lane = LinkLane(peer, static_cast<int>(route));
    return lane != nullptr && lane->Arrived() != nullptr;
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
  for (int index = kCollectiveRoute; index < kOwnLanes; ++index) {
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
  for (const Carrier& carrier : carriers_) moved |= carrier.transport->Poll();
  for (Multiplexer* multiplexer : multiplexing_) moved |= multiplexer->Poll();
  if (++polls_ % kPollsPerLook == 0 && !linked_.empty()) [[unlikely]] {
    const int peer = linked_[polls_ / kPollsPerLook % linked_.size()];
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
  for (const Carrier& carrier : carriers_) {
    if (!carrier.transport->PrepareToSleep()) return false;
    watch(carrier.transport->wake_fd());
  }
  return !ClearSharedLanes() &&
         std::all_of(multiplexing_.begin(), multiplexing_.end(),
                     [](Multiplexer* each) { return each->PrepareToSleep(); });
}

StatusOr<Greeting> LinkSet::Open(int peer, TransportKind kind, bool dialer) {
  Discard(peer);
  HCCL_RETURN_IF_ERROR(Need(kind));
  HCCL_ASSIGN_OR_RETURN(peers_[peer].link, Find(kind)->OpenTo(peer, dialer));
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
      *link, link->lane(kCreditLane), shape_.slot_bytes, dialer, choices_.probe_patience());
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
  return std::all_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
    return !peer.started || peer.link->Delivered() || !peer.link->health().ok();
  });
}

Status LinkSet::Register(uint64_t id, std::span<std::byte> region) {
  for (const Carrier& carrier : carriers_) {
    MemoryRegistry* registry = carrier.transport->registry();
    Status status = registry != nullptr ? registry->Register(id, region) : OkStatus();
    if (status.ok()) continue;
    // Nobody would withdraw it from the others, which would go on using these pages once the
    // address holds new ones.
    Deregister(id).IgnoreError();
    return status;
  }
  return OkStatus();
}

Status LinkSet::RegisterOnDevice(uint64_t id, const DeviceRegion& region) {
  Transport* verbs = Find(TransportKind::kVerbs);
  if (verbs == nullptr) return Error(hcclInvalidUsage, "no link of this rank uses verbs");
  return verbs->registry()->RegisterOnDevice(id, region);
}

Status LinkSet::Deregister(uint64_t id) {
  for (const Carrier& carrier : carriers_) {
    MemoryRegistry* registry = carrier.transport->registry();
    if (registry != nullptr) HCCL_RETURN_IF_ERROR(registry->Deregister(id));
  }
  return OkStatus();
}

}  // namespace hccl
