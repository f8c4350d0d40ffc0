#include "transport/verbs/transport.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "transport/transports.h"
#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

// Messages that are too long to go inline get this many buffers for each link, up to a limit.
constexpr size_t kSendBuffersPerLink = 32;
constexpr size_t kMostSendBuffers = 256;

// Otherwise a fork makes registered pages copy-on-write, and the device may keep the child's.
void ProtectFromFork(const Library& library) {
  if (library.is_fork_initialized != nullptr &&
      library.is_fork_initialized() != IBV_FORK_DISABLED) {
    return;
  }
  if (const int error = library.fork_init()) {
    Log(LogLevel::kWarn, "%s; set RDMAV_FORK_SAFE=1 if this process forks",
        SystemError("ibv_fork_init", error).message());
  }
}

bool MustWait(const QueuePair* queue_pair, const VerbsLink* only) {
  return only != nullptr && queue_pair != nullptr && &queue_pair->link() != only;
}

VerbsLink& OnVerbs(network::NetworkLink* link) { return static_cast<VerbsLink&>(*link); }

bool IsQueuePairFailure(ibv_event_type type) {
  return type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
         type == IBV_EVENT_QP_ACCESS_ERR;
}

}  // namespace

StatusOr<std::unique_ptr<Transport>> VerbsTransport::Make(const Library& library,
                                                          const LinkShape& shape,
                                                          const Settings& settings,
                                                          const RailPlan& plan) {
  HCCL_ASSIGN_OR_RETURN(std::vector<Port> ports, FindPorts(library, settings));
  ProtectFromFork(library);
  std::unique_ptr<VerbsTransport> transport(new VerbsTransport(library, shape, settings, plan));
  HCCL_RETURN_IF_ERROR(transport->Start(std::move(ports)));
  return transport;
}

Status VerbsTransport::Start(std::vector<Port> ports) {
  network::Context& network = common_.network;
  std::vector<rails::Nic> found;
  found.reserve(ports.size());
  for (const Port& port : ports) found.push_back(NicOf(port, common_.settings));
  HCCL_ASSIGN_OR_RETURN(const rails::Choice usual,
                        rails::ChooseRails(found, {.distance = network.bonding.plan.distance}, 0));
  const size_t near =
      std::ranges::count(usual.rails, rails::Standing::kNear, &rails::Rail::standing);
  std::vector<Status> refusals;
  for (size_t i = 0; i < ports.size(); ++i) {
    StatusOr<std::unique_ptr<Device>> opened =
        Device::Open(common_, static_cast<int>(devices_.size()), ports[i], near);
    if (!opened.ok()) {
      refusals.push_back(WithContext(opened.status(), ports[i].name));
      continue;
    }
    Log(LogLevel::kInfo, "verbs uses %s", Describe(ports[i]));
    nics_.push_back(found[i]);
    devices_.push_back(*std::move(opened));
  }
  if (devices_.empty()) return refusals.front();
  for (const Status& each : refusals) Log(LogLevel::kWarn, "verbs leaves out %s", each.message());
  HCCL_RETURN_IF_ERROR(network.Start());
  for (const auto& each : devices_) {
    const std::pair<int, network::EventHandler*> sources[] = {
        {each->completions().channel()->fd, nullptr},
        {each->port().context->async_fd, &async_events_.emplace_back(*this, *each)}};
    for (const auto& [fd, handler] : sources) {
      if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) != 0) return SystemError("fcntl");
      HCCL_RETURN_IF_ERROR(network.Watch(fd, handler));
    }
  }
  network.regions.set_device_registry(this);
  if (common_.settings.ib_odp) {
    StatusOr<network::Registration> all = common_.domains.RegisterAllMemory();
    Log(LogLevel::kInfo, "verbs %s on-demand paging%s%s", all.ok() ? "uses" : "does not use",
        all.ok() ? "" : ": ", all.status().message());
    if (all.ok()) network.regions.CoverAllMemory(*std::move(all));
  }
  HCCL_RETURN_IF_ERROR(common_.send_buffers.GrowTo(kSendBuffersPerLink));
  common_.filler = common_.send_buffers.Take();
  common_.filler->data[0] = static_cast<std::byte>(kProbe);
  return OkStatus();
}

Status VerbsTransport::RegisterOnDevice(uint64_t id, const DeviceRegion& region) {
  HCCL_ASSIGN_OR_RETURN(network::Region registered, common_.domains.RegisterOnDevice(region));
  common_.network.regions.Add(id, std::move(registered));
  return OkStatus();
}

