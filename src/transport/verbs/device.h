// What all of a transport's queue pairs on one port share: completion queues and receive buffers.
//
// A message is copied out of its buffer, which is then posted again at once. So the shared receive
// queue (SRQ) needs to hold only what peers send between two polls. It grows with the queue pairs,
// up to a budget. A sender that finds it empty gets an RNR NAK and retries. On a device without an
// SRQ, each queue pair has buffers of its own.
#pragma once

#include <memory>
#include <vector>

#include "base/hash_map.h"
#include "transport/verbs/common_state.h"
#include "transport/verbs/completion_queues.h"

namespace hccl::verbs {

class QueuePair;

class Device {
 public:
  // Traffic is expected to spread over `sharers` devices, which divide the budget.
  static StatusOr<std::unique_ptr<Device>> Open(CommonState& common, int index, Port port,
                                                size_t sharers);

  // Makes room in the completion queues for one more queue pair, and returns its attributes.
  StatusOr<ibv_qp_init_attr> MakeRoom();
  void Add(ibv_qp& handle, QueuePair& queue_pair);
  // Posts the receives that a new queue pair needs. It keeps those of its own queue in `own`.
  Status PostReceivesFor(ibv_qp& handle, std::vector<network::Buffer>& own);
  // The caller destroys the queue pair next.
  void Remove(const ibv_qp& handle);
  QueuePair* Find(uint32_t number) const {
    const auto found = queue_pairs_.find(number);
    return found == queue_pairs_.end() ? nullptr : found->second;
  }
  bool in_use() const { return !queue_pairs_.empty(); }

  bool has_shared_queue() const { return receive_queue_ != nullptr; }
  // Posts a buffer to the SRQ, or else to the queue pair. Its address is the receive's wr_id.
  Status PostReceive(const network::BufferPool::Slot& buffer, ibv_qp* handle);

  // A failure of the device or of a shared queue is permanent.
  const Status& failure() const { return failure_; }
  void Fail(const Status& cause);

  CommonState& common() const { return common_; }
  int index() const { return index_; }
  Port& port() { return port_; }
  ibv_pd* domain() const { return domain_; }
  const CompletionQueues& completions() const { return completions_; }
  uint32_t send_queue_depth() const { return send_queue_depth_; }
  uint32_t LocalKeyOf(const network::BufferPool::Slot& buffer) const {
    return static_cast<uint32_t>(buffer.registration->nics[index_].local_key);
  }

  bool armed = false;  // Its completion channel may hold an event.

  // A closing link has to read the shared queues, but may not allocate, as handling another link's
  // failure would. So it leaves what is not its own here, in room that has been reserved.
  struct Event {
    ibv_event_type type;
    uint32_t subject;  // The number of a queue pair or a port.
  };
  std::vector<ibv_wc> unhandled_completions;
  std::vector<Event> unhandled_events;

 private:
  Device(CommonState& common, int index, Port port, ibv_pd* domain, size_t sharers);
  Status CreateQueues();
  // A send queue and a receive queue must fit one completion queue together.
  size_t LongestQueue(int limit) const { return std::min(limit, port_.limits.max_cqe / 2); }
  // A device gets twice its share, because small frames are not striped and other rails may fail.
  size_t ShareOf(size_t buffers) const { return std::min(buffers, 2 * buffers / sharers_); }
  Status PostUpTo(size_t count, std::vector<network::Buffer>& posted, ibv_qp* handle);

  CommonState& common_;
  const int index_;
  Port port_;
  ibv_pd* const domain_;
  const size_t sharers_;
  const size_t frames_per_link_;
  // Each is destroyed before those above it, which it uses.
  std::vector<network::Buffer> shared_receives_;
  CompletionQueues completions_;
  Owned<ibv_srq> receive_queue_;  // Null on a device that has none.
  HashMap<uint32_t, QueuePair*> queue_pairs_;
  Status failure_;

  uint32_t send_queue_depth_ = 0;
  size_t receive_queue_depth_ = 0;  // That of the SRQ, or else of each queue pair.
};

}  // namespace hccl::verbs
