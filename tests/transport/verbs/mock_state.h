// The objects inside the mock. One mutex guards them all.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <set>

#include "absl/container/inlined_vector.h"
#include "transport/failing_allocations.h"
#include "transport/verbs/mock.h"

namespace hccl::verbs::mock {

inline constexpr int kGidTableSize = 16;

struct Device : ibv_device {
  DeviceSpec spec;
  Counters counters;
  ibv_qp_attr last_attributes{};
  bool cut = false;
  bool cut_at_flush = false;
  bool moved_gids = false;
};

// verbs.h expects the rest of a verbs_context just before each ibv_context.
struct ContextExtension {
  alignas(verbs_context) std::array<std::byte, offsetof(verbs_context, context)> extension;
};

struct Context : ContextExtension, ibv_context {
  Device& owner() const { return *static_cast<Device*>(device); }

  std::deque<ibv_async_event> events;
  int objects = 0;
};

struct Domain : ibv_pd {
  int objects = 0;
};

struct Region : ibv_mr {
  int access;
  std::span<std::byte> mapping;  // If it is a GPU's. It ends with the region's data.
};

struct Channel : ibv_comp_channel {
  std::deque<ibv_cq*> events;
};

struct CompletionQueue : ibv_cq {
  enum class Armed : uint8_t { kNo, kForSolicited, kForAny };
  struct Entry {
    ibv_wc completion;
    uint64_t frees_up_to;  // Of the send queue's requests. Zero for a receive.
  };

  std::deque<Entry> entries;
  Armed armed = Armed::kNo;
  int unacknowledged = 0;
  int users = 0;
};

struct Receive {
  uint64_t id;
  ibv_sge piece;
};

struct ReceiveQueue : ibv_srq {
  std::deque<Receive> receives;
  size_t capacity;
  int users = 0;
};

struct Request {
  ibv_send_wr work;  // Without its pointers.
  ibv_sge piece;
  absl::InlinedVector<std::byte, 96> inline_bytes;
  uint64_t place;                        // Counted from 1.
  std::optional<ibv_wc_status> outcome;  // On the clock, once it has been acknowledged.
};

struct QueuePair : ibv_qp {
  Device& owner() const { return static_cast<Context*>(context)->owner(); }
  const PortSpec& port() const { return owner().spec.ports[initial.port_num - 1]; }

  std::deque<Receive>& receives() {
    return srq != nullptr ? static_cast<ReceiveQueue*>(srq)->receives : own_receives;
  }

  ibv_qp_cap capacity;
  std::deque<Receive> own_receives;
  ibv_qp_attr initial, receiving, sending;  // As given on the way to INIT, RTR and RTS.
  std::deque<Request> requests;
  uint64_t posted = 0;
  uint64_t freed = 0;
  std::optional<Receive> filling;  // Taken from its receive queue for a message half arrived.
  bool last_receive_due = false;
  int unacknowledged = 0;
};

struct UnflushedWrite {
  const Region* region;
  std::vector<std::byte> bytes;
};

struct DelayedWrite {
  uint32_t queue_pair;
  ibv_sge target;
  std::vector<std::byte> bytes;
};

struct GpuMemory {
  std::span<std::byte> addresses;
  int file;
};

struct Fabric {
  std::mutex mutex;
  std::condition_variable work_posted;
  std::list<Device> devices;
  std::vector<Context*> contexts;
  std::map<uint32_t, Region*> regions;  // By local key. Keys are never used again.
  std::map<uint32_t, QueuePair*> queue_pairs;
  std::vector<GpuMemory> gpu_memory;
  std::map<uint64_t, UnflushedWrite> unflushed;  // By address.
  uint32_t next_key = 0x100;
  bool fork_safe = false;
  bool held = false;
  bool timed = false;
  uint64_t completions = 0;
  bool at_once = false;
  std::set<uint32_t> busy;          // The queue pairs that may have a step to take.
  uint32_t lowest_free_number = 2;  // All lower numbers of queue pairs are taken.
  std::vector<DelayedWrite> delayed_writes;
  std::function<void(std::span<std::byte>)> corrupt;
};
Fabric& TheFabric();
struct FabricLock : std::unique_lock<std::mutex> {
  AllocationsFail fail{false};
};
inline FabricLock Lock() { return {std::unique_lock(TheFabric().mutex)}; }

// Fails the test unless `obeyed`, which it returns.
bool Require(bool obeyed, const char* rule);
ibv_gid ParseGid(const std::string& address);

// The data path, in mock_traffic.cc.
void InstallDataPath(ibv_context_ops& operations);
void EnterErrorState(QueuePair& queue_pair);
void Raise(Context& context, const ibv_async_event& event);
// The other end of the connection, or null if packets would be lost.
QueuePair* PeerOf(const QueuePair& queue_pair);
// The first half of a send. Returns false if the peer has posted no receive.
bool TakeReceive(QueuePair& queue_pair, QueuePair& peer);
ibv_wc_status CarryOut(QueuePair& queue_pair, QueuePair& peer, const Request& request);
// Ends the oldest request.
void FinishRequest(QueuePair& queue_pair, ibv_wc_status status);

// In mock_timing.cc.
void TransmitInTime(QueuePair& queue_pair, Request& request);

}  // namespace hccl::verbs::mock
