#include "transport/ofi/transport.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "base/log.h"
#include "base/parse.h"
#include "transport/ofi/link.h"
#include "transport/transports.h"

namespace hccl::ofi {
namespace {

// What the epoll set reports besides links.
constexpr uint64_t kNoLink = 0;

// Unexpected messages, which find no posted receive, wait in the provider at the cost of a copy.
constexpr size_t kMostReceives = 128;

// Reads and connections that were interrupted end at once. This only bounds the loop.
constexpr std::chrono::seconds kLongestWaitToClose{1};

// Timed polls back off exponentially, up to 13 ms.
constexpr std::chrono::microseconds kFirstPollDelay{100};
constexpr int kPollDelayDoublings = 7;

}  // namespace

StatusOr<std::unique_ptr<Transport>> OfiTransport::Make(const Library& library,
                                                        const LinkShape& shape,
                                                        const Settings& settings,
                                                        const ProviderFilter& filter) {
  HCCL_ASSIGN_OR_RETURN(Info info, ChooseProvider(library, settings, filter));
  const std::string name = Describe(*info);
  if (info->ep_attr->max_msg_size < std::max(kLargestMessage, shape.slot_bytes)) {
    return Error(hcclSystemError, "%s carries messages of %s at most, and frames have up to %s",
                 name, FormatBytes(info->ep_attr->max_msg_size), FormatBytes(shape.slot_bytes));
  }
  StatusOr<std::unique_ptr<Endpoint>> endpoint = Endpoint::Open(library, std::move(info));
  if (!endpoint.ok()) return WithContext(endpoint.status(), name);
  std::unique_ptr<OfiTransport> transport(new OfiTransport(*std::move(endpoint), shape, settings));
  HCCL_RETURN_IF_ERROR(WithContext(transport->Start(), name));
  transport->PostReceives();
  HCCL_RETURN_IF_ERROR(transport->failure_);
  Log(LogLevel::kInfo, "ofi uses %s", name);
  return transport;
}

OfiTransport::OfiTransport(std::unique_ptr<Endpoint> endpoint, const LinkShape& shape,
                           const Settings& settings)
    : endpoint_(std::move(endpoint)),
      name_(Describe(endpoint_->info())),
      revoked_(
          Error(hcclAborted, "%s: another link was closed in the middle of a transfer", name_)),
      shape_(shape),
      link_timeout_(settings.link_timeout),
      regions_(*endpoint_),
      receive_buffers_(*endpoint_, kLargestBody, FI_RECV),
      control_messages_(*endpoint_, sizeof(Reference), FI_SEND),
      messages_(*endpoint_, kLargestBody, FI_SEND),
      staged_frames_(*endpoint_, shape.slot_bytes, FI_SEND | FI_REMOTE_READ),
      fetched_frames_(*endpoint_, shape.slot_bytes, FI_READ),
      receives_wanted_(std::min(kMostReceives, endpoint_->info().rx_attr->size)) {}

Status OfiTransport::Start() {
  HCCL_RETURN_IF_ERROR(epoll_.Open());
  HCCL_RETURN_IF_ERROR(timer_.Open());
  HCCL_RETURN_IF_ERROR(Watch(timer_.fd(), kNoLink));
  if (endpoint_->wait_fd() >= 0) HCCL_RETURN_IF_ERROR(Watch(endpoint_->wait_fd(), kNoLink));
  // Where little memory may be pinned, each pool gets some before the receives take the rest.
  for (BufferPool* pool :
       {&control_messages_, &messages_, &staged_frames_, &fetched_frames_, &receive_buffers_}) {
    Buffer* buffer = pool->Take();
    if (buffer == nullptr) return pool->refusal();
    buffer->GiveBack();
  }
  return OkStatus();
}

StatusOr<std::unique_ptr<Link>> OfiTransport::Open(int /*peer*/, bool dialer) {
  HCCL_RETURN_IF_ERROR(failure_);
  uint64_t id = kNoLink;
  while (id == kNoLink || links_.contains(id)) id = RandomNumber();
  auto link = std::make_unique<OfiLink>(*this, id, dialer);
  links_[id] = link.get();
  scheduled_.reserve(links_.size());
  return link;
}

void OfiTransport::Forget(uint64_t link) {
  std::erase(scheduled_, Find(link));
  links_.erase(link);
}

OfiLink* OfiTransport::Find(uint64_t link) const {
  const auto found = links_.find(link);
  return found == links_.end() ? nullptr : found->second;
}

bool OfiTransport::has_buffers_in_flight() const {
  return std::any_of(links_.begin(), links_.end(),
                     [](const auto& entry) { return entry.second->has_buffers_in_flight(); });
}

void OfiTransport::PostReceives() {
  while (receives_ < receives_wanted_ && failure_.ok()) {
    Buffer* buffer = receive_buffers_.Take();
    if (buffer == nullptr) return;
    buffer->use = Buffer::Use::kReceive;

    const ssize_t result = fi_recv(endpoint_->get(), buffer->message, kLargestMessage,
                                   buffer->descriptor(), FI_ADDR_UNSPEC, buffer);
    if (result != 0) {
      buffer->GiveBack();
      if (result != -FI_EAGAIN) Fail(Check(endpoint_->library(), "fi_recv", result));
      return;
    }
    ++receives_;
  }
}

void OfiTransport::FlushLinks() {
  PostReceives();
  std::erase_if(scheduled_, [](OfiLink* link) { return link->Flush(); });
}

void OfiTransport::Flush() {
  FlushLinks();
  // A provider that has no room makes some only while its completions are read.
  for (bool reads = must_drain_ || !scheduled_.empty(); reads; reads = must_drain_) {
    if (TakeCompletions()) {
      moved_in_flush_ = true;
      WakeSleeper();  // They may be what it waits for.
    }
    FlushLinks();
  }
}

bool OfiTransport::Poll() {
  bool moved = std::exchange(moved_in_flush_, false);
  // The executor has had a pass since these frames arrived, and so a chance to post their receives.
  if (std::exchange(fetch_scheduled_, false)) {
    for (const auto& [id, link] : links_) link->FetchAll();
    moved = true;
  }
  const size_t waiting = scheduled_.size();
  FlushLinks();
  moved |= scheduled_.size() < waiting;  // That may have completed a lane's sends.
  // The executor has also had a chance to release frames. If unread frames still fill every receive
  // buffer, it may be waiting for one that cannot arrive.
  if (!moved && receives_ == 0 && receive_buffers_.exhausted() && !has_buffers_in_flight()) {
    Fail(receive_buffers_.refusal());
  }
  if (TakeCompletions()) {
    moved = true;
    FlushLinks();
  }
  if (moved) timed_polls_ = 0;
  if (has_new_connection_) [[unlikely]]
    SetCloseOnExecIfDue();
  return moved;
}

// The scan visits every descriptor of the process, so it runs at most once in each period.
void OfiTransport::SetCloseOnExecIfDue() {
  constexpr std::chrono::milliseconds kPeriod{50};
  if (TimerFd::Clock::now() < next_descriptor_scan_) return;
  has_new_connection_ = false;
  endpoint_->CloseSocketsOnExec();
  next_descriptor_scan_ = TimerFd::Clock::now() + kPeriod;
}

bool OfiTransport::TakeCompletions() {
  std::array<fi_cq_msg_entry, 32> entries;
  bool any = false;
  // This ends, since nothing is posted meanwhile.
  while (failure_.ok()) {
    const ssize_t count = fi_cq_read(endpoint_->completions(), entries.data(), entries.size());
    if (count == -FI_EAGAIN || count == 0) break;
    any = true;
    if (count == -FI_EAVAIL) {
      TakeError();
    } else if (count < 0) {
      Fail(Check(endpoint_->library(), "fi_cq_read", count));
    }
    for (ssize_t i = 0; i < count; ++i) {
      auto* buffer = static_cast<Buffer*>(entries[i].op_context);
      if (buffer->use == Buffer::Use::kReceive) {
        OnReceived(buffer, entries[i].len);
      } else {
        OnCompleted(buffer, OkStatus());
      }
    }
  }
  // After a completion, a notice may be waiting for a receive to be posted again.
  must_drain_ &= any;
  return any;
}

void OfiTransport::TakeError() {
  fi_cq_err_entry error{};
  const ssize_t result = fi_cq_readerr(endpoint_->completions(), &error, 0);
  if (result < 0 && result != -FI_EAGAIN)
    Fail(Check(endpoint_->library(), "fi_cq_readerr", result));
  if (result <= 0) return;
  const Status cause = Error(hcclRemoteError, "a transfer failed: %s (provider's code %d)",
                             endpoint_->library().strerror(std::abs(error.err)), error.prov_errno);
  auto* buffer = static_cast<Buffer*>(error.op_context);
  if (buffer != nullptr && buffer->use != Buffer::Use::kReceive) return OnCompleted(buffer, cause);
  if (buffer != nullptr) {
    --receives_;
    buffer->GiveBack();
  }
  // No peer sends more than a buffer holds.
  if (std::abs(error.err) != FI_ETRUNC) OnLossFromUnknownPeer(cause);
}

// An error that names no peer is harmless if some peer has gone. Otherwise any link may be missing
// a message, so all fail.
void OfiTransport::OnLossFromUnknownPeer(const Status& cause) {
  Log(LogLevel::kInfo, "%s: %s", name_, cause.message());
  bool explained = false;
  for (const auto& [id, link] : links_) explained |= !link->health().ok();
  if (!explained) Fail(cause);
}

void OfiTransport::OnReceived(Buffer* buffer, size_t bytes) {
  --receives_;
  Header header{};
  if (bytes >= sizeof header) std::memcpy(&header, buffer->message, sizeof header);
  OfiLink* link = Find(header.link);
  if (link == nullptr) return buffer->GiveBack();
  link->OnMessage(header, buffer, bytes - sizeof header);
}

void OfiTransport::OnCompleted(Buffer* buffer, const Status& outcome) {
  if (buffer->use == Buffer::Use::kRead) --reads_;
  OfiLink* link = Find(buffer->link);
  if (link == nullptr) return buffer->GiveBack();
  link->OnCompleted(buffer, outcome);
}

bool OfiTransport::PrepareToSleep() {
  // The timer is reset only here, so that no other call can swallow a sleeper's wake-up.
  timer_.Reset();
  if (TakeEvents() || Poll()) return false;
  if (!failure_.ok()) return true;
  if (endpoint_->wait_fd() >= 0) {
    fid* queue = &endpoint_->completions()->fid;
    const int result = fi_trywait(endpoint_->fabric(), &queue, 1);
    if (result != -FI_EAGAIN && result != 0)
      Fail(Check(endpoint_->library(), "fi_trywait", result));
    // Some providers clear their signal in that call, without looking at the queue.
    if (result != 0 || Poll()) return false;
  } else if (AnnounceSleep()) {
    return false;
  }
  ScheduleTimedPoll();
  return true;
}

// Returns whether any peer had to be told.
bool OfiTransport::AnnounceSleep() {
  bool any = false;
  for (const auto& [id, link] : links_) any |= link->AnnounceSleep();
  return any;
}

// A sleeper needs a timer in three cases. No event says when the provider will accept a request
// after FI_EAGAIN. A provider with no wait descriptor does not signal completions. And a message
// may arrive after its wake-up byte, or cross a sleep notice.
void OfiTransport::ScheduleTimedPoll() {
  expects_late_messages_ &= timed_polls_ < kPollDelayDoublings;
  bool needed =
      expects_late_messages_ || (receives_ < receives_wanted_ && !receive_buffers_.exhausted());
  for (const auto& [id, link] : links_) {
    if (!link->has_pending_requests()) continue;
    link->WakePeer();
    needed = true;
  }
  if (!needed) return;
  timer_.FireBy(TimerFd::Clock::now() + kFirstPollDelay * (1 << timed_polls_));
  timed_polls_ = std::min(timed_polls_ + 1, kPollDelayDoublings);
}

// Returns whether a link broke.
bool OfiTransport::TakeEvents() {
  Epoll::Events events;
  bool any_broke = false;
  for (const epoll_event& event : epoll_.Wait(events)) {
    OfiLink* link = Find(event.data.u64);
    if (link == nullptr) continue;
    link->ReadSocket();
    any_broke |= link->broken();
    ExpectLateMessages();
  }
  return any_broke;
}

void OfiTransport::CloseEndpoint() {
  if (endpoint_->closed()) return;
  const auto deadline = RunningClock::now() + kLongestWaitToClose;
  const bool awaits_reads = reads_ > 0 && endpoint_->InterruptReads();
  while ((endpoint_->ShutDownIncoming() || (awaits_reads && reads_ > 0)) &&
         RunningClock::now() < deadline) {
    DiscardCompletions();
    std::this_thread::sleep_for(kFirstPollDelay);  // The provider's own thread needs time too.
  }
  endpoint_->Close();
}

void OfiTransport::DiscardCompletions() {
  for (ssize_t result = 1; result > 0;) {
    fi_cq_msg_entry entry{};
    fi_cq_err_entry error{};
    result = fi_cq_read(endpoint_->completions(), &entry, 1);
    if (result == -FI_EAVAIL) result = fi_cq_readerr(endpoint_->completions(), &error, 0);
    for (const void* context : {entry.op_context, error.op_context}) {
      if (context != nullptr && static_cast<const Buffer*>(context)->use == Buffer::Use::kRead)
        --reads_;
    }
  }
}

void OfiTransport::Stop(const Status& failure) {
  if (!failure_.ok()) return;
  failure_ = failure;
  for (const auto& [id, link] : links_) link->Stop(failure);
  StopWatching(endpoint_->wait_fd());
  CloseEndpoint();
  for (const auto& [id, link] : links_) link->ReleaseRegions();
}

}  // namespace hccl::ofi

namespace hccl {

StatusOr<std::unique_ptr<Transport>> MakeOfiTransport(const LinkShape& shape,
                                                      const Settings& settings,
                                                      const RailPlan& plan) {
  HCCL_ASSIGN_OR_RETURN(ofi::ProviderFilter filter, ofi::RequestedProviders(settings));
  filter.local_rank = plan.local_rank;
  filter.distance = plan.distance;
  HCCL_ASSIGN_OR_RETURN(const ofi::Library library, ofi::LoadLibrary());
  return ofi::OfiTransport::Make(library, shape, settings, filter);
}

bool IsOfiWanted(const Settings& settings) { return ofi::RequestedProviders(settings).ok(); }

StatusOr<std::string> DescribeOfiProvider(const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const ofi::ProviderFilter filter, ofi::RequestedProviders(settings));
  HCCL_ASSIGN_OR_RETURN(const ofi::Library library, ofi::LoadLibrary());
  HCCL_ASSIGN_OR_RETURN(const ofi::Info info, ofi::ChooseProvider(library, settings, filter));
  return ofi::Describe(*info);
}

}  // namespace hccl
