// The mock's discovery, and the making and closing of its objects.
#include <arpa/inet.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "gtest/gtest.h"
#include "transport/ofi/mock_state.h"

namespace hccl::ofi::mock {
namespace {

struct WholeInfo : fi_info {
  fi_tx_attr transmit;
  fi_rx_attr receive;
  fi_ep_attr endpoint;
  fi_domain_attr domain;
  fi_fabric_attr fabric;
  sockaddr_in6 source;
  fid_nic card;
  fi_link_attr link;
};

fi_info* Duplicate(const fi_info* original) {
  auto* info = original != nullptr ? new WholeInfo(*static_cast<const WholeInfo*>(original))
                                   : new WholeInfo();
  info->next = nullptr;
  info->tx_attr = &info->transmit;
  info->rx_attr = &info->receive;
  info->ep_attr = &info->endpoint;
  info->domain_attr = &info->domain;
  info->fabric_attr = &info->fabric;
  info->src_addr = &info->source;
  info->card.link_attr = &info->link;
  if (info->nic != nullptr) info->nic = &info->card;
  for (char** text : {&info->domain.name, &info->fabric.name, &info->fabric.prov_name}) {
    if (*text != nullptr) *text = strdup(*text);
  }
  return info;
}

void FreeInfos(fi_info* first) {
  while (first != nullptr) {
    auto* info = static_cast<WholeInfo*>(std::exchange(first, first->next));
    for (char* text : {info->domain.name, info->fabric.name, info->fabric.prov_name}) free(text);
    delete info;
  }
}

int GetInfo(uint32_t version, const char*, const char*, uint64_t, const fi_info* hints,
            fi_info** first) {
  const Traits& traits = world.traits;
  if (version > traits.version) return -FI_ENOSYS;
  world.counts.api_version = version;
  if ((traits.mode & ~hints->mode) != 0 || (traits.mr_mode & ~hints->domain_attr->mr_mode) != 0 ||
      hints->ep_attr->type != FI_EP_RDM || hints->tx_attr->msg_order != 0 ||
      hints->domain_attr->data_progress == FI_PROGRESS_AUTO) {
    return -FI_ENODATA;
  }
  *first = nullptr;
  fi_info** next = first;
  for (const Offer& offer : traits.offers) {
    const char* wanted = hints->fabric_attr->prov_name;
    if (wanted != nullptr && offer.provider != wanted) continue;
    fi_info* info = *next = Duplicate(nullptr);
    next = &info->next;
    // These are secondary capabilities, which a provider returns unasked.
    info->caps = hints->caps | FI_REMOTE_COMM;
    if ((hints->caps & FI_REMOTE_COMM) == 0) info->caps |= FI_LOCAL_COMM;
    if (offer.gigabits > 0) {
      info->nic = &static_cast<WholeInfo*>(info)->card;
      info->nic->link_attr->speed = offer.gigabits * 1'000'000'000;
    }
    info->tx_attr->inject_size = traits.inject_bytes;
    info->mode = traits.mode;
    info->addr_format = offer.ipv6.empty() ? FI_ADDR_EFA : FI_SOCKADDR_IN6;
    inet_pton(AF_INET6, offer.ipv6.c_str(), &As<sockaddr_in6>(info->src_addr).sin6_addr);
    info->tx_attr->size = info->rx_attr->size = traits.queue_size;
    info->ep_attr->max_msg_size = traits.largest_message;
    info->domain_attr->mr_mode = traits.mr_mode;
    info->domain_attr->mr_key_size = traits.key_bytes;
    info->domain_attr->name = strdup(offer.domain.c_str());
    info->fabric_attr->name = strdup(offer.fabric.c_str());
    info->fabric_attr->prov_name = strdup(offer.provider.c_str());
  }
  return *first != nullptr ? 0 : -FI_ENODATA;
}

// Each says whether the object can go, and unties it from the others.

bool Untie(Fabric& fabric) { return fabric.children == 0; }
bool Untie(Domain& domain) { return domain.children == 0; }

bool Untie(Addresses& addresses) {
  return std::none_of(world.ports.begin(), world.ports.end(),
                      [&](const auto& entry) { return entry.second->addresses == &addresses; });
}

bool Untie(Queue& queue) {
  if (queue.port == nullptr && queue.event >= 0) close(queue.event);
  return queue.port == nullptr;
}

bool Untie(Memory& memory) {
  for (const auto& [name, port] : world.ports) {
    for (const Request& receive : port->receives) {
      if (receive.memory == &memory) return false;
    }
  }
  // This aborts what uses it.
  std::erase_if(world.transfers,
                [&](const Transfer& each) { return each.request.memory == &memory; });
  world.counts.registered_bytes -= memory.bytes.size();
  world.memories.erase(&memory);
  return true;
}

bool Untie(Port& port) {
  for (const Memory* memory : world.memories) {
    if (memory->bound == &port) return false;
  }
  std::erase_if(world.transfers, [&](const Transfer& each) { return each.from == &port; });
  if (port.queue != nullptr) port.queue->port = nullptr;
  world.ports.erase(port.name);
  return true;
}

template <typename T>
int CloseOne(fid* handle) {
  const WorldLock lock;
  T& object = As<T>(handle);
  if (!Untie(object))
    return -FI_EBUSY;  // It leaks, which fails the test, unless it is tried again.
  if constexpr (!std::is_same_v<T, Fabric>) --object.parent->children;
  --world.counts.objects;
  delete &object;
  return 0;
}

template <typename T>
int Bind(fid* handle, fid* other, uint64_t flags) {
  const WorldLock lock;
  T& object = As<T>(handle);
  if constexpr (std::is_same_v<T, Memory>) {
    EXPECT_TRUE(Requires(FI_MR_ENDPOINT));
    object.bound = &As<Port>(other);
  } else if constexpr (std::is_same_v<T, Port>) {
    EXPECT_FALSE(object.enabled);
    if (other->fclass == FI_CLASS_AV) {
      object.addresses = &As<Addresses>(other);
    } else {
      EXPECT_EQ(flags, FI_TRANSMIT | FI_RECV);
      object.queue = &As<Queue>(other);
      object.queue->port = &object;
    }
  }
  return 0;
}

template <typename T>
int Control(fid* handle, int command, void* argument) {
  const WorldLock lock;
  T& object = As<T>(handle);
  if constexpr (std::is_same_v<T, Queue>) {
    if (command != FI_GETWAIT || object.event < 0) return -FI_ENODATA;
    As<int>(argument) = object.event;
  } else if constexpr (std::is_same_v<T, Memory>) {
    if (command != FI_ENABLE || object.bound == nullptr) return -FI_EINVAL;
    object.enabled = true;
    object.key = object.true_key;
  } else if constexpr (std::is_same_v<T, Port>) {
    if (command != FI_ENABLE || object.queue == nullptr || object.addresses == nullptr)
      return -FI_EINVAL;
    object.enabled = true;
  }
  return 0;
}

template <typename T>
T* NewObject(size_t kind, void* parent) {
  static fi_ops calls{
      .size = sizeof(fi_ops), .close = CloseOne<T>, .bind = Bind<T>, .control = Control<T>};
  auto* object = new T();
  object->fid = {.fclass = kind, .ops = &calls};
  if constexpr (!std::is_same_v<T, Fabric>) {
    object->parent = static_cast<decltype(object->parent)>(parent);
    ++object->parent->children;
  }
  ++world.counts.objects;
  return object;
}

int RegisterMemory(fid* domain, const void* start, size_t size, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t, fid_mr** out, void*) {
  const WorldLock lock;
  EXPECT_EQ(offset, 0U);
  if (world.counts.registered_bytes + size > world.faults.most_registered_bytes) return -FI_ENOMEM;
  if (Requires(FI_MR_PROV_KEY)) key = ++world.last_name;
  if (world.traits.key_bytes < 8 && key >> 8 * world.traits.key_bytes != 0) return -FI_EKEYREJECTED;
  for (const Memory* other : world.memories) {
    if (other->parent == &As<Domain>(domain) && other->true_key == key) return -FI_ENOKEY;
  }
  auto* memory = NewObject<Memory>(FI_CLASS_MR, domain);
  memory->bytes = {static_cast<const std::byte*>(start), size};
  memory->access = access;
  memory->mem_desc = memory;
  memory->true_key = key;
  memory->enabled = !Requires(FI_MR_ENDPOINT);
  memory->key = memory->enabled ? key : FI_KEY_NOTAVAIL;
  ++world.counts.registrations;
  world.counts.registered_bytes += size;
  world.memories.insert(memory);
  *out = memory;
  return 0;
}

int InsertAddress(fid_av* table, const void* address, size_t, fi_addr_t* out, uint64_t, void*) {
  const WorldLock lock;
  std::vector<uint64_t>& names = As<Addresses>(table).names;
  *out = names.size();
  std::memcpy(&names.emplace_back(), address, sizeof(uint64_t));
  return 1;
}

int OpenAddresses(fid_domain* domain, fi_av_attr* attributes, fid_av** out, void*) {
  const WorldLock lock;
  EXPECT_EQ(attributes->type, FI_AV_TABLE);
  static fi_ops_av calls{.size = sizeof calls, .insert = InsertAddress};
  *out = NewObject<Addresses>(FI_CLASS_AV, domain);
  (*out)->ops = &calls;
  return 0;
}

int OpenQueue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** out, void*) {
  const WorldLock lock;
  EXPECT_EQ(attributes->format, FI_CQ_FORMAT_MSG);
  EXPECT_GE(attributes->size, 2 * world.traits.queue_size);
  const Wait wait = world.traits.wait;
  if (attributes->wait_obj == FI_WAIT_FD && wait != Wait::kDescriptor &&
      (wait == Wait::kNone || As<Domain>(domain).has_shm)) {
    return -FI_ENOSYS;
  }
  auto* queue = NewObject<Queue>(FI_CLASS_CQ, domain);
  queue->ops = &queue_calls;
  if (attributes->wait_obj == FI_WAIT_FD) queue->event = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  queue->armed = queue->event >= 0 && wait == Wait::kDescriptorNeverCleared;
  *out = queue;
  return 0;
}

int GetName(fid* handle, void* address, size_t* length) {
  const Port& port = As<Port>(handle);
  EXPECT_TRUE(port.enabled);
  const size_t bytes = world.traits.address_bytes;
  if (std::exchange(*length, bytes) < bytes) return -FI_ETOOSMALL;
  std::memset(address, 0, bytes);
  std::memcpy(address, &port.name, sizeof port.name);
  return 0;
}

int OpenPort(fid_domain* domain, fi_info*, fid_ep** out, void*) {
  const WorldLock lock;
  static fi_ops_cm calls{.size = sizeof calls, .getname = GetName};
  auto* port = NewObject<Port>(FI_CLASS_EP, domain);
  port->cm = &calls;
  port->msg = &message_calls;
  port->rma = &rma_calls;
  port->name = ++world.last_name;
  *out = world.ports[port->name] = port;
  return 0;
}

int OpenDomain(fid_fabric* fabric, fi_info* info, fid_domain** out, void*) {
  const WorldLock lock;
  if (info->domain_attr->name == world.traits.broken_domain) return -FI_ENODEV;
  static fi_ops_domain calls{
      .size = sizeof calls, .av_open = OpenAddresses, .cq_open = OpenQueue, .endpoint = OpenPort};
  static fi_ops_mr memory_calls{.size = sizeof memory_calls, .reg = RegisterMemory};
  auto* domain = NewObject<Domain>(FI_CLASS_DOMAIN, fabric);
  domain->name = info->domain_attr->name;
  domain->has_shm = (info->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) != FI_REMOTE_COMM;
  world.counts.domains_with_shm += domain->has_shm;
  *out = domain;
  (*out)->ops = &calls;
  (*out)->mr = &memory_calls;
  return 0;
}

int OpenFabric(fi_fabric_attr*, fid_fabric** out, void*) {
  const WorldLock lock;
  static fi_ops_fabric calls{.size = sizeof calls, .domain = OpenDomain, .trywait = TryWait};
  *out = NewObject<Fabric>(FI_CLASS_FABRIC, nullptr);
  (*out)->ops = &calls;
  return 0;
}

}  // namespace

