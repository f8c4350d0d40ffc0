#include "offload/dispatcher.h"

#include "offload/queues/local_queue.h"
#include "offload/queues/message_queue.h"
#include "offload/queues/one_sided_queues.h"

namespace hccl {
namespace {

constexpr size_t kCallsRemembered = 1024;
constexpr size_t kQueuesKept = 1024;

uint64_t StreamOf(const Task& task) { return reinterpret_cast<uintptr_t>(task.launch.completions); }

}  // namespace

Dispatcher::Dispatcher(int rank, LinkSet& links, Recorder& recorder)
    : rank_(rank),
      links_(links),
      recorder_(recorder),
      collectives_(rank, links, recorder, kCallsRemembered),
      tidy_at_(kQueuesKept) {}

[[gnu::noinline]] Queue& Dispatcher::OtherQueueFor(Task& task) {
  const Operation& operation = task.launch.operation;
  task.needs_full_record = true;
  if (task.stage == 0 && queues_.size() >= tidy_at_) ForgetIdleQueues();
  if (std::holds_alternative<Scalar>(operation)) return CollectiveQueueFor(task);
  if (const auto* message = std::get_if<PointToPoint>(&operation))
    return MessageQueueFor(task, *message);
  if (const auto* access = std::get_if<Access>(&operation)) return AccessQueueFor(task, *access);
  if (const auto* service = std::get_if<Service>(&operation)) {
    return Obtain<ServiceQueue>({Role::kServices, service->peer, 0}, rank_, links_, recorder_,
                                window_table_, service->peer);
  }
  if (std::holds_alternative<SignalWait>(operation)) {
    return Obtain<SignalQueue>({Role::kSignals, 0, StreamOf(task)}, links_, window_table_);
  }
  return Obtain<LocalQueue>({Role::kLocal, 0, StreamOf(task)});
}

// Captured collectives have no place in the communicator's order, and so no number.
Queue& Dispatcher::CollectiveQueueFor(Task& task) {
  const Launch& launch = task.launch;
  const bool captured = IsCaptured(launch.route);
  task.label = LabelOf(launch.call(), captured ? 0 : next_number_++);
  task.label.signature |= launch.SignatureFlags();
  if (!captured) return collectives_;
  return Obtain<CollectiveQueue>({Role::kCollectives, 0, launch.route}, rank_, links_, recorder_,
                                 size_t{1});
}

Queue& Dispatcher::MessageQueueFor(Task& task, const PointToPoint& message) {
  const Collective call = task.launch.call();
  task.label = LabelOf(call, 0);
  const Key key = {call.to != kNoRank ? Role::kSends : Role::kReceives, message.peer,
                   task.launch.route};
  if (message.peer != PointToPoint::kAnyPeer) {
    Queue& queue = Obtain<MessageQueue>(key, rank_, links_, recorder_);
    if (task.launch.route != MessageRoute(0)) return queue;
    const size_t index = 2 * message.peer + (call.to != kNoRank ? 1 : 0);
    untagged_.resize(std::max(untagged_.size(), index + 1));
    return *(untagged_[index] = &queue);
  }
  return Obtain<AnyPeerQueue>(key, links_, [this](int peer, Route route) {
    const Queue* receives = Find({Role::kReceives, peer, route});
    const Task* next = receives != nullptr ? receives->head : nullptr;
    return next != nullptr && next->launch.completions->finished() >= next->launch.after &&
           (next->launch.gate == nullptr || next->launch.gate->Reached(0));
  });
}

Queue& Dispatcher::AccessQueueFor(Task& task, const Access& access) {
  const int peer = access.peer;
  if (task.stage == 0) {
    task.label.count = access.bytes;  // Which decides whether it is timed.
    return Obtain<StreamAccessQueue>({Role::kStreamAccesses, 0, StreamOf(task)});
  }
  if (task.stage == 1) {
    return Obtain<RequestQueue>({Role::kRequests, peer, 0}, rank_, links_, recorder_, window_table_,
                                peer);
  }
  return Obtain<ReplyQueue>({Role::kReplies, peer, 0}, rank_, links_, recorder_, window_table_,
                            peer);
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

std::optional<Label> Dispatcher::FindCall(const Label& call) {
  if (!IsCaptured(call.route)) return collectives_.FindCall(call.number);
  const Queue* queue = Find({Role::kCollectives, 0, call.route});
  if (queue == nullptr) return std::nullopt;
  Label mine = queue->head != nullptr ? queue->head->label
                                      : static_cast<const CollectiveQueue*>(queue)->captured_call();
  mine.route = call.route;
  return mine;
}

bool Dispatcher::IsServing(int peer) const {
  const Queue* services = Find({Role::kServices, peer, 0});
  return services != nullptr && services->head != nullptr;
}

void Dispatcher::ForgetIdleQueues() {
  std::erase_if(queues_, [](const auto& entry) { return entry.second->head == nullptr; });
  untagged_.clear();
  tidy_at_ = std::max(kQueuesKept, 2 * queues_.size());
}

}  // namespace hccl
