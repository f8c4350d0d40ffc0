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

// Queue pairs that are being connected or drained are polled this often.
constexpr std::chrono::milliseconds kQueuePairPollPeriod{2};

// A LossCheck may overtake the completions of frames that came by another NIC, but not by this
// long.
constexpr std::chrono::seconds kLossWait{1};

std::string NamesOf(const std::vector<rails::Rail>& list) {
  return absl::StrJoin(
      list, ", ", [](std::string* text, const rails::Rail& rail) { *text += rail.name.data(); });
}

int QueuePairsPerRail(VerbsTransport& transport, const std::vector<int>& devices,
                      const std::vector<rails::Rail>& list) {
  if (const int chosen = transport.common().settings.ib_queue_pairs; chosen > 0) return chosen;
  int members = 1;
  for (size_t rail = 0; rail < list.size() && list[rail].standing == rails::Standing::kNear;
       ++rail) {
    members = std::max(members, transport.device(devices[rail]).port().bond_members);
  }
  return std::min(members, rails::kMostStreams);
}

// Another path would fare no better with a request that names the wrong memory.
bool IsRequestError(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_LOC_PROT_ERR ||
         status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_ACCESS_ERR;
}

}  // namespace

StatusOr<std::unique_ptr<Link>> VerbsLink::Open(VerbsTransport& transport, int peer, bool dialer,
                                                rails::Choice choice) {
  std::unique_ptr<VerbsLink> link(new VerbsLink(transport, peer, dialer, std::move(choice)));
  // If both ends have one rail, there is only one possible path, and the greetings set it up.
  if (link->devices_.size() == 1) {
    HCCL_RETURN_IF_ERROR(WithContext(link->CreatePath(0, 0), link->name_));
    link->params_.private_data = std::bit_cast<rails::PrivateData>(link->paths_[0]->endpoint());
  }
  return link;
}

VerbsLink::VerbsLink(VerbsTransport& transport, int peer, bool dialer, rails::Choice choice)
    : transport_(transport),
      common_(transport.common()),
      devices_(std::move(choice.nics)),
      name_(NamesOf(choice.rails)),
      params_{rails::DescribeShape("verbs", common_.shape, common_.bonding.plan),
              QueuePairsPerRail(transport, devices_, choice.rails),
              {},
              choice.rails},
      bond_(common_.bonding, *this, peer, dialer, std::move(choice.rails)) {
  for (int index = 0; index < common_.shape.lanes; ++index) {
    lanes_.push_back(std::make_unique<VerbsLane>(*this, common_, index));
  }
  failover_ = this;
  transport_.Remember(*this);
}

