// The mock's messages, reads and completions.
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "gtest/gtest.h"
#include "transport/ofi/mock_state.h"

namespace hccl::ofi::mock {
namespace {

constexpr char kScribble = 0x5c;

bool OneIn(uint32_t n) { return world.random() % n == 0; }

template <typename T>
T TakeAny(std::vector<T>& items) {
  std::swap(items[world.random() % items.size()], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

size_t ContextBytes() {
  if ((world.traits.mode & FI_CONTEXT2) != 0) return sizeof(fi_context2);
  return (world.traits.mode & FI_CONTEXT) != 0 ? sizeof(fi_context) : 0;
}

bool Allows(const Memory& memory, const Port& port, const std::byte* start, size_t size,
            uint64_t access) {
  return memory.parent == port.parent && memory.enabled && (memory.access & access) == access &&
         start >= memory.bytes.data() && start + size <= memory.bytes.data() + memory.bytes.size();
}

void Notify(Port& port) {
  if (std::exchange(port.queue->armed, false)) eventfd_write(port.queue->event, 1);
}

bool Refuses(Port& port, size_t queued) {
  port.refusing |= port.grace-- <= 0 && OneIn(8);
  const bool refuses = port.refusing || queued == world.traits.queue_size;
  world.counts.refusals += refuses;
  return refuses;
}

Request Admit(Port& port, const void* buffer, size_t size, void* descriptor, uint64_t access,
              void* context) {
  EXPECT_TRUE(port.enabled);
  EXPECT_LE(size, world.traits.largest_message);
  auto* start = static_cast<std::byte*>(const_cast<void*>(buffer));
  const auto* memory = static_cast<const Memory*>(descriptor);
  if (memory != nullptr || Requires(FI_MR_LOCAL)) {
    EXPECT_TRUE(world.memories.contains(memory) && Allows(*memory, port, start, size, access))
        << "the descriptor does not cover the buffer";
  }
  EXPECT_TRUE(port.contexts.insert(context).second) << "the context is in use";
  std::memset(context, kScribble, ContextBytes());
  return {{start, size}, memory, context};
}

void Complete(Port& port, const Request& request, size_t length, int error) {
  port.queue->entries.push_back({.op_context = request.context, .len = length, .err = error});
  Notify(port);
}

// The context is the application's again.
void HandBack(Port& port, void* context) {
  const std::string_view scratch(static_cast<const char*>(context), ContextBytes());
  EXPECT_EQ(scratch.find_first_not_of(kScribble), scratch.npos) << "a context was overwritten";
  port.contexts.erase(context);
}

bool AwaitsHandshake(const Transfer& transfer) {
  const auto target = world.ports.find(transfer.to);
  return transfer.is_read &&
         (target == world.ports.end() || !target->second->handshakes.contains(transfer.from->name));
}

bool NeedsTargetsProgress(const Transfer& transfer) {
  return AwaitsHandshake(transfer) ||
         (transfer.is_read && world.counts.api_version < world.traits.device_reads_since);
}

ssize_t PostTransfer(Transfer transfer, fi_addr_t peer, const void* buffer, size_t size,
                     void* descriptor, void* context) {
  const WorldLock lock;
  Port& port = *transfer.from;
  if (world.faults.refuse_for_ever || Refuses(port, port.transfers)) return -FI_EAGAIN;
  transfer.to = port.addresses->names.at(peer);
  const auto is_queued = [&](const Transfer& each) {
    return each.from == &port && AwaitsHandshake(each);
  };
  if (is_queued(transfer) &&
      std::cmp_greater_equal(std::ranges::count_if(world.transfers, is_queued),
                             world.traits.most_reads_before_handshake)) {
    ++world.counts.refusals;
    return -FI_EAGAIN;
  }
  transfer.request =
      Admit(port, buffer, size, descriptor, transfer.is_read ? FI_READ : FI_SEND, context);
  transfer.number = transfer.is_read ? 0 : ++world.counts.sends;
  if (transfer.is_read) world.counts.last_reader = port.parent->name;
  world.transfers.push_back(transfer);
  ++port.transfers;
  if (world.ports.contains(transfer.to)) Notify(*world.ports[transfer.to]);
  return 0;
}

ssize_t PostSend(fid_ep* port, const void* buffer, size_t size, void* descriptor, fi_addr_t peer,
                 void* context) {
  return PostTransfer({.from = &As<Port>(port)}, peer, buffer, size, descriptor, context);
}

ssize_t PostRead(fid_ep* port, void* buffer, size_t size, void* descriptor, fi_addr_t peer,
                 uint64_t address, uint64_t key, void* context) {
  return PostTransfer({.from = &As<Port>(port), .is_read = true, .address = address, .key = key},
                      peer, buffer, size, descriptor, context);
}

ssize_t PostReceive(fid_ep* endpoint, void* buffer, size_t size, void* descriptor, fi_addr_t,
                    void* context) {
  const WorldLock lock;
  Port& port = As<Port>(endpoint);
  const size_t posted = port.receives.size();
  if (world.traits.refuses_receives ? Refuses(port, posted) : posted == world.traits.queue_size) {
    return -FI_EAGAIN;
  }
  port.receives.push_back(Admit(port, buffer, size, descriptor, FI_RECV, context));
  if (!port.arrived.empty()) Notify(port);
  return 0;
}

int ServeRead(const Transfer& read, const Port& target) {
  const std::span<std::byte> into = read.request.bytes;
  for (const Memory* memory : world.memories) {
    if (memory->parent != target.parent || memory->true_key != read.key) continue;
    const uint64_t offset =
        read.address -
        (Requires(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(memory->bytes.data()) : 0);
    if (offset > memory->bytes.size() ||
        !Allows(*memory, target, memory->bytes.data() + offset, into.size(), FI_REMOTE_READ)) {
      break;
    }
    std::memcpy(into.data(), memory->bytes.data() + offset, into.size());
    world.counts.bytes_read += into.size();
    world.counts.bytes_read_by[read.from->parent->name] += into.size();
    return 0;
  }
  return FI_EACCES;
}

std::optional<Cut> CutOf(const Transfer& transfer) {
  const auto target = world.ports.find(transfer.to);
  for (const auto& [domain, cut] : world.faults.cuts) {
    if (domain == transfer.from->parent->name ||
        (target != world.ports.end() && domain == target->second->parent->name)) {
      return cut;
    }
  }
  return std::nullopt;
}

// The places of the transfers that this port's progress can finish.
std::vector<size_t> MovableBy(const Port& port) {
  std::vector<size_t> places;
  for (size_t i = 0; i < world.transfers.size(); ++i) {
    const Transfer& each = world.transfers[i];
    if (CutOf(each) == Cut::kSilent) continue;
    if (each.to == port.name ||
        (each.from == &port && !NeedsTargetsProgress(each) && world.ports.contains(each.to))) {
      places.push_back(i);
    }
  }
  return places;
}

bool MoveOne(const Port& port) {
  std::vector<size_t> places = MovableBy(port);
  if (places.empty()) return false;
  const auto place = world.transfers.begin() + TakeAny(places);
  const Transfer transfer = *place;
  world.transfers.erase(place);
  Port& target = *world.ports[transfer.to];
  if (&target == &port) target.handshakes.insert(transfer.from->name);
  const int error = CutOf(transfer)    ? FI_EHOSTUNREACH
                    : transfer.is_read ? ServeRead(transfer, target)
                                       : std::exchange(world.faults.next_send_error, 0);
  if (!transfer.is_read && error == 0) {
    const std::span<std::byte> bytes = transfer.request.bytes;
    target.arrived.push_back({{bytes.begin(), bytes.end()}, transfer.number, transfer.from->name});
    if (world.faults.alter) world.faults.alter(target.arrived.back().bytes);
    Notify(target);
  }
  --transfer.from->transfers;
  Complete(*transfer.from, transfer.request, 0, error);
  return true;
}

bool MatchOne(Port& port) {
  if (port.arrived.empty() || port.receives.empty() || world.faults.holds_messages) return false;
  const Message message = TakeAny(port.arrived);
  const Request receive = TakeAny(port.receives);
  port.handshakes.insert(message.from);
  world.counts.overtakings += message.number < port.latest_received;
  port.latest_received = std::max(port.latest_received, message.number);
  const size_t length = std::min(message.bytes.size(), receive.bytes.size());
  std::memcpy(receive.bytes.data(), message.bytes.data(), length);
  Complete(port, receive, length,
           length < message.bytes.size() ? FI_ETRUNC
                                         : std::exchange(world.faults.next_receive_error, 0));
  return true;
}

ssize_t ReadQueue(fid_cq* handle, void* out, size_t) {
  const WorldLock lock;
  auto& queue = As<Queue>(handle);
  Port& port = *queue.port;
  port.refusing = false;
  port.grace = 16;
  while (MoveOne(port) + MatchOne(port) > 0 && (queue.entries.empty() || !OneIn(3))) continue;
  // Holding work back is fair only if fi_trywait can tell of it.
  if (queue.entries.empty() || (world.traits.wait == Wait::kDescriptor && OneIn(4)))
    return -FI_EAGAIN;
  if (std::any_of(queue.entries.begin(), queue.entries.end(),
                  [](const fi_cq_err_entry& entry) { return entry.err != 0; })) {
    return -FI_EAVAIL;
  }
  const fi_cq_err_entry entry = TakeAny(queue.entries);
  HandBack(port, entry.op_context);
  As<fi_cq_msg_entry>(out) = {.op_context = entry.op_context, .len = entry.len};
  return 1;
}

ssize_t ReadError(fid_cq* handle, fi_cq_err_entry* out, uint64_t) {
  const WorldLock lock;
  auto& queue = As<Queue>(handle);
  EXPECT_EQ(out->err_data_size, 0U) << "this is an input too";
  const auto failed = std::find_if(queue.entries.begin(), queue.entries.end(),
                                   [](const fi_cq_err_entry& entry) { return entry.err != 0; });
  if (failed == queue.entries.end()) return -FI_EAGAIN;
  *out = *failed;
  queue.entries.erase(failed);
  HandBack(*queue.port, out->op_context);
  if (world.faults.errors_lack_context) out->op_context = nullptr;
  return 1;
}

}  // namespace

fi_ops_msg message_calls{.size = sizeof(fi_ops_msg), .recv = PostReceive, .send = PostSend};
fi_ops_rma rma_calls{.size = sizeof(fi_ops_rma), .read = PostRead};
fi_ops_cq queue_calls{.size = sizeof(fi_ops_cq), .read = ReadQueue, .readerr = ReadError};

int TryWait(fid_fabric*, fid** queues, int) {
  const WorldLock lock;
  auto& queue = As<Queue>(queues[0]);
  if (queue.event < 0) return -FI_EINVAL;
  if (world.traits.wait == Wait::kDescriptorNeverCleared) {
    return queue.entries.empty() ? 0 : -FI_EAGAIN;
  }
  eventfd_t signals = 0;
  eventfd_read(queue.event, &signals);
  const Port& port = *queue.port;
  queue.armed = queue.entries.empty() && MovableBy(port).empty() &&
                (port.arrived.empty() || port.receives.empty());
  return queue.armed ? 0 : -FI_EAGAIN;
}

}  // namespace hccl::ofi::mock
