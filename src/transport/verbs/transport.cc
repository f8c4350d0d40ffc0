#include "transport/verbs/transport.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "base/log.h"
#include "transport/transports.h"
#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

// A thread that never sleeps looks for events this often.
constexpr int64_t kEventPeriodNs = 4'000'000;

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

// `queue_pair` is null if it has been destroyed.
void HandleCompletion(Device& device, QueuePair* queue_pair, const ibv_wc& completion) {
  Buffer* buffer = device.TakeReceived(completion);
  if (queue_pair == nullptr) {
    if (buffer != nullptr) device.GiveBackReceived(buffer);
  } else if (buffer != nullptr) {
    queue_pair->link().OnReceived(*queue_pair, completion, buffer);
  } else {
    queue_pair->link().OnCompleted(*queue_pair, completion);
  }
}

bool IsQueuePairFailure(ibv_event_type type) {
  return type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
         type == IBV_EVENT_QP_ACCESS_ERR;
}

}  // namespace

StatusOr<std::unique_ptr<Transport>> VerbsTransport::Make(const Library& library,
                                                          const LinkShape& shape,
                                                          const Settings& settings,
                                                          const RailPlan& plan) {
  HCCL_CHECK(shape.lanes <= std::numeric_limits<decltype(Tag::lane)>::max());
  HCCL_ASSIGN_OR_RETURN(std::vector<Port> ports, FindPorts(library, settings));
  ProtectFromFork(library);
  std::unique_ptr<VerbsTransport> transport(new VerbsTransport(library, shape, settings, plan));
  HCCL_RETURN_IF_ERROR(transport->Start(std::move(ports)));
  return transport;
}

Status VerbsTransport::Start(std::vector<Port> ports) {
  HCCL_RETURN_IF_ERROR(epoll_.Open());
  HCCL_RETURN_IF_ERROR(common_.bonding.timer.Open());
  HCCL_RETURN_IF_ERROR(Watch(common_.bonding.timer.fd()));
  std::vector<rails::Nic> found;
  found.reserve(ports.size());
  for (const Port& port : ports) found.push_back(NicOf(port, common_.settings));
  HCCL_ASSIGN_OR_RETURN(const rails::Choice usual,
                        rails::ChooseRails(found, {.distance = common_.bonding.plan.distance}, 0));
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
    Device& added = *devices_.emplace_back(*std::move(opened));
    for (const int fd : {added.completions().channel()->fd, added.port().context->async_fd}) {
      if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) != 0) return SystemError("fcntl");
      HCCL_RETURN_IF_ERROR(Watch(fd));
    }
  }
  if (devices_.empty()) return refusals.front();
  for (const Status& each : refusals) Log(LogLevel::kWarn, "verbs leaves out %s", each.message());
  // Allocating for one link now reports too low a memlock limit at start-up.
  const size_t slots = common_.shape.slots;
  HCCL_RETURN_IF_ERROR(
      common_.receive_pool.GrowTo(common_.shape.lanes * slots + Device::kSpareReceives));
  return common_.send_pool.GrowTo(std::max<size_t>(common_.shape.lanes, slots));
}

StatusOr<std::unique_ptr<Link>> VerbsTransport::Open(int peer, bool dialer) {
  HCCL_ASSIGN_OR_RETURN(rails::Choice choice,
                        rails::ChooseRails(nics_, common_.bonding.plan, peer));
  return VerbsLink::Open(*this, peer, dialer, std::move(choice));
}

void VerbsTransport::Remember(VerbsLink& link) {
  links_.push_back(&link);
  to_flush_.reserve(2 * links_.capacity());
  to_fetch_.reserve(links_.capacity());
}

void VerbsTransport::Forget(VerbsLink& link) {
  for (std::vector<VerbsLink*>* list : {&links_, &to_flush_, &to_fetch_}) std::erase(*list, &link);
}

void VerbsTransport::Flush() {
  // Receives are refilled first, so that no credit is sent before its buffer is posted.
  for (const auto& each : devices_) {
    if (!each->wants_receives()) continue;
    if (const Status refilled = each->RefillReceiveQueue(); !refilled.ok()) Fail(*each, refilled);
  }
  // A link whose path fails as it posts comes back to the end of the list.
  size_t kept = 0;
  for (size_t i = 0; i < to_flush_.size(); ++i) {
    VerbsLink* link = to_flush_[i];
    if (link->Flush()) to_flush_[kept++] = link;
  }
  to_flush_.resize(kept);
}