VerbsLink::~VerbsLink() {
  uint64_t bytes_read = 0;
  for (const auto& lane : lanes_) bytes_read += lane->bytes_read();
  Log(LogLevel::kInfo, "a link on %s closes, having fetched %d bytes by RDMA READ", name_,
      bytes_read);
  trusted_ = false;
  if (!broken()) Stop(absl::AbortedError(""));  // A status without text is not allocated.
  loopback_.Close();
  while (!draining_.empty()) {
    transport_.ReadDeviceEvents();
    DestroyDrained(rails::Clock::now(), /*only=*/this);
    if (!draining_.empty()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  lanes_.clear();
  transport_.Forget(*this);
}

Status VerbsLink::Accept(const Greeting& peer) {
  HCCL_ASSIGN_OR_RETURN(rails::LinkParams theirs, rails::Decode(peer, params_.shape));
  if (theirs.rails.empty()) return Error(hcclRemoteError, "the peer's greeting names no port");
  const bool roce = params_.rails[0].network != 0;
  if (!bond_.PairRails(std::move(theirs.rails), std::max(theirs.streams, params_.streams)).ok()) {
    return Error(hcclSystemError, "%s: this port is %s and the peer's is %s (see HCCL_IB_HCA)",
                 name_, roce ? "RoCE" : "InfiniBand", roce ? "InfiniBand" : "RoCE");
  }
  if (paths_.empty()) return OkStatus();
  const auto endpoint = std::bit_cast<Endpoint>(theirs.private_data);
  if (endpoint.queue_pair == 0) {
    paths_.clear();
    params_.private_data = {};
    return OkStatus();
  }
  const Status connected = paths_[0]->Connect(endpoint);
  if (ResultOf(connected) == hcclRemoteError) return WithContext(connected, name_);
  bond_.AssumeFirstPath(/*sole_path=*/false);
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
  CheckForLoss(now);
  transport_.Flush();
  return health_;
}

void VerbsLink::CheckForLoss(rails::Clock::time_point now) {
  const auto lacks_frame = [this] {
    return std::ranges::any_of(lanes_, [](const auto& lane) { return lane->HasLostFrame(); });
  };
  if (lacks_frame()) transport_.TakeCompletions();
  if (!lacks_frame()) return lacking_since_.reset();
  if (!lacking_since_) lacking_since_ = now;
  if (now - *lacking_since_ < kLossWait) return;
  Break(Error(hcclRemoteError, "a NIC acknowledged data and failed before it had stored it"));
}

void VerbsLink::AdvanceLossCheck() {
  confirming_ = !AllAcknowledged();
  if (confirming_) return;
  loss_check_pending_ = false;
  for (const auto& lane : lanes_) lane->StartLossCheck();
}

bool VerbsLink::Delivered() {
  transport_.Poll();
  const bool all_completed = std::all_of(lanes_.begin(), lanes_.end(),
                                         [](const auto& lane) { return lane->AllCompleted(); });
  if (broken()) return all_completed && delivered_at_break_;
  confirming_ = !AllAcknowledged();
  if (confirming_) {
    ScheduleFlush();
    transport_.Flush();
  }
  return all_completed && AllAcknowledged();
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

std::span<const std::byte> VerbsLink::MakeReference(const std::byte* data, const Pinned& pinned,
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
  if (loss_check_pending_) [[unlikely]]
    AdvanceLossCheck();
  waits_for_room_ = false;
  for (const auto& lane : lanes_) waits_for_room_ |= !lane->Transmit();
  // The buffer that it lacks may be freed by another link's completion.
  flush_scheduled_ = waits_for_room_ && common_.send_pool.exhausted();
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
  const int error = queue_pair.Post();
  if (error != 0) OnQueuePairFailed(queue_pair, SystemError("ibv_post_send", error));
}

void VerbsLink::FetchAll() {
  fetch_scheduled_ = false;
  for (const auto& lane : lanes_) lane->FetchAll();
}

bool VerbsLink::awaits_completion() const {
  if (loopback_.busy()) return true;
  if (broken()) return false;
  const auto is_probing = [this](const auto& each) {
    return each != nullptr && !each->quiet() && !bond_.IsUp(each->path());
  };
  return waits_for_room_ || confirming_ || std::any_of(paths_.begin(), paths_.end(), is_probing) ||
         std::any_of(lanes_.begin(), lanes_.end(),
                     [](const auto& lane) { return lane->reading(); });
}

// Valid frames are accepted even after a break or a path's failure, because the sender relies on
// that.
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
  rails::Ack ack;
  if (body < Body::kBytes || body > Body::kLossCheck ||
      completion.byte_len < (body == Body::kLossCheck ? sizeof(LossCheck) : sizeof ack)) {
    return Error(hcclRemoteError, "the peer sent a malformed message");
  }
  std::memcpy(&ack, buffer->message, sizeof ack);
  HCCL_RETURN_IF_ERROR(lanes_[index]->OnAck(ack));
  if (body == Body::kLossCheck) {
    LossCheck check{};
    std::memcpy(&check, buffer->message, sizeof check);
    lanes_[index]->OnLossCheck(check.frames);
  }
  if (body == Body::kAck || body == Body::kLossCheck) return false;
  return lanes_[index]->OnFrame(body, buffer, completion.byte_len);
}

void VerbsLink::OnCompleted(QueuePair& queue_pair, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) OnFailure(queue_pair, completion);
  // A failure says nothing of the unsignalled requests before it, so all are posted again.
  const bool succeeded = !queue_pair.halted();
  queue_pair.Complete(completion.wr_id,
                      [&](const auto& context) { OnWrCompleted(context, succeeded); });
  if (queue_pair.path() == QueuePair::kLoopback) return;
  if (succeeded && !bond_.IsUp(queue_pair.path())) bond_.Up(queue_pair.path());
  if (confirming_ && AllAcknowledged()) confirming_ = false;
  if (waits_for_room_ || confirming_ || loss_check_pending_) ScheduleFlush();
}

void VerbsLink::OnWrCompleted(const QueuePair::WrContext& context, bool succeeded) {
  if (context.kind == QueuePair::WrContext::Kind::kLoopback) {
    return loopback_.OnDone(context.number, succeeded);
  }
  VerbsLane& lane = *lanes_[context.lane];
  if (context.kind == QueuePair::WrContext::Kind::kRead)
    return lane.OnRead(context.number, succeeded);
  lane.OnSent(context.number, context.buffer, succeeded);
}

void VerbsLink::OnFailure(QueuePair& queue_pair, const ibv_wc& completion) {
  if (queue_pair.halted()) return;
  const Status cause =
      Error(hcclRemoteError, "%s, vendor code %#x",
            common_.library.wc_status_str(completion.status), completion.vendor_err);
  if (IsRequestError(completion.status) && queue_pair.path() != QueuePair::kLoopback) {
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
  // Before the peer's greeting, a port that is down is tried anyway, so that it has the link's
  // timeout to come up.
  const Status usable = Refresh(common_.library, device.port());
  if (!bond_.peer_rails().empty()) HCCL_RETURN_IF_ERROR(usable);
  paths_.resize(std::max<size_t>(paths_.size(), path + 1));
  batched_.reserve(paths_.size());
  HCCL_ASSIGN_OR_RETURN(paths_[path], CreateQueuePair(rail, path));
  return OkStatus();
}

StatusOr<std::unique_ptr<QueuePair>> VerbsLink::CreateQueuePair(int rail, int path) {
  // Retire must have room for every path and loopback, because the destructor calls it.
  draining_.reserve(draining_.size() + paths_.size() + rail_count());
  return QueuePair::Create(DeviceOn(rail), *this, path);
}

void VerbsLink::Dial(int path) {
  if (const Status made = CreatePath(path, bond_.PairOf(path).own); !made.ok()) {
    return bond_.Fail(path, made);
  }
  bond_.SendPathMessage(rails::PathMessage::Kind::kOffer, path,
                        std::bit_cast<rails::PrivateData>(paths_[path]->endpoint()));
}

void VerbsLink::OnPathMessage(const rails::PathMessage& message) {
  if (message.kind == rails::PathMessage::Kind::kOffer) {
    if (const Status made = CreatePath(message.path, bond_.PairOf(message.path).own); !made.ok()) {
      return bond_.Fail(message.path, made);
    }
  }
  paths_[message.path]->ConnectSoon(std::bit_cast<Endpoint>(message.private_data));
  common_.bonding.timer.FireBy(rails::Clock::now());
}

// The dialer's probe shows both ends that the path works: the dialer sees it complete, and the
// answerer sees it arrive.
void VerbsLink::OnConnected(QueuePair& queue_pair) {
  const int path = queue_pair.path();
  if (bond_.dialer()) {
    bond_.AwaitHandshake(path);
    queue_pair.ProbeAtFullSize();
    Post(queue_pair);
  } else {
    bond_.SendPathMessage(rails::PathMessage::Kind::kAnswer, path,
                          std::bit_cast<rails::PrivateData>(queue_pair.endpoint()));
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
    for (const auto& lane : lanes_) lane->RepeatAck();
    loss_check_pending_ = true;
  }
  Retire(std::move(paths_[path]));
}

void VerbsLink::Retire(std::unique_ptr<QueuePair> queue_pair) {
  queue_pair->Halt();
  draining_.push_back(std::move(queue_pair));
  common_.bonding.timer.FireBy(rails::Clock::now());
}

void VerbsLink::Tick(rails::Clock::time_point now) {
  bond_.Tick(now);
  bool connecting = false;
  for (size_t path = 0; path < paths_.size(); ++path) {
    if (paths_[path] == nullptr) continue;
    QueuePair& queue_pair = *paths_[path];
    const std::optional<Status> outcome = queue_pair.PollConnection();
    connecting |= queue_pair.connecting();
    if (outcome) outcome->ok() ? OnConnected(queue_pair) : OnQueuePairFailed(queue_pair, *outcome);
  }
  if (!draining_.empty()) DestroyDrained(now, /*only=*/nullptr);
  if (loopback_.busy() || loss_check_pending_) ScheduleFlush();
  if (connecting || !draining_.empty()) common_.bonding.timer.FireBy(now + kQueuePairPollPeriod);
}

void VerbsLink::DestroyDrained(rails::Clock::time_point now, const VerbsLink* only) {
  transport_.TakeCompletions(only);
  for (size_t i = draining_.size(); i-- > 0;) {
    if (!draining_[i]->Drain(now)) continue;
    Device& device = draining_[i]->device();
    draining_[i]->CompleteAll(
        [this](const auto& context) { OnWrCompleted(context, /*succeeded=*/false); });
    draining_.erase(draining_.begin() + static_cast<ptrdiff_t>(i));
    // A later queue pair may get the same number, and must not get this one's completions.
    transport_.TakeCompletions(device, only);
  }
}

void VerbsLink::Break(const Status& cause) {
  if (!broken()) Stop(WithContext(cause, name_));
}

void VerbsLink::Stop(Status health) {
  delivered_at_break_ = AllAcknowledged();
  health_ = std::move(health);
  for (auto& queue_pair : paths_) {
    if (queue_pair != nullptr) Retire(std::move(queue_pair));
  }
  for (const auto& lane : lanes_) lane->Abandon();
  transport_.StopWatching(bond_.socket());
  bond_.Stop();
}

}  // namespace hccl::verbs
