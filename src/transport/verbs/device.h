// What all of a transport's queue pairs on one port share: completion queues and receive buffers.
//
// The shared receive queue (SRQ) holds a buffer for every credit that peers have, up to a budget.
// Past that it is a window, refilled at each poll from a pool that grows to hold the unread frames.
// A sender that finds it empty gets an RNR NAK and retries, so it waits for this end to poll, and
// never for a lane to be read. On a device without an SRQ, each queue pair has such a window.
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

  // Makes room in the shared queues for one more queue pair, and returns its attributes.
  StatusOr<ibv_qp_init_attr> MakeRoom();
  void Add(ibv_qp& handle, QueuePair& queue_pair);
  // The caller destroys the queue pair next.
  void Remove(const ibv_qp& handle);
  QueuePair* Find(uint32_t number) const {
    const auto found = queue_pairs_.find(number);
    return found == queue_pairs_.end() ? nullptr : found->second.queue_pair;
  }
  bool in_use() const { return !queue_pairs_.empty(); }

  // The buffer that a completion, even a failed one, took off the receive queue. Null if the
  // completion is a send queue's, or if its buffer was given back with its queue pair.
  Buffer* TakeReceived(const ibv_wc& completion);
  void GiveBackReceived(Buffer* buffer) {
    --held_;
    common_.receive_pool.GiveBack(buffer);
  }
  // Unread frames may outlast their queue pairs, and so use up what is promised to the others.
  bool wants_receives() const {
    if (receive_queue_ == nullptr) return !unfilled_.empty();
    return posted_ < window_ && (held_ < promised() || (posted_ < kSpareReceives && in_use()));
  }
  Status RefillReceiveQueue();
  // An error while unread frames fill every receive buffer of some queue, and no more can be
  // pinned.
  Status CanReceive() const;

  // A failure of the device or of a shared queue is permanent.
  const Status& failure() const { return failure_; }
  void Fail(const Status& cause);

  CommonState& common() const { return common_; }
  int index() const { return index_; }
  Port& port() { return port_; }
  ibv_pd* domain() const { return domain_; }
  const CompletionQueues& completions() const { return completions_; }
  uint32_t send_queue_depth() const { return send_queue_depth_; }

  // Messages that carry only an ack need no credit, but each takes a buffer until the next poll.
  static constexpr size_t kSpareReceives = 8;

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
  struct Member {
    QueuePair* queue_pair;
    ibv_qp* handle;
    std::vector<Buffer*> receives;  // Those that are posted to its own queue.
  };

  Device(CommonState& common, int index, Port port, ibv_pd* domain);
  Status CreateQueues(size_t sharers);
  bool CreateSharedReceiveQueue(size_t sharers);
  // A send queue and a receive queue must fit one completion queue together.
  size_t LongestQueue(int limit) const { return std::min(limit, port_.limits.max_cqe / 2); }
  // Posts some buffers to the member's own queue, or to the SRQ if it is null. Returns how many.
  StatusOr<size_t> PostReceives(Member* member);
  // The most receive buffers, posted or unread, that the peers can need.
  size_t promised() const {
    return in_use() ? queue_pairs_.size() * frames_per_link_ + kSpareReceives : 0;
  }

  CommonState& common_;
  const int index_;
  Port port_;
  ibv_pd* const domain_;
  const size_t frames_per_link_;
  // Each is destroyed before those above it, which it uses.
  CompletionQueues completions_;
  Owned<ibv_srq> receive_queue_;  // Null on a device that has none.
  HashMap<uint32_t, Member> queue_pairs_;
  std::vector<uint32_t> unfilled_;  // The queue pairs whose own receive queues have room.
  Status failure_;

  uint32_t send_queue_depth_ = 0;
  size_t window_ = 0;  // The most receives that are ever posted to one queue.
  size_t posted_ = 0;
  size_t held_ = 0;  // Counts the buffers that are posted or hold unread frames.
};

}  // namespace hccl::verbs
