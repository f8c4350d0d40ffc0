// Owns a worker's queues, and finds the one in which a task belongs.
#pragma once

#include <memory>
#include <optional>

#include "base/hash_map.h"
#include "offload/queues/collective_queue.h"
#include "offload/window_table.h"

namespace hccl {

class Dispatcher {
 public:
  Dispatcher(int rank, LinkSet& links, Recorder& recorder);

  // A task that is new gets its label here, and a collective its sequence number. Idle queues may
  // be freed meanwhile.
  Queue& LabelAndFindQueue(Task& task) {
    const Launch& launch = task.launch;
    if (launch.route == kCollectiveRoute && launch.IsCollective() && launch.gate == nullptr &&
        (launch.blocks == nullptr || !launch.blocks->dynamic)) {
      task.label = {
          .count = launch.count, .number = next_number_++, .signature = launch.plan->signature};
      return collectives_;
    }
    if (launch.route == MessageRoute(0)) {
      const int peer = std::get<PointToPoint>(launch.operation).peer;
      const uint32_t index = 2 * peer + (launch.IsReceive() ? 0 : 1);
      if (index < untagged_.size() && untagged_[index] != nullptr) {
        task.label = {launch.count, 0, launch.plan->signature};
        task.peer_and_direction = index;
        return *untagged_[index];
      }
    }
    return OtherQueueFor(task);
  }

  // This rank's counterpart of a peer's collective, if it is pending or recent.
  std::optional<Label> FindCall(const Label& call);
  uint32_t collectives() const { return next_number_ - 1; }
  bool IsServing(int peer) const;
  WindowTable& window_table() { return window_table_; }

 private:
  enum class Role : uint8_t {
    kCollectives,
    kSends,
    kReceives,
    kStreamAccesses,
    kRequests,
    kReplies,
    kServices,
    kSignals,
    kLocal
  };
  // A role, a peer, and a route or a completion counter.
  using Key = std::tuple<Role, int, uint64_t>;

  Queue& OtherQueueFor(Task& task);
  Queue& CollectiveQueueFor(Task& task);
  Queue& MessageQueueFor(Task& task, const PointToPoint& message);
  Queue& AccessQueueFor(Task& task, const Access& access);
  template <typename Made, typename... Arguments>
  Queue& Obtain(const Key& key, Arguments&&... arguments);
  Queue* Find(const Key& key) const;
  void ForgetIdleQueues();

  const int rank_;
  LinkSet& links_;
  Recorder& recorder_;
  WindowTable window_table_;
  CollectiveQueue collectives_;
  uint32_t next_number_ = 1;
  HashMap<Key, std::unique_ptr<Queue>> queues_;
  // The queues for messages with tag 0 are also here, indexed by Task::peer_and_direction.
  std::vector<Queue*> untagged_;
  size_t tidy_at_;
};

}  // namespace hccl
