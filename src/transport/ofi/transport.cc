#include "transport/ofi/transport.h"

#include <algorithm>
#include <array>
#include <bit>
#include <thread>

#include "base/log.h"
#include "base/parse.h"
#include "base/process.h"
#include "transport/ofi/link.h"
#include "transport/transports.h"

namespace hccl::ofi {
namespace {

constexpr network::WireTraits kTraits = {.name = "libfabric", .eager_bytes = kLargestBody};
constexpr size_t kShortBufferBytes = 512;

// Unexpected messages, which find no posted receive, wait in the provider at the cost of a copy.
constexpr size_t kMostReceives = 128;
// The sends and reads that may be pending, besides two for each link.
constexpr size_t kSpareShortBuffers = 512;
constexpr size_t kSpareLongBuffers = 62;

// Reads and connections that were interrupted end at once. This only bounds the loop.
constexpr std::chrono::seconds kLongestWaitToClose{1};

// Timed polls back off exponentially, up to 13 ms.
constexpr std::chrono::microseconds kFirstPollDelay{100};
constexpr int kPollDelayDoublings = 7;

}  // namespace

StatusOr<std::unique_ptr<Transport>> OfiTransport::Make(const Library& library,
                                                        const LinkShape& shape,
                                                        const Settings& settings,
                                                        const ProviderFilter& filter,
                                                        const RailPlan& plan) {
  HCCL_ASSIGN_OR_RETURN(std::vector<ChosenNic> chosen, ChooseNics(library, settings, filter, plan));
  std::unique_ptr<OfiTransport> transport(new OfiTransport(shape, settings, plan));
  std::vector<Status> faults;
  for (ChosenNic& each : chosen) {
    const std::string name = Describe(*each.info);
    const Status added = transport->AddPort(library, std::move(each));
    if (!added.ok()) faults.push_back(WithContext(added, name));
  }
  if (transport->ports_.empty()) return faults.front();
  for (const Status& fault : faults)
    Log(LogLevel::kWarn, "rank %d: a NIC is left out: %s", plan.rank, fault.message());
  transport->name_ = Describe(transport->endpoint().info(), transport->nics_);
  HCCL_RETURN_IF_ERROR(WithContext(transport->Start(), transport->name_));
  transport->FlushLinks();
  HCCL_RETURN_IF_ERROR(transport->failure_);
  Log(LogLevel::kInfo, "ofi uses %s", transport->name_);
  return transport;
}

OfiTransport::OfiTransport(const LinkShape& shape, const Settings& settings, const RailPlan& plan)
    : context_(kTraits, shape, settings, plan, this),
      short_(kShortBufferBytes, this),
      long_(kLongBufferBytes, this) {}

Status OfiTransport::AddPort(const Library& library, ChosenNic chosen) {
  const size_t largest = chosen.info->ep_attr->max_msg_size;
  if (largest < std::max(kLargestMessage, context_.shape.slot_bytes)) {
    return Error(hcclSystemError, "it carries messages of %s at most, and frames have up to %s",
                 FormatBytes(largest), FormatBytes(context_.shape.slot_bytes));
  }
  HCCL_ASSIGN_OR_RETURN(auto opened, Endpoint::Open(library, std::move(chosen.info)));
  ports_.emplace_back(std::move(opened));
  nics_.push_back(chosen.nic);
  return OkStatus();
}

// Each pool leaves most of what may be pinned to the others.
Status OfiTransport::GrowWithinLimit(network::BufferPool& pool, size_t count) const {
  const RailPlan& plan = context_.bonding.plan;
  const size_t most = plan.pinnable_bytes / 8 / plan.workers / pool.buffer_bytes();
  return pool.GrowTo(std::min(count, std::max<size_t>(most, 8)));
}

Status OfiTransport::Start() {
  revoked_ = Error(hcclAborted, "%s: another link was closed in the middle of a transfer", name_);
  HCCL_RETURN_IF_ERROR(context_.Start());
  HCCL_RETURN_IF_ERROR(timer_.Open());
  HCCL_RETURN_IF_ERROR(context_.Watch(timer_.fd(), nullptr));
  for (Port& port : ports_) {
    const int fd = port.endpoint->wait_fd();
    needs_wakeup_ |= fd < 0;
    if (fd >= 0) HCCL_RETURN_IF_ERROR(context_.Watch(fd, nullptr));
    const size_t receives = std::min(kMostReceives, port.endpoint->info().rx_attr->size);
    HCCL_RETURN_IF_ERROR(GrowWithinLimit(port.receives, receives));
  }
  HCCL_RETURN_IF_ERROR(GrowWithinLimit(short_, kSpareShortBuffers));
  return GrowWithinLimit(long_, kSpareLongBuffers);
}

StatusOr<network::Registration> OfiTransport::Register(std::span<std::byte> bytes,
                                                       network::Access access) {
  network::Registration all;
  for (Port& port : ports_) {
    HCCL_ASSIGN_OR_RETURN(network::Registration one, port.endpoint->Register(bytes, access));
    all.nics.push_back(std::move(one.nics.front()));
    all.origin = one.origin;
  }
  return all;
}

StatusOr<std::unique_ptr<Link>> OfiTransport::Open(int peer, bool dialer) {
  HCCL_RETURN_IF_ERROR(failure_);
  HCCL_ASSIGN_OR_RETURN(rails::Choice choice,
                        rails::ChooseRails(nics_, context_.bonding.plan, peer));
  // Registering is slow, so the pools grow here, in few steps, and not when frames need them.
  const size_t of_links = 2 * (std::bit_ceil(links_.size() + 1) / 16 * 16);
  GrowWithinLimit(short_, kSpareShortBuffers + of_links).IgnoreError();
  GrowWithinLimit(long_, kSpareLongBuffers + of_links).IgnoreError();
  uint64_t id = RandomNumber();
  while (links_.contains(id)) id = RandomNumber();
  auto link = std::make_unique<OfiLink>(*this, id, peer, dialer, std::move(choice));
  links_[id] = link.get();
  return link;
}

void OfiTransport::PostReceives(Port& port) {
  while (port.receives.available() > 0 && failure_.ok()) {
    Operation& receive = Operation::Begin(port.receives.Take(), Operation::Use::kReceive);
    const ssize_t result = fi_recv(port.endpoint->get(), &receive.envelope, kLargestMessage,
                                   receive.DescriptorOn(0), FI_ADDR_UNSPEC, &receive);
    if (result == 0) continue;
    receive.End();
    if (result != -FI_EAGAIN) Fail(Check(endpoint().library(), "fi_recv", result));
    return;
  }
}

void OfiTransport::FlushLinks() {
  for (Port& port : ports_) PostReceives(port);
  context_.Flush();
}

void OfiTransport::Flush() {
  FlushLinks();
  // A provider that has no room makes some only while its completions are read.
  for (bool reads = must_drain_ || context_.has_waiting_links(); reads; reads = must_drain_) {
    if (TakeCompletions()) {
      moved_in_flush_ = true;
      WakeSleeper();  // They may be what it waits for.
    }
    FlushLinks();
  }
}

bool OfiTransport::Poll() {
  bool moved = std::exchange(moved_in_flush_, false);
  moved |= context_.FetchOverdue();
  moved |= context_.ServeEventsIfDue();
  FlushLinks();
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
  for (const Port& port : ports_) port.endpoint->CloseSocketsOnExec();
  next_descriptor_scan_ = TimerFd::Clock::now() + kPeriod;
}

bool OfiTransport::TakeCompletions() {
  std::array<fi_cq_msg_entry, 32> entries;
  bool any = false;
  for (int nic = 0; nic < std::ssize(ports_); ++nic) {
    // This ends, since nothing is posted meanwhile.
    while (failure_.ok()) {
      const ssize_t count = fi_cq_read(endpoint(nic).completions(), entries.data(), entries.size());
      if (count == -FI_EAGAIN || count == 0) break;
      any = true;
      if (count == -FI_EAVAIL) {
        TakeError(nic);
      } else if (count < 0) {
        Fail(Check(endpoint().library(), "fi_cq_read", count));
      }
      for (ssize_t i = 0; i < count; ++i) {
        OnCompleted(ports_[nic], *static_cast<Operation*>(entries[i].op_context), entries[i].len,
                    OkStatus());
      }
    }
  }
  // After a completion, a notice may be waiting for a receive to be posted again.
  must_drain_ &= any;
  return any;
}

void OfiTransport::TakeError(int nic) {
  fi_cq_err_entry error{};
  const ssize_t result = fi_cq_readerr(endpoint(nic).completions(), &error, 0);
  if (result < 0 && result != -FI_EAGAIN)
    Fail(Check(endpoint().library(), "fi_cq_readerr", result));
  if (result <= 0) return;
  const Status cause = Error(hcclRemoteError, "a transfer failed: %s (provider's code %d)",
                             endpoint().library().strerror(std::abs(error.err)), error.prov_errno);
  auto* const operation = static_cast<Operation*>(error.op_context);
  const bool names_peer = operation != nullptr && operation->use != Operation::Use::kReceive;
  if (operation != nullptr) OnCompleted(ports_[nic], *operation, 0, cause);
  // No peer sends more than a buffer holds.
  if (names_peer || std::abs(error.err) == FI_ETRUNC) return;
  // An error that names no peer is harmless if some peer has just gone. Otherwise any path of this
  // NIC may have lost a message. If it names no operation either, a read might never end.
  Log(LogLevel::kInfo, "%s: %s", name_, cause.message());
  const auto has_just_broken = [](const auto& entry) {
    constexpr std::chrono::seconds kLatestError{5};
    return !entry.second->health().ok() &&
           rails::Clock::now() - entry.second->broken_at() < kLatestError;
  };
  if (std::ranges::any_of(links_, has_just_broken)) return;
  if (operation == nullptr) return Fail(cause);
  for (const auto& [id, link] : links_) link->FailPathsOf(nic, cause);
}

void OfiTransport::OnCompleted(Port& port, Operation& operation, size_t bytes,
                               const Status& outcome) {
  if (operation.is_read()) --port.reads;
  if (operation.link != nullptr) operation.link->OnEnded(operation, outcome);
  if (operation.use == Operation::Use::kReceive && bytes >= sizeof(Envelope)) {
    if (const auto found = links_.find(operation.envelope.link); found != links_.end()) {
      found->second->OnReceived(operation.envelope, {operation.body(), bytes - sizeof(Envelope)});
    }
  }
  operation.End();
}

bool OfiTransport::PrepareToSleep() {
  // The timer is reset only here, so that no other call can swallow a sleeper's wake-up.
  timer_.Reset();
  if (context_.ServeEvents() || Poll()) return false;
  if (!failure_.ok()) return true;
  if (needs_wakeup_) {
    bool announced = false;
    for (const auto& [id, link] : links_) announced |= link->AnnounceSleep();
    if (announced) return false;
  }
  for (const Port& port : ports_) {
    if (port.endpoint->wait_fd() < 0) continue;
    fid* queue = &port.endpoint->completions()->fid;
    const int result = fi_trywait(port.endpoint->fabric(), &queue, 1);
    if (result != -FI_EAGAIN && result != 0)
      Fail(Check(endpoint().library(), "fi_trywait", result));
    if (result != 0) return false;
  }
  // Some providers clear their signal in that call, without looking at the queue.
  if (!needs_wakeup_ && Poll()) return false;
  ScheduleTimedPoll();
  return true;
}

// A sleeper needs a timer in three cases. No event says when the provider will accept a request
// after FI_EAGAIN. A provider with no wait descriptor does not signal completions. And a message
// may arrive after its wake-up, or cross a sleep notice.
void OfiTransport::ScheduleTimedPoll() {
  expects_late_messages_ &= timed_polls_ < kPollDelayDoublings;
  bool needed = expects_late_messages_;
  for (const Port& port : ports_) needed |= port.receives.available() > 0;
  for (const auto& [id, link] : links_) {
    if (!link->has_pending_requests()) continue;
    link->WakePeer();
    needed = true;
  }
  if (!needed) return;
  timer_.FireBy(TimerFd::Clock::now() + kFirstPollDelay * (1 << timed_polls_));
  timed_polls_ = std::min(timed_polls_ + 1, kPollDelayDoublings);
}

void OfiTransport::CloseEndpoints() {
  for (Port& port : ports_) {
    Endpoint& closing = *port.endpoint;
    if (closing.closed()) continue;
    context_.epoll.Unwatch(closing.wait_fd());
    const auto deadline = RunningClock::now() + kLongestWaitToClose;
    const bool awaits_reads = port.reads > 0 && closing.InterruptReads();
    while ((closing.ShutDownIncoming() || (awaits_reads && port.reads > 0)) &&
           RunningClock::now() < deadline) {
      DiscardCompletions(port);
      std::this_thread::sleep_for(kFirstPollDelay);  // The provider's own thread needs time too.
    }
    closing.Close();
  }
}

void OfiTransport::DiscardCompletions(Port& port) {
  for (ssize_t result = 1; result > 0;) {
    fi_cq_msg_entry entry{};
    fi_cq_err_entry error{};
    result = fi_cq_read(port.endpoint->completions(), &entry, 1);
    if (result == -FI_EAVAIL) result = fi_cq_readerr(port.endpoint->completions(), &error, 0);
    for (const void* context : {entry.op_context, error.op_context}) {
      if (context != nullptr && static_cast<const Operation*>(context)->is_read()) --port.reads;
    }
  }
}

void OfiTransport::Stop(const Status& failure) {
  if (!failure_.ok()) return;
  failure_ = failure;
  for (const auto& [id, link] : links_) link->Stop(failure);
  CloseEndpoints();
  for (const auto& [id, link] : links_) link->ReleaseMemory();
}

}  // namespace hccl::ofi

namespace hccl {

StatusOr<std::unique_ptr<Transport>> MakeOfiTransport(const LinkShape& shape,
                                                      const Settings& settings,
                                                      const RailPlan& plan) {
  HCCL_ASSIGN_OR_RETURN(const ofi::ProviderFilter filter, ofi::RequestedProviders(settings));
  HCCL_ASSIGN_OR_RETURN(const ofi::Library library, ofi::LoadLibrary());
  return ofi::OfiTransport::Make(library, shape, settings, filter, plan);
}

bool IsOfiWanted(const Settings& settings) { return ofi::RequestedProviders(settings).ok(); }

StatusOr<std::string> DescribeOfiProvider(const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const ofi::ProviderFilter filter, ofi::RequestedProviders(settings));
  HCCL_ASSIGN_OR_RETURN(const ofi::Library library, ofi::LoadLibrary());
  HCCL_ASSIGN_OR_RETURN(const auto chosen, ofi::ChooseNics(library, settings, filter, {}));
  std::vector<rails::Nic> nics;
  for (const ofi::ChosenNic& each : chosen) nics.push_back(each.nic);
  return ofi::Describe(*chosen.front().info, nics);
}

}  // namespace hccl
