// The mock's devices, and the verbs that make, change and destroy objects.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "gtest/gtest.h"
#include "transport/verbs/mock_state.h"

namespace hccl::verbs::mock {
namespace {

Context& ContextOf(ibv_context* context) { return *static_cast<Context*>(context); }
const DeviceSpec& SpecOf(ibv_context* context) { return ContextOf(context).owner().spec; }

std::nullptr_t Refuse(int error_number) {
  errno = error_number;
  return nullptr;
}

// Takes one from a descriptor that counts the events in a list.
bool TakeEvent(int fd, bool any) {
  if (!any) {
    Require((fcntl(fd, F_GETFL) & O_NONBLOCK) != 0, "waiting for an event would block");
    errno = EAGAIN;
    return false;
  }
  eventfd_t one = 0;
  return eventfd_read(fd, &one) == 0;
}

ibv_device** GetDeviceList(int* count) {
  const auto lock = Lock();
  auto** list = new ibv_device*[TheFabric().devices.size() + 1]();
  *count = 0;
  for (Device& device : TheFabric().devices) list[(*count)++] = &device;
  return list;
}

int QueryPort(ibv_context* context, uint8_t number, ibv_port_attr* attributes, size_t bytes) {
  constexpr size_t kExtendedSpeedOffset = 52;
  const auto lock = Lock();
  const PortSpec& port = SpecOf(context).ports.at(number - 1);
  *attributes = {.state = port.state,
                 .max_mtu = IBV_MTU_4096,
                 .active_mtu = port.mtu,
                 .gid_tbl_len = kGidTableSize,
                 .max_msg_sz = port.max_message,
                 .pkey_tbl_len = static_cast<uint16_t>(port.partition_keys.size()),
                 .lid = port.lid,
                 .active_width = 2,
                 .active_speed = static_cast<uint8_t>(std::min(port.speed, 128U)),
                 .link_layer = port.link_layer,
                 .flags = static_cast<uint8_t>(port.needs_global_route ? IBV_QPF_GRH_REQUIRED : 0)};
  if (bytes >= kExtendedSpeedOffset + sizeof port.speed) {
    std::memcpy(reinterpret_cast<std::byte*>(attributes) + kExtendedSpeedOffset, &port.speed,
                sizeof port.speed);
  }
  return 0;
}

int QueryDeviceEx(ibv_context* context, const ibv_query_device_ex_input* /*input*/,
                  ibv_device_attr_ex* attributes, size_t /*size*/) {
  if (!SpecOf(context).has_implicit_odp) return 0;
  attributes->odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                          {IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ}};
  return 0;
}

ibv_context* OpenDevice(ibv_device* device) {
  const auto lock = Lock();
  auto* context = new Context();
  context->device = device;
  context->abi_compat = __VERBS_ABI_IS_EXTENDED;  // NOLINT(performance-no-int-to-ptr)
  verbs_get_ctx(context)->sz = sizeof(verbs_context);
  verbs_get_ctx(context)->query_port = QueryPort;
  verbs_get_ctx(context)->query_device_ex = QueryDeviceEx;
  ++context->owner().counters.opens;
  context->async_fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
  InstallDataPath(context->ops);
  TheFabric().contexts.push_back(context);
  return context;
}

int CloseDevice(ibv_context* context) {
  const auto lock = Lock();
  if (!Require(ContextOf(context).objects == 0, "a device was closed with objects left")) return -1;
  std::erase(TheFabric().contexts, context);
  close(context->async_fd);
  delete &ContextOf(context);
  return 0;
}

int QueryDevice(ibv_context* context, ibv_device_attr* limits) {
  const DeviceSpec& spec = SpecOf(context);
  *limits = {.max_qp_wr = spec.max_send_queue,
             .max_cqe = spec.max_completions,
             .max_qp_rd_atom = spec.max_reads,
             .max_qp_init_rd_atom = spec.max_reads,
             .max_srq = spec.max_receive_queue > 0 ? 1024 : 0,
             .max_srq_wr = spec.max_receive_queue,
             .phys_port_cnt = static_cast<uint8_t>(spec.ports.size())};
  return 0;
}

int QueryPartitionKey(ibv_context* context, uint8_t port, int index, __be16* key) {
  const auto lock = Lock();
  *key = htobe16(SpecOf(context).ports.at(port - 1).partition_keys.at(index));
  return 0;
}

int QueryGid(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry, uint32_t,
             size_t) {
  const auto lock = Lock();
  const std::map<int, Gid>& gids = SpecOf(context).ports.at(port - 1).gids;
  const auto found = gids.find(static_cast<int>(index));
  if (found == gids.end()) return index < kGidTableSize ? ENODATA : EINVAL;
  *entry = {ParseGid(found->second.address), index, port, found->second.type, 0};
  return 0;
}

bool IsOfQueuePair(const ibv_async_event& event) {
  return event.event_type != IBV_EVENT_PORT_ERR && event.event_type != IBV_EVENT_PORT_ACTIVE &&
         event.element.qp != nullptr;
}

int GetAsyncEvent(ibv_context* context, ibv_async_event* event) {
  const auto lock = Lock();
  std::deque<ibv_async_event>& events = ContextOf(context).events;
  if (!TakeEvent(context->async_fd, !events.empty())) return -1;
  *event = events.front();
  events.pop_front();
  if (IsOfQueuePair(*event)) ++static_cast<QueuePair*>(event->element.qp)->unacknowledged;
  return 0;
}

void AckAsyncEvent(ibv_async_event* event) {
  const auto lock = Lock();
  if (IsOfQueuePair(*event)) --static_cast<QueuePair*>(event->element.qp)->unacknowledged;
}

template <typename T>
T* NewIn(ibv_context* context) {
  auto* object = new T();
  object->context = context;
  ++ContextOf(context).objects;
  return object;
}

template <typename T>
T* NewIn(ibv_pd* domain) {
  auto* object = NewIn<T>(domain->context);
  object->pd = domain;
  ++static_cast<Domain*>(domain)->objects;
  return object;
}

template <typename T>
int Delete(T* object) {
  if constexpr (requires { object->pd; }) --static_cast<Domain*>(object->pd)->objects;
  --ContextOf(object->context).objects;
  delete object;
  return 0;
}

ibv_pd* AllocDomain(ibv_context* context) {
  const auto lock = Lock();
  return NewIn<Domain>(context);
}

int DeallocDomain(ibv_pd* base) {
  const auto lock = Lock();
  auto* domain = static_cast<Domain*>(base);
  return Require(domain->objects == 0, "a domain was freed in use") ? Delete(domain) : EBUSY;
}

// A GPU's memory is in `file`, at `offset`.
ibv_mr* AddRegion(ibv_pd* domain, void* start, size_t size, unsigned access, int file = -1,
                  size_t offset = 0) {
  Require(TheFabric().fork_safe, "memory was registered before ibv_fork_init");
  Device& device = ContextOf(domain->context).owner();
  if (size == 0) return Refuse(EINVAL);
  const bool on_demand = (access & IBV_ACCESS_ON_DEMAND) != 0;
  if (on_demand && (!device.spec.has_implicit_odp || start != nullptr || size != SIZE_MAX)) {
    return Refuse(EINVAL);
  }
  Require(!on_demand || (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) == 0,
          "peers were given all memory");
  const size_t pinned = on_demand ? 0 : size;
  if (device.counters.pinned_bytes + pinned > device.spec.pinnable_bytes) return Refuse(ENOMEM);
  device.counters.pinned_bytes += pinned;
  ++device.counters.registrations;
  if ((access & IBV_ACCESS_RELAXED_ORDERING) != 0) device.counters.relaxed_bytes += pinned;
  auto* region = NewIn<Region>(domain);
  region->addr = start;
  region->length = size;
  region->access = static_cast<int>(access);
  region->lkey = TheFabric().next_key++;
  region->rkey = ~region->lkey;  // Equal on most devices, which hides a mix-up.
  if (file >= 0) {
    void* mapped = mmap(nullptr, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    HCCL_CHECK(mapped != MAP_FAILED);
    region->mapping = {static_cast<std::byte*>(mapped), offset + size};
  }
  return TheFabric().regions[region->lkey] = region;
}

ibv_mr* Register(ibv_pd* domain, void* start, size_t size, uint64_t iova, unsigned access) {
  const auto lock = Lock();
  Require(iova == reinterpret_cast<uintptr_t>(start), "the mock has no other addresses");
  for (const auto& [addresses, file] : TheFabric().gpu_memory) {
    const size_t offset = iova - reinterpret_cast<uintptr_t>(addresses.data());
    if (offset >= addresses.size()) continue;
    if (!SpecOf(domain->context).has_peer_memory) return Refuse(EFAULT);
    return AddRegion(domain, start, size, access, file, offset);
  }
  return AddRegion(domain, start, size, access);
}

ibv_mr* RegisterDmaBuf(ibv_pd* domain, uint64_t offset, size_t size, uint64_t iova, int file,
                       int access) {
  const auto lock = Lock();
  if (!SpecOf(domain->context).takes_dma_buf) return Refuse(EOPNOTSUPP);
  const off_t position = lseek(file, 0, SEEK_CUR);
  if (!Require(position >= 0, "the dma-buf is not open") ||
      !Require((iova - offset) % getpagesize() == 0, "iova and offset differ within a page")) {
    return Refuse(EINVAL);
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return AddRegion(domain, reinterpret_cast<void*>(iova), size, access, file, position + offset);
}

int Deregister(ibv_mr* region) {
  const auto lock = Lock();
  Counters& counters = ContextOf(region->context).owner().counters;
  if (region->addr != nullptr) counters.pinned_bytes -= region->length;
  if ((static_cast<Region*>(region)->access & IBV_ACCESS_RELAXED_ORDERING) != 0) {
    counters.relaxed_bytes -= region->length;
  }
  if (const std::span mapping = static_cast<Region*>(region)->mapping; !mapping.empty()) {
    munmap(mapping.data(), mapping.size());
  }
  std::erase_if(TheFabric().unflushed,
                [&](const auto& each) { return each.second.region == region; });
  TheFabric().regions.erase(region->lkey);
  return Delete(static_cast<Region*>(region));
}

ibv_comp_channel* CreateChannel(ibv_context* context) {
  const auto lock = Lock();
  auto* channel = NewIn<Channel>(context);
  channel->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
  return channel;
}

int DestroyChannel(ibv_comp_channel* channel) {
  const auto lock = Lock();
  if (!Require(channel->refcnt == 0, "a channel was destroyed in use")) return EBUSY;
  close(channel->fd);
  return Delete(static_cast<Channel*>(channel));
}

ibv_cq* CreateCompletionQueue(ibv_context* context, int entries, void*, ibv_comp_channel* channel,
                              int) {
  const auto lock = Lock();
  if (entries > SpecOf(context).max_completions) return Refuse(EINVAL);
  if (!SpecOf(context).creates_completion_queues) return Refuse(ENOSPC);
  auto* queue = NewIn<CompletionQueue>(context);
  queue->cqe = entries;
  queue->channel = channel;
  ++channel->refcnt;
  return queue;
}

int DestroyCompletionQueue(ibv_cq* base) {
  const auto lock = Lock();
  auto* queue = static_cast<CompletionQueue*>(base);
  if (!Require(queue->users == 0, "a completion queue was destroyed in use")) return EBUSY;
  Require(queue->unacknowledged == 0, "destroying would wait for ever for unacknowledged events");
  --queue->channel->refcnt;
  return Delete(queue);
}

int GetCompletionEvent(ibv_comp_channel* channel, ibv_cq** queue, void**) {
  const auto lock = Lock();
  std::deque<ibv_cq*>& events = static_cast<Channel*>(channel)->events;
  if (!TakeEvent(channel->fd, !events.empty())) return -1;
  *queue = events.front();
  events.pop_front();
  ++static_cast<CompletionQueue*>(*queue)->unacknowledged;
  return 0;
}

void AckCompletionEvents(ibv_cq* queue, unsigned count) {
  const auto lock = Lock();
  static_cast<CompletionQueue*>(queue)->unacknowledged -= static_cast<int>(count);
}

ibv_srq* CreateReceiveQueue(ibv_pd* domain, ibv_srq_init_attr* wanted) {
  const auto lock = Lock();
  if (!SpecOf(domain->context).provider_has_srq) return Refuse(EOPNOTSUPP);
  if (static_cast<int>(wanted->attr.max_wr) > SpecOf(domain->context).max_receive_queue) {
    return Refuse(EINVAL);
  }
  auto* queue = NewIn<ReceiveQueue>(domain);
  queue->capacity = wanted->attr.max_wr;
  return queue;
}

int DestroyReceiveQueue(ibv_srq* base) {
  const auto lock = Lock();
  auto* queue = static_cast<ReceiveQueue*>(base);
  return Require(queue->users == 0, "a receive queue was destroyed in use") ? Delete(queue) : EBUSY;
}

ibv_qp* CreateQueuePair(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  const auto lock = Lock();
  const DeviceSpec& spec = SpecOf(domain->context);
  if (wanted->qp_type != IBV_QPT_RC || wanted->cap.max_inline_data > spec.max_inline ||
      static_cast<int>(wanted->cap.max_send_wr) > spec.max_send_queue) {
    return Refuse(EINVAL);
  }
  auto* queue_pair = NewIn<QueuePair>(domain);
  queue_pair->send_cq = wanted->send_cq;
  queue_pair->recv_cq = wanted->recv_cq;
  queue_pair->srq = wanted->srq;
  queue_pair->capacity = wanted->cap;
  ++static_cast<CompletionQueue*>(wanted->send_cq)->users;
  if (wanted->srq != nullptr) ++static_cast<ReceiveQueue*>(wanted->srq)->users;
  ++queue_pair->owner().counters.queue_pairs;
  // A number is used again as soon as it is free.
  uint32_t& number = TheFabric().lowest_free_number;
  while (TheFabric().queue_pairs.contains(number)) ++number;
  queue_pair->qp_num = number;
  return TheFabric().queue_pairs[queue_pair->qp_num] = queue_pair;
}

bool IsValidPath(const QueuePair& queue_pair, const ibv_qp_attr& wanted) {
  const PortSpec& port = queue_pair.port();
  const ibv_ah_attr& route = wanted.ah_attr;
  const bool roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  return Require(wanted.path_mtu <= port.mtu, "the path MTU exceeds the port's") &&
         Require(route.port_num == queue_pair.initial.port_num, "the route is on another port") &&
         Require(route.is_global != 0 || !(roce || port.needs_global_route),
                 "this port needs a global route") &&
         Require(route.is_global == 0 || port.gids.contains(route.grh.sgid_index),
                 "the source GID is a hole") &&
         Require(roce || route.dlid != 0, "InfiniBand needs a LID") &&
         Require(wanted.max_dest_rd_atomic <= queue_pair.owner().spec.max_reads, "too many reads");
}

// The masks are those that ibv_modify_qp(3) requires of a reliable connection.
int ModifyQueuePair(ibv_qp* base, ibv_qp_attr* wanted, int mask) {
  const auto lock = Lock();
  auto& queue_pair = *static_cast<QueuePair*>(base);
  const auto follows = [&](ibv_qp_state before, int required) {
    return Require(queue_pair.state == before, "no such change of state") &&
           Require(mask == (IBV_QP_STATE | required), "wrong attribute mask");
  };
  if (wanted->qp_state == IBV_QPS_INIT) {
    if (!follows(IBV_QPS_RESET, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)) {
      return EINVAL;
    }
    queue_pair.initial = *wanted;
  } else if (wanted->qp_state == IBV_QPS_RTR) {
    // On RoCE the kernel first asks the network for the peer's MAC address.
    if (queue_pair.owner().cut && queue_pair.port().link_layer == IBV_LINK_LAYER_ETHERNET) {
      return ETIMEDOUT;
    }
    // The port has lost its addresses since the caller looked.
    if (queue_pair.owner().moved_gids && wanted->ah_attr.is_global != 0 &&
        !queue_pair.port().gids.contains(wanted->ah_attr.grh.sgid_index)) {
      return ENODATA;
    }
    if (!follows(IBV_QPS_INIT, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ||
        !IsValidPath(queue_pair, *wanted)) {
      return EINVAL;
    }
    if (wanted->ah_attr.is_global != 0 &&
        queue_pair.port().gids.at(wanted->ah_attr.grh.sgid_index).is_foreign) {
      return ENODEV;
    }
    queue_pair.receiving = *wanted;
  } else if (wanted->qp_state == IBV_QPS_RTS) {
    if (!follows(IBV_QPS_RTR, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                                  IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT) ||
        !Require(wanted->max_rd_atomic <= queue_pair.owner().spec.max_reads, "too many reads") ||
        !Require(wanted->retry_cnt < 7 && wanted->timeout != 0, "retries would never end")) {
      return EINVAL;
    }
    queue_pair.sending = queue_pair.owner().last_attributes = *wanted;
    queue_pair.owner().last_attributes.ah_attr = queue_pair.receiving.ah_attr;
  } else {
    if (!Require(wanted->qp_state == IBV_QPS_ERR, "no such change of state")) return EINVAL;
    EnterErrorState(queue_pair);
  }
  queue_pair.state = wanted->qp_state;
  return 0;
}

// Discards the queue pair's completions, as mlx5 does.
int DestroyQueuePair(ibv_qp* base) {
  const auto lock = Lock();
  auto* queue_pair = static_cast<QueuePair*>(base);
  bool lost_buffers = queue_pair->filling.has_value();
  for (ibv_cq* queue : {base->send_cq, base->recv_cq}) {
    std::erase_if(static_cast<CompletionQueue*>(queue)->entries, [&](const auto& entry) {
      if (entry.completion.qp_num != base->qp_num) return false;
      lost_buffers |= entry.frees_up_to == 0;
      return true;
    });
  }
  Require(!lost_buffers || base->srq == nullptr,
          "buffers of the shared receive queue were lost with a queue pair");
  Require(queue_pair->unacknowledged == 0,
          "destroying would wait for ever for unacknowledged events");
  std::erase_if(ContextOf(base->context).events, [&](const ibv_async_event& event) {
    return event.element.qp == base && TakeEvent(base->context->async_fd, true);
  });
  --static_cast<CompletionQueue*>(base->send_cq)->users;
  if (base->srq != nullptr) --static_cast<ReceiveQueue*>(base->srq)->users;
  --queue_pair->owner().counters.queue_pairs;
  TheFabric().queue_pairs.erase(base->qp_num);
  TheFabric().lowest_free_number = std::min(TheFabric().lowest_free_number, base->qp_num);
  return Delete(queue_pair);
}

int ForkInit() {
  const auto lock = Lock();
  TheFabric().fork_safe = true;
  return 0;
}

const char* StatusText(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "other error";
}

}  // namespace

bool Require(bool obeyed, const char* rule) {
  if (!obeyed) ADD_FAILURE() << "verbs misused: " << rule;
  return obeyed;
}

const Library& TheLibrary() {
  static const Library library{.fork_init = ForkInit,
                               .is_fork_initialized = [] { return IBV_FORK_DISABLED; },
                               .get_device_list = GetDeviceList,
                               .free_device_list = [](ibv_device** list) { delete[] list; },
                               .open_device = OpenDevice,
                               .close_device = CloseDevice,
                               .query_device = QueryDevice,
                               .query_pkey = QueryPartitionKey,
                               .query_gid_ex = QueryGid,
                               .get_async_event = GetAsyncEvent,
                               .ack_async_event = AckAsyncEvent,
                               .alloc_pd = AllocDomain,
                               .dealloc_pd = DeallocDomain,
                               .reg_mr_iova2 = Register,
                               .reg_dmabuf_mr = RegisterDmaBuf,
                               .dereg_mr = Deregister,
                               .create_comp_channel = CreateChannel,
                               .destroy_comp_channel = DestroyChannel,
                               .create_cq = CreateCompletionQueue,
                               .destroy_cq = DestroyCompletionQueue,
                               .get_cq_event = GetCompletionEvent,
                               .ack_cq_events = AckCompletionEvents,
                               .create_srq = CreateReceiveQueue,
                               .destroy_srq = DestroyReceiveQueue,
                               .create_qp = CreateQueuePair,
                               .modify_qp = ModifyQueuePair,
                               .destroy_qp = DestroyQueuePair,
                               .wc_status_str = StatusText,
                               .event_type_str = [](ibv_event_type) { return "fatal event"; }};
  return library;
}

}  // namespace hccl::verbs::mock
