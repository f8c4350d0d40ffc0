// A strict, in-process mock of libibverbs and the devices behind it.
//
// A use of the verbs that hardware would not forgive fails the running test. Requests are carried
// out late, by later polls or by a thread, and read their source only then. Failed completions
// hold garbage in every field that the manual leaves undefined. What a device writes to a GPU
// arrives only once it has read from the same registration.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "transport/verbs/library.h"

namespace hccl::verbs::mock {

struct Gid {
  std::string address;  // In IPv6 notation.
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
  bool is_foreign = false;  // It is another network namespace's, and cannot be connected from.
};

struct PortSpec {
  ibv_port_state state = IBV_PORT_ACTIVE;
  uint8_t link_layer = IBV_LINK_LAYER_ETHERNET;
  ibv_mtu mtu = IBV_MTU_4096;
  uint32_t speed = 128;  // 100 Gb/s on each of four lanes.
  uint16_t lid = 0;
  bool needs_global_route = false;
  uint32_t max_message = 1 << 20;
  std::map<int, Gid> gids;  // The other indices are holes.
  std::vector<uint16_t> partition_keys = {0xffff};
};

struct DeviceSpec {
  std::string name;
  std::vector<PortSpec> ports;
  ibv_transport_type transport = IBV_TRANSPORT_IB;
  int network = 0;  // Only devices on one network reach each other.
  uint32_t max_inline = 220;
  int max_send_queue = 1024;
  int max_receive_queue = 4096;  // Of the shared one. With 0 there is none.
  int max_completions = 32767;
  int max_reads = 16;
  bool reports_last_receive = true;
  bool provider_has_srq = true;
  bool hides_flushed_receives = false;  // Only those of a queue pair's own queue.
  bool chains_empty_requests = true;
  bool creates_completion_queues = true;
  bool takes_dma_buf = true;
  bool has_peer_memory = false;
  bool has_implicit_odp = false;
  bool drops_flushes = false;  // It completes a read from itself without making it.
  uint32_t switch_mtu = 4096;  // Its switch port drops packets with more bytes.
  size_t pinnable_bytes = size_t{1} << 30;
  std::string sysfs_folder;
};

// A device with one active port, whose addresses follow from `host`.
DeviceSpec RoceDevice(std::string name, int host);
DeviceSpec InfinibandDevice(std::string name, int host);

// These make a device behave as its provider in rdma-core does.
DeviceSpec LikeMlx5(DeviceSpec device);
DeviceSpec LikeBnxtRe(DeviceSpec device);
DeviceSpec LikeIrdma(DeviceSpec device);  // Generation 2, as in the E810.

// Replaces the list of devices. None may be open.
void Install(std::vector<DeviceSpec> devices);
const Library& TheLibrary();
int OpenDevices();

// Says that these addresses are a GPU's, with their data in the file from its start. A dma-buf is
// such a file, from where it is positioned.
void AddGpuMemory(std::span<std::byte> addresses, int file);

// What the device at this place in the list has done since Install.
struct Counters {
  std::atomic<size_t> posts, sends, inline_sends, signalled, sent_bytes, writes, reads, read_bytes;
  std::atomic<size_t> not_ready;  // Times that a send found the peer's receive queue empty.
  std::atomic<size_t> completions, opens, registrations;
  // What READs and WRITEs took from or put in this device's memory that is not the user's.
  std::atomic<size_t> buffered_bytes;
  // Into a GPU by READ and by WRITE, and out of one for a peer.
  std::atomic<size_t> gpu_fetched_bytes, gpu_uploaded_bytes, gpu_served_bytes;
  std::atomic<size_t> pinned_bytes, relaxed_bytes, queue_pairs;  // At present.
};
const Counters& CountersOf(int device);

// As last given to one of the device's queue pairs: its route, timeout and retries.
ibv_qp_attr LastAttributesOf(int device);

// While a device is cut off, requests from and to it run out of retries. A message that has begun
// still arrives, though its sender is not told, and a read leaves garbage. If the port goes `down`
// too, that raises events, and its GIDs come back at other indices.
void Cut(int device, bool down = false);
void Mend(int device);
// The packets of the WRITEs that a cut has failed arrive after all, if their queue pair is open.
void DeliverDelayedWrites();
// Cuts the device off just before it next reads from itself.
void CutAtFlush(int device);
// Requests complete as they are posted, and reads and writes move no bytes. For timing the caller.
void CompleteAtOnce();
// From here to StopClock, requests take time on a virtual clock, and only AdvanceClock carries them
// out. No device may be cut, and no queue pair closed.
struct Timing {
  double gigabits = 400;
  double one_way_ns = 2000;
};
void StartClock(const Timing& timing);
// Goes on to the next completion. Returns false if nothing is on its way, as StopClock requires.
bool AdvanceClock();
// Makes AdvanceClock return at this time too.
void PauseClockAt(double ns);
double NowNs();
void StopClock();
// While held, no request makes progress.
void Hold(bool held);
// Carries out every request that can be, held or not.
void RunAllRequests();
// Lets a test corrupt the next message on its way.
void Tamper(std::function<void(std::span<std::byte> message)> corrupt);
// Raises an event on every open context of a device.
void Raise(int device, ibv_event_type event);

}  // namespace hccl::verbs::mock
