// What all of a transport's queue pairs on one port share: a completion queue and a receive queue.
//
// The shared receive queue (SRQ) holds a buffer for every credit that peers have, up to a budget.
// Past that it is a window, refilled at each poll from a pool that grows to hold the unread frames.
// A sender that finds it empty gets an RNR NAK and retries, so it waits for this end to poll, and
// never for a lane to be read.
#pragma once

#include <memory>
#include <vector>

#include "base/hash_map.h"
#include "transport/verbs/common_state.h"

namespace hccl::verbs {

class QueuePair;

class Device {
 public:
  // Traffic is expected to spread over `sharers` devices, which divide the budget.
  static StatusOr<std::unique_ptr<Device>> Open(CommonState& common, int index, Port port,
                                                size_t sharers);

  // Sizes the shared queues for one more queue pair.
  Status MakeRoom();
  void Add(uint32_t number, QueuePair& queue_pair) { queue_pairs_[number] = &queue_pair; }
  void Remove(uint32_t number) { queue_pairs_.erase(number); }
  QueuePair* Find(uint32_t number) const {
    const auto found = queue_pairs_.find(number);
    return found == queue_pairs_.end() ? nullptr : found->second;
  }
  bool in_use() const { return !queue_pairs_.empty(); }

  // The buffer that a completion, even a failed one, took off the receive queue. Null if the
  // completion is a send queue's.
  Buffer* TakeReceived(const ibv_wc& completion);
  void GiveBackReceived(Buffer* buffer) {
    --held_;
    common_.receive_pool.GiveBack(buffer);
  }
  // Unread frames may outlast their queue pairs, and so use up what is promised to the others.
  bool wants_receives() const {
    return posted_ < window_ && (held_ < promised() || (posted_ < kSpareReceives && in_use()));
  }
  Status RefillReceiveQueue();
  // An error while unread frames fill every receive buffer, and no more can be pinned.
  Status CanReceive() const {
    return posted_ > 0 || !in_use() ? OkStatus() : common_.receive_pool.refusal();
  }

  // A failure of the device or of a shared queue is permanent.
  const Status& failure() const { return failure_; }
  void Fail(const Status& cause);

  CommonState& common() const { return common_; }
  int index() const { return index_; }
  Port& port() { return port_; }
  ibv_pd* domain() const { return domain_; }
  ibv_cq* completions() const { return completions_.get(); }
  ibv_srq* receive_queue() const { return receive_queue_.get(); }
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
  Device(CommonState& common, int index, Port port, ibv_pd* domain);
  Status CreateQueues(size_t sharers);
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
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  Owned<ibv_srq> receive_queue_;
  HashMap<uint32_t, QueuePair*> queue_pairs_;
  Status failure_;

  size_t most_completions_ = 0;
  uint32_t send_queue_depth_ = 0;
  size_t window_ = 0;  // The most receives that are ever posted.
  size_t posted_ = 0;
  size_t held_ = 0;  // Counts the buffers that are posted or hold unread frames.
};

}  // namespace hccl::verbs