StatusOr<std::unique_ptr<Link>> VerbsTransport::Open(int peer, bool dialer) {
  const network::Context& network = common_.network;
  HCCL_ASSIGN_OR_RETURN(const rails::Choice choice,
                        rails::ChooseRails(nics_, network.bonding.plan, peer));
  const size_t buffers = (network.links().size() + 1) * kSendBuffersPerLink;
  common_.send_buffers.GrowTo(std::min(buffers, kMostSendBuffers / network.bonding.plan.workers))
      .IgnoreError();
  return VerbsLink::Open(*this, peer, dialer, choice);
}

void VerbsTransport::Flush() {
  if (std::exchange(common_.network.looks_for_offers, false)) TakeCompletions();
  common_.network.Flush();
}

bool VerbsTransport::Poll() {
  const bool fetches = common_.network.FetchOverdue();
  bool moved = TakeCompletions();
  moved |= common_.network.ServeEventsIfDue();
  moved |= TakeUnhandledEvents();
  common_.network.Flush();
  return moved || fetches;
}

bool VerbsTransport::PrepareToSleep() {
  // Channel events are consumed only here, so that no other call can swallow a sleeper's wake-up.
  for (const auto& each : devices_) {
    if (each->armed) TakeChannelEvents(*each);
  }
  if (TakeEvents() || Poll()) return false;
  // Messages and failures always wake the caller. Sends that complete do only if it matters.
  const bool on_any = std::ranges::any_of(
      common_.network.links(), [](auto* link) { return OnVerbs(link).WaitsOnSendQueue(); });
  for (const auto& each : devices_) {
    if (!each->in_use() || !each->failure().ok()) continue;
    each->armed = true;
    for (size_t i = 0; i < each->completions().size(); ++i) {
      if (const int error = ibv_req_notify_cq(each->completions()[i], on_any ? 0 : 1)) {
        Fail(*each, SystemError("ibv_req_notify_cq", error));
        return false;
      }
    }
  }
  return !TakeCompletions();  // Completions from before the arming raise no event.
}

bool VerbsTransport::TakeEvents() {
  const bool any = common_.network.ServeEvents();
  return TakeUnhandledEvents() || any;
}

bool VerbsTransport::AsyncEvents::OnEvents(uint32_t /*events*/) {
  transport.TakeDeviceEvents(device);
  return true;
}

bool VerbsTransport::TakeUnhandledEvents() {
  if (!std::exchange(has_unhandled_events_, false)) return false;
  for (const auto& each : devices_) TakeDeviceEvents(*each);
  return true;
}

// `queue_pair` is null if it has been destroyed.
void VerbsTransport::HandleCompletion(Device& device, QueuePair* queue_pair,
                                      const ibv_wc& completion) {
  if (QueuePair::IsSendQueueId(completion.wr_id)) {
    if (queue_pair != nullptr) queue_pair->link().OnSendQueueCompletion(*queue_pair, completion);
    return;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto& buffer = *reinterpret_cast<const network::BufferPool::Slot*>(completion.wr_id);
  if (queue_pair != nullptr) queue_pair->link().OnReceived(*queue_pair, completion, buffer.data);
  ibv_qp* const live =
      queue_pair != nullptr && !queue_pair->halted() ? queue_pair->handle() : nullptr;
  if (!device.failure().ok() || (live == nullptr && !device.has_shared_queue())) return;
  if (const Status posted = device.PostReceive(buffer, live); !posted.ok()) Fail(device, posted);
}

bool VerbsTransport::TakeCompletions(const VerbsLink* only) {
  bool any = false;
  for (const auto& each : devices_) any |= each->in_use() && TakeCompletions(*each, only);
  return any;
}

bool VerbsTransport::TakeCompletions(Device& device, const VerbsLink* only) {
  std::vector<ibv_wc>& unhandled = device.unhandled_completions;
  bool any = !unhandled.empty();
  for (size_t i = 0; i < unhandled.size();) {
    const ibv_wc completion = unhandled[i];
    QueuePair* queue_pair = device.Find(completion.qp_num);
    if (MustWait(queue_pair, only)) {
      ++i;
    } else {
      unhandled.erase(unhandled.begin() + static_cast<ptrdiff_t>(i));
      HandleCompletion(device, queue_pair, completion);
    }
  }
  for (size_t i = 0; i < device.completions().size(); ++i) {
    any |= PollQueue(device, device.completions()[i], only);
  }
  return any;
}

bool VerbsTransport::PollQueue(Device& device, ibv_cq* queue, const VerbsLink* only) {
  constexpr int kBatch = 32;
  bool any = false;
  std::array<ibv_wc, kBatch> completions;
  // This ends, since no ack is sent meanwhile, and peers run out of credit.
  for (int count = kBatch; count == kBatch;) {
    count = ibv_poll_cq(queue, kBatch, completions.data());
    if (count < 0 && only == nullptr) {
      Fail(device, Error(hcclSystemError, "cannot poll the completion queue"));
    }
    for (int i = 0; i < count; ++i) {
      any = true;
      QueuePair* queue_pair = device.Find(completions[i].qp_num);
      if (MustWait(queue_pair, only)) {
        device.unhandled_completions.push_back(completions[i]);
      } else {
        HandleCompletion(device, queue_pair, completions[i]);
      }
    }
  }
  return any;
}

void VerbsTransport::TakeChannelEvents(Device& device) {
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  while (common_.library.get_cq_event(device.completions().channel(), &queue, &unused) == 0) {
    common_.library.ack_cq_events(queue, 1);
  }
}

void VerbsTransport::ReadDeviceEvents() {
  for (const auto& each : devices_) {
    ReadEvents(*each);
    if (each->unhandled_events.empty()) continue;
    has_unhandled_events_ = true;
    common_.network.bonding.timer.FireBy(rails::Clock::now());  // It wakes a sleeper.
  }
}

// Returns an error number, or 0 if it stopped for lack of events or of room.
int VerbsTransport::ReadEvents(Device& device) {
  std::vector<Device::Event>& unhandled = device.unhandled_events;
  while (unhandled.size() < unhandled.capacity()) {
    ibv_async_event event{};
    if (common_.library.get_async_event(device.port().context.get(), &event) != 0) {
      return errno == EAGAIN || errno == EINTR ? 0 : errno;
    }
    if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED) {
      if (QueuePair* found = device.Find(event.element.qp->qp_num)) found->OnLastReceive();
    } else if (IsQueuePairFailure(event.event_type)) {
      unhandled.push_back({event.event_type, event.element.qp->qp_num});
    } else {
      unhandled.push_back({event.event_type, static_cast<uint32_t>(event.element.port_num)});
    }
    common_.library.ack_async_event(&event);
  }
  return 0;
}

