#include "offload/dispatcher.h"

#include "offload/queues/any_peer_queue.h"
#include "offload/queues/one_sided_queues.h"

namespace hccl {
namespace {

constexpr size_t kCollectivePlansKept = 64;
constexpr size_t kCallsRemembered = 1024;
constexpr size_t kQueuesKept = 1024;

}  // namespace

Dispatcher::Dispatcher(LinkSet& links, Recorder& recorder, Sharers* sharers)
    : links_(links),
      recorder_(recorder),
      sharers_(sharers),
      collectives_(links, recorder, sharers, kCollectivePlansKept, kCallsRemembered),
      untagged_(links.ranks()),
      tidy_at_(kQueuesKept) {}

Queue& Dispatcher::QueueFor(Task& task) {
  OpDescriptor& op = task.op;
  if (op.IsCollective() && op.captured == 0) {
    if (!task.IsShare()) Number(op);
    return collectives_;
  }
  // The queue that a task is leaving is still in use.
  if (task.hops == 0 && queues_.size() >= tidy_at_) ForgetIdleQueues();
  if (op.IsCollective()) {
    // It runs only one call, which has two plans if it reads its counts as it runs.
    return Obtain<CollectiveQueue>({Role::kCaptured, 0, op.route}, links_, recorder_, sharers_,
                                   size_t{2}, size_t{1});
  }
  if (op.IsMessage()) return MessageQueueFor(op);
  if (op.type == OpDescriptor::Type::kService) {
    return Obtain<ServiceQueue>({Role::kServices, op.peer, 0}, links_, recorder_, window_table_);
  }
  const auto stream = reinterpret_cast<uintptr_t>(task.completions);
  if (op.type == OpDescriptor::Type::kSignalWait) {
    return Obtain<SignalQueue>({Role::kSignals, 0, stream}, links_, window_table_);
  }
  if (task.hops == 0) return Obtain<StreamAccessQueue>({Role::kStreamAccesses, 0, stream});
  if (task.hops == 1) {
    return Obtain<RequestQueue>({Role::kRequests, op.peer, 0}, links_, recorder_, window_table_);
  }
  return Obtain<ReplyQueue>({Role::kReplies, op.peer, 0}, links_, recorder_, window_table_);
}

Queue& Dispatcher::MessageQueueFor(const OpDescriptor& op) {
  if (op.peer == OpDescriptor::kAnyPeer) {
    return Obtain<AnyPeerQueue>(KeyOfMessage(op), links_, [this](const OpDescriptor& receive) {
      return FindPlanQueue(receive);
    });
  }
  if (op.route != MessageRoute(0))
    return Obtain<PlanQueue>(KeyOfMessage(op), links_, recorder_, sharers_);
  std::unique_ptr<PlanQueue>& queue = Untagged(op);
  if (queue == nullptr) queue = std::make_unique<PlanQueue>(links_, recorder_, sharers_);
  return *queue;
}

template <typename Made, typename... Arguments>
Queue& Dispatcher::Obtain(const Key& key, Arguments&&... arguments) {
  if (Queue* queue = Find(key); queue != nullptr) return *queue;
  return *queues_.emplace(key, std::make_unique<Made>(std::forward<Arguments>(arguments)...))
              .first->second;
}

Queue* Dispatcher::Find(const Key& key) const {
  const auto found = queues_.find(key);
  return found != queues_.end() ? found->second.get() : nullptr;
}

[[gnu::noinline]] PlanQueue* Dispatcher::FindTagged(const OpDescriptor& op) const {
  return static_cast<PlanQueue*>(Find(KeyOfMessage(op)));
}

std::optional<Label> Dispatcher::FindCall(const Label& call) {
  if (!IsCaptured(call.route)) return collectives_.FindCall(call.number);
  const auto* queue = static_cast<CollectiveQueue*>(Find({Role::kCaptured, 0, call.route}));
  if (queue == nullptr) return std::nullopt;
  Label mine = queue->head != nullptr ? queue->head->op.label() : queue->captured_call();
  mine.route = call.route;
  return mine;
}

bool Dispatcher::IsServing(int peer) const {
  const Queue* services = Find({Role::kServices, peer, 0});
  return services != nullptr && services->head != nullptr;
}

void Dispatcher::ForgetIdleQueues() {
  std::erase_if(queues_, [](const auto& entry) { return entry.second->head == nullptr; });
  tidy_at_ = std::max(kQueuesKept, 2 * queues_.size());
}

}  // namespace hccl
