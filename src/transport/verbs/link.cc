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
                                                const rails::Choice& choice) {
  std::unique_ptr<VerbsLink> link(new VerbsLink(transport, peer, dialer, choice));
  // If both ends have one rail, there is only one possible path, and the greetings set it up.
  if (link->nics_.size() == 1) {
    HCCL_RETURN_IF_ERROR(WithContext(link->CreatePath(0, 0), link->name_));
    link->params_.private_data = std::bit_cast<rails::PrivateData>(link->paths_[0]->endpoint());
  }
  return link;
}

VerbsLink::VerbsLink(VerbsTransport& transport, int peer, bool dialer, const rails::Choice& choice)
    : NetworkLink(transport.common().network, peer, dialer, choice,
                  QueuePairsPerRail(transport, choice.nics, choice.rails), this),
      transport_(transport),
      common_(transport.common()) {
  name_ = NamesOf(choice.rails);
}

VerbsLink::~VerbsLink() {
  Log(LogLevel::kInfo, "a link on %s closes, having read %d bytes and written %d by RDMA", name_,
      bytes_read_, bytes_written_);
  Close();
  loopback_.Close();
  while (!draining_.empty()) {
    transport_.ReadDeviceEvents();
    DestroyDrained(rails::Clock::now(), /*only=*/this);
    if (!draining_.empty()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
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

Status VerbsLink::health() {
  if (!broken()) transport_.TakeEvents();
  Status health = NetworkLink::health();
  transport_.Flush();
  return health;
}

// A peer's last messages are taken before its close is reported.
void VerbsLink::OnPeerClosed(const Status& why) {
  transport_.TakeCompletions();
  Break(why);
}

bool VerbsLink::Delivered() {
  transport_.Poll();
  if (broken()) return AllCompleted() && delivered_at_break_;
  confirming_ = !AllAcknowledged();
  if (confirming_) Flush();
  return AllCompleted() && !confirming_;
}

bool VerbsLink::AllAcknowledged() {
  const auto delivered = [](const auto& each) { return each == nullptr || each->delivered(); };
  return std::ranges::all_of(paths_, delivered) && !HasUnsent();
}

Device& VerbsLink::DeviceOn(int rail) const { return transport_.device(nics_[rail]); }

network::Wire::Posted VerbsLink::Send(int path, const network::Header& header,
                                      std::span<const std::byte> body,
                                      const network::Request& request) {
  const bool needed = header.is_frame() || request.has_awaited_ack;
  const bool sent = paths_[path]->has_room() && paths_[path]->Send(header, body, needed);
  return sent ? Posted::kDone : Posted::kNoRoom;
}

bool VerbsLink::Read(int path, const network::Transfer& transfer, const network::Request& request) {
  if (!paths_[path]->has_room()) return false;
  const bool on_device = transfer.region != nullptr && transfer.region->on_device;
  paths_[path]->Read(transfer, {QueuePair::WrContext::Kind::kRequest, request,
                                on_device ? transfer.region : nullptr, &transfer.local.back()});
  bytes_read_ += transfer.local.size();
  return true;
}

// On a reliable connection, a SEND's completion comes after the bytes of all earlier WRITEs.
bool VerbsLink::Write(int path, const network::Transfer& transfer, const network::Header& header,
                      const network::Request& request) {
  QueuePair& queue_pair = *paths_[path];
  if (!queue_pair.has_room(2) ||
      !queue_pair.Send(header, {}, /*needed=*/true, &transfer, request)) {
    return false;
  }
  bytes_written_ += transfer.local.size();
  return true;
}

bool VerbsLink::FlushPaths() {
  if (loopback_.busy()) loopback_.Transmit();
  for (const auto& each : paths_) {
    if (each == nullptr) continue;
    if (confirming_ && !each->will_confirm() && each->has_room()) each->Probe();
    if (each->has_batch()) Post(*each);
  }
  return true;
}

void VerbsLink::Post(QueuePair& queue_pair) {
  const int error = queue_pair.Post();
  if (error != 0) OnQueuePairFailed(queue_pair, SystemError("ibv_post_send", error));
}

bool VerbsLink::WaitsOnSendQueue() {
  if (loopback_.busy()) return true;
  if (broken()) return false;
  const auto is_probing = [this](const auto& each) {
    return each != nullptr && !each->quiet() && !bond_.IsUp(each->path());
  };
  return flush_scheduled() || confirming_ || AwaitsCompletion() ||
         std::ranges::any_of(paths_, is_probing);
}

void VerbsLink::OnReceived(QueuePair& queue_pair, const ibv_wc& completion,
                           const std::byte* message) {
  if (completion.status != IBV_WC_SUCCESS) return OnFailure(queue_pair, completion);
  if (!queue_pair.halted() && !bond_.IsUp(queue_pair.path()) && !bond_.dialer()) {
    bond_.Up(queue_pair.path());
  }
  network::Header header;
  if (completion.byte_len < sizeof header) return;
  std::memcpy(&header, message, sizeof header);
  if (header.kind == kProbe) return;
  OnMessage(header, std::span(message, completion.byte_len).subspan(sizeof header));
}

void VerbsLink::OnSendQueueCompletion(QueuePair& queue_pair, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) OnFailure(queue_pair, completion);
  queue_pair.Complete(completion.wr_id,
                      [&](const auto& context) { OnWrCompleted(queue_pair, context); });
  if (queue_pair.path() == QueuePair::kLoopback) return;
  if (!queue_pair.halted() && !bond_.IsUp(queue_pair.path())) bond_.Up(queue_pair.path());
  if (confirming_ && AllAcknowledged()) confirming_ = false;
  if (confirming_) ScheduleFlush();
}

// A failure says nothing of the unsignalled requests before it, so all of them count as failed.
void VerbsLink::OnWrCompleted(const QueuePair& queue_pair, const QueuePair::WrContext& context) {
  const bool succeeded = !queue_pair.halted();
  if (context.kind == QueuePair::WrContext::Kind::kLoopback) {
    loopback_.OnDone(context.request.number, succeeded);
  } else if (succeeded && context.on_device != nullptr) {
    loopback_.FlushRead(context, bond_.PairOf(queue_pair.path()).own);
  } else {
    OnCompleted(context.request, succeeded);
  }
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
  const auto rail = std::find(nics_.begin(), nics_.end(), device.index());
  if (rail == nics_.end()) return;
  loopback_.FailRail(static_cast<int>(rail - nics_.begin()), cause);
  if (std::none_of(nics_.begin(), nics_.end(),
                   [this](int index) { return transport_.device(index).failure().ok(); })) {
    return Break(cause);
  }
  bond_.FailRail(static_cast<int>(rail - nics_.begin()), cause);
}

Status VerbsLink::CreatePath(int path, int rail) {
  Device& device = DeviceOn(rail);
  HCCL_RETURN_IF_ERROR(device.failure());
  // Before the peer's greeting, a port that is down is tried anyway, so that it has the link's
  // timeout to come up.
  const Status usable = Refresh(common_.library, device.port());
  if (!bond_.peer_rails().empty()) HCCL_RETURN_IF_ERROR(usable);
  paths_.resize(std::max<size_t>(paths_.size(), path + 1));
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
  context_.bonding.timer.FireBy(rails::Clock::now());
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

void VerbsLink::ClosePath(int path) {
  if (path < std::ssize(paths_) && paths_[path] != nullptr) Retire(std::move(paths_[path]));
}

void VerbsLink::Retire(std::unique_ptr<QueuePair> queue_pair) {
  queue_pair->Halt();
  draining_.push_back(std::move(queue_pair));
  context_.bonding.timer.FireBy(rails::Clock::now());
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
  if (loopback_.busy()) ScheduleFlush();
  if (connecting || !draining_.empty()) context_.bonding.timer.FireBy(now + kQueuePairPollPeriod);
}

void VerbsLink::DestroyDrained(rails::Clock::time_point now, const VerbsLink* only) {
  transport_.TakeCompletions(only);
  for (size_t i = draining_.size(); i-- > 0;) {
    if (!draining_[i]->Drain(now)) continue;
    Device& device = draining_[i]->device();
    draining_[i]->CompleteAll([&](const auto& context) { OnWrCompleted(*draining_[i], context); });
    draining_.erase(draining_.begin() + static_cast<ptrdiff_t>(i));
    // A later queue pair may get the same number, and must not get this one's completions.
    transport_.TakeCompletions(device, only);
  }
}

void VerbsLink::CloseAllPaths() {
  delivered_at_break_ = AllAcknowledged();
  for (int path = 0; path < std::ssize(paths_); ++path) ClosePath(path);
  ReleaseMemory();
}

}  // namespace hccl::verbs
