// Owns a worker's queues, and finds the one in which a launch belongs.
#pragma once

#include <memory>
#include <optional>

#include "base/hash_map.h"
#include "offload/queues/collective_queue.h"
#include "offload/window_table.h"

namespace hccl {

class Dispatcher {
 public:
  // `sharers` is null if the worker runs all of each call.
  Dispatcher(LinkSet& links, Recorder& recorder, Sharers* sharers);

  // It makes the queue if need be, and numbers a collective. Idle queues may be freed meanwhile.
  Queue& QueueFor(Task& task);

  // Returns the queue of a collective that is not captured, or of a message to or from one peer. It
  // is null if that queue does not exist.
  PlanQueue* FindPlanQueue(const OpDescriptor& op) {
    if (op.IsCollective()) return &collectives_;
    return op.route == MessageRoute(0) ? Untagged(op).get() : FindTagged(op);
  }
  // Gives a collective its place in the communicator's order.
  void Number(OpDescriptor& op) {
    if (op.IsCollective()) op.number = ++collectives_numbered_;
  }

  // This rank's counterpart of a peer's collective, if it is pending or recent.
  std::optional<Label> FindCall(const Label& call);
  uint32_t collectives() const { return collectives_numbered_; }
  bool IsServing(int peer) const;
  WindowTable& window_table() { return window_table_; }

 private:
  enum class Role : uint8_t {
    kCaptured,
    kSends,
    kReceives,
    kStreamAccesses,
    kRequests,
    kReplies,
    kServices,
    kSignals
  };
  // A role, a peer, and a route or a completion counter.
  using Key = std::tuple<Role, int, uint64_t>;

  static Key KeyOfMessage(const OpDescriptor& op) {
    return {op.IsReceive() ? Role::kReceives : Role::kSends, op.peer, op.route};
  }
  std::unique_ptr<PlanQueue>& Untagged(const OpDescriptor& op) {
    return untagged_[op.peer][op.IsReceive() ? 1 : 0];
  }
  PlanQueue* FindTagged(const OpDescriptor& op) const;
  Queue& MessageQueueFor(const OpDescriptor& op);
  template <typename Made, typename... Arguments>
  Queue& Obtain(const Key& key, Arguments&&... arguments);
  Queue* Find(const Key& key) const;
  void ForgetIdleQueues();

  LinkSet& links_;
  Recorder& recorder_;
  Sharers* const sharers_;
  uint32_t collectives_numbered_ = 0;
  CollectiveQueue collectives_;
  // The sends and the receives with tag 0, by peer.
  std::vector<std::array<std::unique_ptr<PlanQueue>, 2>> untagged_;
  HashMap<Key, std::unique_ptr<Queue>> queues_;  // All others.
  size_t tidy_at_;
  WindowTable window_table_;
};

}  // namespace hccl