// The sources are in libfabric's prov/efa/src: efa_prov_info.c and efa_user_info.c for the
// attributes, rdm/efa_rdm_cq.c for waiting, and rdm/efa_rdm_util.c and rdm/efa_rdm_rma.c for reads.
// Its messages keep no order unless the hints ask for one, and it refuses sends while it backs
// off from a peer. The mock does both for every provider.
Traits Efa(uint32_t version) {
  return {.version = version,
          .offers = {{"efa", "efa", "rdmap0s6-rdm", "", 100}},
          .mode = 0,
          // It takes FI_MR_LOCAL if the application offers it.
          .mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
          .key_bytes = 4,
          .largest_message = SIZE_MAX,
          .queue_size = 256,  // The real size comes from the device.
          .wait = version >= FI_VERSION(2, 5) ? Wait::kDescriptorNeverCleared : Wait::kNone,
          .refuses_receives = false,
          .inject_bytes = 4096,
          .address_bytes = 32,
          .device_reads_since = FI_VERSION(1, 18),
          .most_reads_before_handshake = 16};
}

void Reset(const Traits& traits) {
  EXPECT_EQ(world.counts.objects, 0) << "objects were left open, or closed in the wrong order";
  world = {.traits = traits};
}

Library TheLibrary() {
  return {.version = [] { return world.traits.version; },
          .getinfo = GetInfo,
          .dupinfo = Duplicate,
          .freeinfo = FreeInfos,
          .fabric = OpenFabric,
          .strerror = [](int number) -> const char* { return std::strerror(number); }};
}

Faults& faults() { return world.faults; }
const Counts& counts() { return world.counts; }

}  // namespace hccl::ofi::mock