void VerbsTransport::TakeDeviceEvents(Device& device) {
  TakeCompletions(device);
  const int error = ReadEvents(device);
  for (const Device::Event event : device.unhandled_events) HandleEvent(device, event);
  device.unhandled_events.clear();
  if (error == 0) return;
  // A device that was removed leaves its descriptor readable, with nothing to read.
  Fail(device, SystemError("cannot read the device's events", error));
  common_.network.epoll.Unwatch(device.port().context->async_fd);
  common_.network.epoll.Unwatch(device.completions().channel()->fd);
}

void VerbsTransport::HandleEvent(Device& device, Device::Event event) {
  const Status cause = Error(hcclSystemError, "%s", common_.library.event_type_str(event.type));
  if (IsQueuePairFailure(event.type)) {
    QueuePair* found = device.Find(event.subject);
    if (found != nullptr) found->link().OnQueuePairFailed(*found, cause);
  } else if (event.type == IBV_EVENT_PORT_ERR && event.subject == device.port().number) {
    for (auto* link : common_.network.links()) OnVerbs(link).OnPortDown(device, cause);
  } else if (event.type == IBV_EVENT_PORT_ACTIVE || event.type == IBV_EVENT_GID_CHANGE) {
    for (auto* link : common_.network.links()) OnVerbs(link).OnPortUp();
  } else if (event.type == IBV_EVENT_CQ_ERR || event.type == IBV_EVENT_SRQ_ERR ||
             event.type == IBV_EVENT_DEVICE_FATAL) {
    Fail(device, cause);
  }
}

void VerbsTransport::Fail(Device& device, const Status& cause) {
  if (!device.failure().ok()) return;
  device.Fail(WithContext(cause, "the device failed"));
  for (auto* link : common_.network.links()) OnVerbs(link).OnPortDown(device, device.failure());
}

}  // namespace hccl::verbs

namespace hccl {

StatusOr<std::unique_ptr<Transport>> MakeVerbsTransport(const LinkShape& shape,
                                                        const Settings& settings,
                                                        const RailPlan& plan) {
  HCCL_ASSIGN_OR_RETURN(const verbs::Library library, verbs::LoadLibrary());
  return verbs::VerbsTransport::Make(library, shape, settings, plan);
}

StatusOr<std::vector<RdmaPort>> ListRdmaPorts(const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const verbs::Library library, verbs::LoadLibrary());
  return verbs::ListPorts(library, settings);
}

StatusOr<std::vector<std::string>> DescribeVerbsPorts(const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const verbs::Library library, verbs::LoadLibrary());
  HCCL_ASSIGN_OR_RETURN(const std::vector<verbs::Port> ports, verbs::FindPorts(library, settings));
  std::vector<std::string> lines;
  lines.reserve(ports.size());
  for (const verbs::Port& port : ports) lines.push_back(verbs::Describe(port));
  return lines;
}

}  // namespace hccl
