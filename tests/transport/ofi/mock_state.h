// The mock's objects. One mutex guards them all.
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <map>
#include <mutex>
#include <random>
#include <set>

#include "transport/failing_allocations.h"
#include "transport/ofi/mock.h"

namespace hccl::ofi::mock {

struct Port;

struct Fabric : fid_fabric {
  int children = 0;
};

struct Domain : fid_domain {
  Fabric* parent = nullptr;
  int children = 0;
  std::string name;
  bool has_shm = false;
};

struct Memory : fid_mr {
  Domain* parent = nullptr;
  std::span<const std::byte> bytes;
  uint64_t access = 0;
  uint64_t true_key = 0;
  Port* bound = nullptr;
  bool enabled = false;
};

struct Addresses : fid_av {
  Domain* parent = nullptr;
  std::vector<uint64_t> names;
};

struct Queue : fid_cq {
  Domain* parent = nullptr;
  Port* port = nullptr;
  std::vector<fi_cq_err_entry> entries;
  int event = -1;
  bool armed = false;
};

struct Request {
  std::span<std::byte> bytes;
  const Memory* memory;
  void* context;
};

struct Message {
  std::vector<std::byte> bytes;
  int number;
  uint64_t from;
};

struct Port : fid_ep {
  Domain* parent = nullptr;
  Addresses* addresses = nullptr;
  Queue* queue = nullptr;
  uint64_t name = 0;
  bool enabled = false;
  std::vector<Request> receives;
  std::vector<Message> arrived;
  int latest_received = 0;
  std::set<void*> contexts;
  std::set<uint64_t> handshakes;  // The ports whose traffic this one's progress has handled.
  size_t transfers = 0;
  bool refusing = false;
  int grace = 0;  // Requests that will not be refused at random.
};

struct Transfer {
  Port* from;
  uint64_t to;
  Request request;
  int number;
  bool is_read;
  uint64_t address;
  uint64_t key;
};

struct World {
  Traits traits;
  Faults faults;
  Counts counts;
  std::mt19937 random{1};
  uint64_t last_name = 0;
  std::map<uint64_t, Port*> ports;
  std::set<const Memory*> memories;
  std::vector<Transfer> transfers;
};

inline World world;
inline std::mutex world_mutex;
struct WorldLock {
  std::lock_guard<std::mutex> lock{world_mutex};
  AllocationsFail fail{false};
};

template <typename T>
T& As(void* object) {
  return *static_cast<T*>(object);
}
inline bool Requires(int mr_mode) { return (world.traits.mr_mode & mr_mode) != 0; }

// In mock_traffic.cc.
extern fi_ops_msg message_calls;
extern fi_ops_rma rma_calls;
extern fi_ops_cq queue_calls;
int TryWait(fid_fabric* fabric, fid** queues, int count);

}  // namespace hccl::ofi::mock
