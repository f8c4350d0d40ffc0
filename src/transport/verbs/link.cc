#include "transport/verbs/link.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "transport/verbs/transport.h"

namespace hccl::verbs {
namespace {

// Of looking at queue pairs that are being connected or drained.
constexpr std::chrono::milliseconds kTendingPeriod{2};

// An audit may overtake the completions of frames that came by another NIC, but not by this long.
constexpr std::chrono::seconds kLossWait{1};

std::string NamesOf(const std::vector<rails::Rail>& list) {
  return absl::StrJoin(
      list, ", ", [](std::string* text, const rails::Rail& rail) { *text += rail.name.data(); });
}

// Another path would fare no better with a request that names the wrong memory.
bool BlamesTheRequest(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_LOC_PROT_ERR ||
         status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_ACCESS_ERR;
}

}  // namespace

StatusOr<std::unique_ptr<Link>> VerbsLink::Open(VerbsTransport& transport, int peer, bool dialer,
                                                rails::Choice choice) {
  std::unique_ptr<VerbsLink> link(new VerbsLink(transport, peer, dialer, std::move(choice)));
  // If the peer has one rail too, there is nothing to find out, and the greetings make the path.
  if (link->devices_.size() == 1) {
    HCCL_RETURN_IF_ERROR(WithContext(link->CreatePath(0, 0), NamesOf(link->terms_.rails)));
    link->terms_.particulars = std::bit_cast<rails::Particulars>(link->paths_[0]->endpoint());
  }
  return link;
}

VerbsLink::VerbsLink(VerbsTransport& transport, int peer, bool dialer, rails::Choice choice)
    : transport_(transport),
      hub_(transport.hub()),
      devices_(std::move(choice.nics)),
      terms_{rails::ShapeInWords("verbs", hub_.shape, hub_.commons.plan),
             std::max(hub_.settings.ib_queue_pairs, 1),
             {},
             choice.rails},
      bond_(hub_.commons, *this, peer, dialer, std::move(choice.rails)) {
  for (int index = 0; index < hub_.shape.lanes; ++index) {
    lanes_.push_back(std::make_unique<VerbsLane>(*this, hub_, index));
  }
  transport_.Remember(*this);
}

VerbsLink::~VerbsLink() {
  uint64_t bytes_read = 0;
  for (const auto& lane : lanes_) bytes_read += lane->bytes_read();
  Log(LogLevel::kInfo, "a link on %s closes, having fetched %d bytes by RDMA READ",
      NamesOf(terms_.rails), bytes_read);
  Break(Error(hcclAborted, "the link was closed"));
  loopback_.Close();
  while (!draining_.empty()) {
    const rails::Clock::time_point now = rails::Clock::now();
    transport_.TakeEvents();
    DestroyDrained(now);
    if (!draining_.empty()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  lanes_.clear();
  transport_.Forget(*this);
}

Status VerbsLink::Accept(const Greeting& peer) {
  HCCL_ASSIGN_OR_RETURN(rails::Terms theirs, rails::Decode(peer, terms_.shape));
  if (theirs.rails.empty()) return Error(hcclRemoteError, "the peer's greeting names no port");
  const bool roce = terms_.rails[0].network != 0;
  if (!bond_.Meet(std::move(theirs.rails), std::max(theirs.streams, terms_.streams)).ok()) {
    return Error(hcclSystemError, "%s: this port is %s and the peer's is %s (see HCCL_IB_HCA)",
                 NamesOf(terms_.rails), roce ? "RoCE" : "InfiniBand", roce ? "InfiniBand" : "RoCE");
  }
  if (paths_.empty()) return OkStatus();
  const auto endpoint = std::bit_cast<Endpoint>(theirs.particulars);
  if (endpoint.queue_pair == 0) {
    paths_.clear();
    terms_.particulars = {};
    return OkStatus();
  }
  const Status connected = paths_[0]->Connect(endpoint);
  if (ResultOf(connected) == hcclRemoteError) return WithContext(connected, NamesOf(terms_.rails));
  bond_.AssumeFirstPath(/*irreplaceable=*/false);
  // Links are made in mid-job, so this may be an outage like any other.
  if (!connected.ok()) bond_.Fail(0, connected);
  return OkStatus();
}

Status VerbsLink::Start(Fd socket) {
  if (broken()) return health_;
  HCCL_RETURN_IF_ERROR(transport_.WatchSocket(socket, *this));
  bond_.Start(std::move(socket));
  return OkStatus();
}

Status VerbsLink::health() {
  if (broken()) return health_;
  transport_.TakeEvents();
  const rails::Clock::time_point now = rails::Clock::now();
  bond_.OnWaiting(now);
  LookForLoss(now);
  transport_.Flush();
  return health_;
}

void VerbsLink::LookForLoss(rails::Clock::time_point now) {
  const auto lacks_frame = [this] {
    return std::ranges::any_of(lanes_, [](const auto& lane) { return lane->LacksAuditedFrame(); });
  };
  if (lacks_frame()) transport_.TakeCompletions();
  if (!lacks_frame()) return lacking_since_.reset();
  if (!lacking_since_) lacking_since_ = now;
  if (now - *lacking_since_ < kLossWait) return;
  Break(Error(hcclRemoteError, "a NIC acknowledged data and failed before it had stored it"));
}

void VerbsLink::TendAudit() {
  confirming_ = !AllAcknowledged();
  if (confirming_) return;
  auditing_ = false;
  for (const auto& lane : lanes_) lane->StartAudit();
}

bool VerbsLink::Delivered() {
  transport_.Poll();
  const bool settled =
      std::all_of(lanes_.begin(), lanes_.end(), [](const auto& lane) { return lane->settled(); });
  if (broken()) return settled && delivered_at_break_;
  confirming_ = !AllAcknowledged();
  if (confirming_) {
    ScheduleFlush();
    transport_.Flush();
  }
  return settled && AllAcknowledged();
}

bool VerbsLink::AllAcknowledged() const {
  const auto delivered = [](const auto& each) { return each == nullptr || each->delivered(); };
  return std::all_of(paths_.begin(), paths_.end(), delivered) &&
         std::all_of(draining_.begin(), draining_.end(), delivered) &&
         std::none_of(lanes_.begin(), lanes_.end(),
                      [](const auto& lane) { return lane->has_unsent(); });
}

uint64_t VerbsLink::retries() const {
  uint64_t total = 0;
  for (const auto& lane : lanes_) total += lane->resent();
  return total;
}

void VerbsLink::ScheduleFlush() {
  if (!std::exchange(flush_scheduled_, true)) transport_.ScheduleFlush(*this);
}

void VerbsLink::ScheduleFetch() {
  if (!std::exchange(fetch_scheduled_, true)) transport_.ScheduleFetch(*this);
}

QueuePair* VerbsLink::PathFor(size_t bytes) {
  const int path = bond_.Choose(bytes);
  if (path == rails::Bond::kNoPath || !paths_[path]->has_room()) return nullptr;
  bond_.Charge(path, bytes);
  QueuePair* queue_pair = paths_[path].get();
  if (!queue_pair->has_batch()) batched_.push_back(queue_pair);
  return queue_pair;
}

std::span<const std::byte> VerbsLink::Refer(const std::byte* data, const Pinned& pinned,
                                            Reference& reference) const {
  reference.address = reinterpret_cast<uintptr_t>(data);
  for (size_t rail = 0; rail < devices_.size(); ++rail) {
    reference.keys[rail] = pinned.remote_key(devices_[rail]);
  }
  return std::as_bytes(std::span(&reference, 1)).first(Reference::BytesFor(devices_.size()));
}

void VerbsLink::GiveBackReceived(Buffer* buffer) {
  transport_.device(buffer->device).GiveBackReceived(buffer);
}

Device& VerbsLink::DeviceOn(int rail) const { return transport_.device(devices_[rail]); }

bool VerbsLink::Flush() {
  if (loopback_.busy()) loopback_.Transmit();
  if (broken()) return flush_scheduled_ = false;
  if (auditing_) [[unlikely]]
    TendAudit();
  waits_for_room_ = false;
  for (const auto& lane : lanes_) waits_for_room_ |= !lane->Transmit();
  // The buffer that it lacks may be freed by another link's completion.
  flush_scheduled_ = waits_for_room_ && hub_.send_pool.exhausted();
  const bool again = flush_scheduled_;
  for (size_t path = 0; confirming_ && path < paths_.size(); ++path) {
    QueuePair* each = paths_[path].get();
    if (each == nullptr || each->will_confirm() || !each->has_room()) continue;
    if (!each->has_batch()) batched_.push_back(each);
    each->Probe();
  }
  for (QueuePair* queue_pair : batched_) Post(*queue_pair);
  batched_.clear();
  return again;
}

void VerbsLink::Post(QueuePair& queue_pair) {
  if (const Status posted = queue_pair.Post(); !posted.ok()) OnQueuePairFailed(queue_pair, posted);
}

void VerbsLink::FetchAll() {
  fetch_scheduled_ = false;
  for (const auto& lane : lanes_) lane->FetchAll();
}

bool VerbsLink::awaits_completion() const {
  if (loopback_.busy()) return true;
  if (broken()) return false;
  const auto is_unproved = [this](const auto& each) {
    return each != nullptr && !each->quiet() && !bond_.IsUp(each->path());
  };
  return waits_for_room_ || confirming_ || std::any_of(paths_.begin(), paths_.end(), is_unproved) ||
         std::any_of(lanes_.begin(), lanes_.end(),
                     [](const auto& lane) { return lane->reading(); });
}

// Good frames are taken even after a break or a path's failure, as the sender counts on them.
void VerbsLink::OnReceived(QueuePair& queue_pair, const ibv_wc& completion, Buffer* buffer) {
  bool kept = false;
  if (completion.status != IBV_WC_SUCCESS) {
    OnFailure(queue_pair, completion);
  } else if (trusted_) {
    if (!queue_pair.halted() && !bond_.IsUp(queue_pair.path()) && !bond_.dialer()) {
      bond_.Up(queue_pair.path());
    }
    const StatusOr<bool> outcome = Dispatch(completion, buffer);
    trusted_ = outcome.ok();
    kept = trusted_ && *outcome;
    if (!trusted_) Break(outcome.status());
  }
  if (!kept) GiveBackReceived(buffer);
}

StatusOr<bool> VerbsLink::Dispatch(const ibv_wc& completion, Buffer* buffer) {
  const auto [index, body] = std::bit_cast<Tag>(completion.imm_data);
  if (completion.opcode != IBV_WC_RECV || (completion.wc_flags & IBV_WC_WITH_IMM) == 0 ||
      index >= lanes_.size()) {
    return Error(hcclRemoteError, "the peer sent a message that belongs to no lane");
  }
  if (body == Body::kProbe) return false;
  rails::Receipt receipt;
  if (body < Body::kBytes || body > Body::kAudit ||
      completion.byte_len < (body == Body::kAudit ? sizeof(Audit) : sizeof receipt)) {
    return Error(hcclRemoteError, "the peer sent a malformed message");
  }
  std::memcpy(&receipt, buffer->message, sizeof receipt);
  HCCL_RETURN_IF_ERROR(lanes_[index]->OnReceipt(receipt));
  if (body == Body::kAudit) {
    Audit audit{};
    std::memcpy(&audit, buffer->message, sizeof audit);
    lanes_[index]->OnAudit(audit.frames);
  }
  if (body == Body::kReceipt || body == Body::kAudit) return false;
  return lanes_[index]->OnFrame(body, buffer, completion.byte_len);
}

void VerbsLink::OnCompleted(QueuePair& queue_pair, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) OnFailure(queue_pair, completion);
  // A failure says nothing of the unsignalled requests before it, so all are made again.
  const bool succeeded = !queue_pair.halted();
  queue_pair.Complete(completion.wr_id, [&](const auto& errand) { Run(errand, succeeded); });
  if (queue_pair.path() == QueuePair::kLoopback) return;
  if (succeeded && !bond_.IsUp(queue_pair.path())) bond_.Up(queue_pair.path());
  if (confirming_ && AllAcknowledged()) confirming_ = false;
  if (waits_for_room_ || confirming_ || auditing_) ScheduleFlush();
}

void VerbsLink::Run(const QueuePair::Errand& errand, bool succeeded) {
  if (errand.kind == QueuePair::Errand::Kind::kLoopback) {
    return loopback_.OnDone(errand.number, succeeded);
  }
  VerbsLane& lane = *lanes_[errand.lane];
  if (errand.kind == QueuePair::Errand::Kind::kRead) return lane.OnRead(errand.number, succeeded);
  lane.OnSent(errand.number, errand.buffer, succeeded);
}

void VerbsLink::OnFailure(QueuePair& queue_pair, const ibv_wc& completion) {
  if (queue_pair.halted()) return;
  const Status cause = Error(hcclRemoteError, "%s, vendor code %#x",
                             hub_.library.wc_status_str(completion.status), completion.vendor_err);
  if (BlamesTheRequest(completion.status) && queue_pair.path() != QueuePair::kLoopback) {
    return Break(WithContext(cause, "RDMA failed"));
  }
  OnQueuePairFailed(queue_pair, cause);
}

void VerbsLink::OnQueuePairFailed(QueuePair& queue_pair, const Status& cause) {
  if (queue_pair.halted()) return;
  if (queue_pair.path() == QueuePair::kLoopback) return loopback_.OnFailure(queue_pair, cause);
  // Until the peer's greeting has come, the bond knows of no path.
  if (bond_.peer_rails().empty()) return Break(cause);
  bond_.Fail(queue_pair.path(), cause);
}

void VerbsLink::OnPortDown(const Device& device, const Status& cause) {
  const auto rail = std::find(devices_.begin(), devices_.end(), device.index());
  if (rail == devices_.end()) return;
  loopback_.FailRail(static_cast<int>(rail - devices_.begin()), cause);
  if (std::none_of(devices_.begin(), devices_.end(),
                   [this](int index) { return transport_.device(index).failure().ok(); })) {
    return Break(cause);
  }
  bond_.FailRail(static_cast<int>(rail - devices_.begin()), cause);
}

Status VerbsLink::CreatePath(int path, int rail) {
  Device& device = DeviceOn(rail);
  HCCL_RETURN_IF_ERROR(device.failure());
  // A first path on the only rail is tried even so, and then has the link's timeout to come up.
  const Status usable = Refresh(hub_.library, device.port());
  if (!bond_.peer_rails().empty()) HCCL_RETURN_IF_ERROR(usable);
  paths_.resize(std::max<size_t>(paths_.size(), path + 1));
  batched_.reserve(paths_.size());
  HCCL_ASSIGN_OR_RETURN(paths_[path], QueuePair::Create(device, *this, path));
  return OkStatus();
}

void VerbsLink::Dial(int path) {
  if (const Status made = CreatePath(path, bond_.PairOf(path).own); !made.ok()) {
    return bond_.Fail(path, made);
  }
  bond_.Tell(rails::Note::Kind::kOffer, path,
             std::bit_cast<rails::Particulars>(paths_[path]->endpoint()));
}

void VerbsLink::OnNote(const rails::Note& note) {
  if (note.kind == rails::Note::Kind::kOffer) {
    if (const Status made = CreatePath(note.path, bond_.PairOf(note.path).own); !made.ok()) {
      return bond_.Fail(note.path, made);
    }
  }
  paths_[note.path]->ConnectSoon(std::bit_cast<Endpoint>(note.particulars));
  hub_.commons.alarm.RingBy(rails::Clock::now());
}

// The dialer's probe proves the path to both: to it by completing, and to the answerer by arriving.
void VerbsLink::OnConnected(QueuePair& queue_pair) {
  const int path = queue_pair.path();
  if (bond_.dialer()) {
    bond_.AwaitProof(path);
    queue_pair.ProbeAtFullSize();
    Post(queue_pair);
  } else {
    bond_.Tell(rails::Note::Kind::kAnswer, path,
               std::bit_cast<rails::Particulars>(queue_pair.endpoint()));
  }
}

void VerbsLink::Probe(int path) {
  QueuePair& queue_pair = *paths_[path];
  if (!queue_pair.quiet() || !queue_pair.has_room()) return;
  queue_pair.Probe();
  Post(queue_pair);
}

void VerbsLink::Drop(int path) {
  if (path >= std::ssize(paths_) || paths_[path] == nullptr) return;
  if (paths_[path]->has_sent()) {
    for (const auto& lane : lanes_) lane->RepeatReceipt();
    auditing_ = true;
  }
  Retire(std::move(paths_[path]));
}

void VerbsLink::Retire(std::unique_ptr<QueuePair> queue_pair) {
  queue_pair->Halt();
  draining_.push_back(std::move(queue_pair));
  hub_.commons.alarm.RingBy(rails::Clock::now());
}

void VerbsLink::Tick(rails::Clock::time_point now) {
  bond_.Tick(now);
  bool tending = false;
  for (size_t path = 0; path < paths_.size(); ++path) {
    if (paths_[path] == nullptr) continue;
    QueuePair& queue_pair = *paths_[path];
    const std::optional<Status> outcome = queue_pair.PollConnection();
    tending |= queue_pair.connecting();
    if (outcome) outcome->ok() ? OnConnected(queue_pair) : OnQueuePairFailed(queue_pair, *outcome);
  }
  if (!draining_.empty()) DestroyDrained(now);
  if (loopback_.busy() || auditing_) ScheduleFlush();
  if (tending || !draining_.empty()) hub_.commons.alarm.RingBy(now + kTendingPeriod);
}

void VerbsLink::DestroyDrained(rails::Clock::time_point now) {
  transport_.TakeCompletions();
  for (size_t i = draining_.size(); i-- > 0;) {
    if (!draining_[i]->Drain(now)) continue;
    Device& device = draining_[i]->device();
    draining_[i]->CompleteAll([this](const auto& errand) { Run(errand, /*succeeded=*/false); });
    draining_.erase(draining_.begin() + static_cast<ptrdiff_t>(i));
    // A later queue pair may get the same number, and must not get this one's completions.
    transport_.TakeCompletions(device);
  }
}

void VerbsLink::Break(const Status& cause) {
  if (broken()) return;
  delivered_at_break_ = AllAcknowledged();
  health_ = WithContext(cause, NamesOf(terms_.rails));
  for (auto& queue_pair : paths_) {
    if (queue_pair == nullptr) continue;
    queue_pair->Halt();
    draining_.push_back(std::move(queue_pair));
  }
  hub_.commons.alarm.RingBy(rails::Clock::now());
  for (const auto& lane : lanes_) lane->Abandon();
  transport_.StopWatching(bond_.socket());
  bond_.Stop();
}

}  // namespace hccl::verbs