bool VerbsTransport::Poll() {
  // The executor has had a pass since these frames arrived, and so a chance to post their receives.
  bool moved = !to_fetch_.empty();
  for (VerbsLink* link : to_fetch_) link->FetchAll();
  to_fetch_.clear();
  Flush();
  // The executor has also had a chance to release frames. If unread frames still fill every receive
  // buffer, it may be waiting for one that cannot arrive.
  for (size_t i = 0; !common_.receive_pool.refusal().ok() && i < devices_.size(); ++i) {
    if (devices_[i]->CanReceive().ok()) continue;
    for (VerbsLink* link : links_) link->Break(common_.receive_pool.refusal());
  }
  const bool completed = TakeCompletions();
  if ((EventsAreDue() && TakeEvents()) || completed) {
    moved = true;
    Flush();
  }
  return moved;
}

// The coarse clock costs a few nanoseconds.
bool VerbsTransport::EventsAreDue() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  if (now < events_due_ns_) return false;
  events_due_ns_ = now + kEventPeriodNs;
  return true;
}

bool VerbsTransport::PrepareToSleep() {
  // Channel events are consumed only here, so that no other call can swallow a sleeper's wake-up.
  for (const auto& each : devices_) {
    if (each->armed) TakeChannelEvents(*each);
  }
  if (TakeEvents() || Poll()) return false;
  // Messages and failures always wake the caller. Sends that complete do only if it matters.
  bool on_any = common_.send_pool.exhausted();
  for (const VerbsLink* link : links_) on_any |= link->awaits_completion();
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

Status VerbsTransport::WatchSocket(const Fd& socket, VerbsLink& link) {
  HCCL_RETURN_IF_ERROR(Watch(socket.get()));
  by_socket_[socket.get()] = &link;
  return OkStatus();
}

void VerbsTransport::StopWatching(const Fd& socket) {
  if (by_socket_.erase(socket.get()) > 0) epoll_.Unwatch(socket.get());
}

bool VerbsTransport::TakeEvents() {
  Epoll::Events events;
  const std::span ready = epoll_.Wait(events);
  bool any = false;
  bool fired = false;
  for (const epoll_event& event : ready) {
    const int fd = event.data.fd;
    fired |= fd == common_.bonding.timer.fd();
    if (by_socket_.contains(fd)) {
      any = true;
      TakeCompletions();  // A peer's last messages are taken before its close is reported.
      if (const auto found = by_socket_.find(fd); found != by_socket_.end()) {
        found->second->OnSocketReadable();
      }
    }
  }
  for (const auto& each : devices_) {
    const auto is_readable = [&](const epoll_event& event) {
      return event.data.fd == each->port().context->async_fd;
    };
    if (each->unhandled_events.empty() && std::ranges::none_of(ready, is_readable)) continue;
    any = true;
    TakeCompletions(*each);
    TakeDeviceEvents(*each);
  }
  if (fired) {
    common_.bonding.timer.Reset();
    const rails::Clock::time_point now = rails::Clock::now();
    for (VerbsLink* link : links_) link->Tick(now);
  }
  return any || fired;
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
  // This ends, since nothing is posted meanwhile.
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
    if (!each->unhandled_events.empty()) common_.bonding.timer.FireBy(rails::Clock::now());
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
  const int error = ReadEvents(device);
  for (const Device::Event event : device.unhandled_events) HandleEvent(device, event);
  device.unhandled_events.clear();
  if (error == 0) return;
  // A device that was removed leaves its descriptor readable, with nothing to read.
  Fail(device, SystemError("cannot read the device's events", error));
  epoll_.Unwatch(device.port().context->async_fd);
  epoll_.Unwatch(device.completions().channel()->fd);
}

void VerbsTransport::HandleEvent(Device& device, Device::Event event) {
  const Status cause = Error(hcclSystemError, "%s", common_.library.event_type_str(event.type));
  if (IsQueuePairFailure(event.type)) {
    QueuePair* found = device.Find(event.subject);
    if (found != nullptr) found->link().OnQueuePairFailed(*found, cause);
  } else if (event.type == IBV_EVENT_PORT_ERR && event.subject == device.port().number) {
    for (VerbsLink* link : links_) link->OnPortDown(device, cause);
  } else if (event.type == IBV_EVENT_PORT_ACTIVE || event.type == IBV_EVENT_GID_CHANGE) {
    for (VerbsLink* link : links_) link->OnPortUp();
  } else if (event.type == IBV_EVENT_CQ_ERR || event.type == IBV_EVENT_SRQ_ERR ||
             event.type == IBV_EVENT_DEVICE_FATAL) {
    Fail(device, cause);
  }
}

void VerbsTransport::Fail(Device& device, const Status& cause) {
  if (!device.failure().ok()) return;
  device.Fail(WithContext(cause, "the device failed"));
  for (VerbsLink* link : links_) link->OnPortDown(device, device.failure());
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
