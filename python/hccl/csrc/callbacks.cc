#include "callbacks.h"

#include <array>
#include <unordered_map>

#include "per_process.h"

namespace hccl::pytorch {
namespace {

// PyTorch's futures have no room for data of ours, and a weak pointer to one would keep its
// tensors. So each ordered future gets a type object of its own, by which it is known.
struct OrderedFutures {
  std::mutex mutex;
  // Guarded by mutex.
  std::unordered_map<const c10::Type*, std::pair<std::weak_ptr<Sequencer>, Position>> origins;
};

thread_local std::vector<Origin> running_callbacks;

}  // namespace

Future MakeOrderedFuture(const Origin& origin) {
  const c10::ListTypePtr list = c10::ListType::create(c10::TensorType::get());
  const c10::ListTypePtr type(list.get(), [list](const c10::Type* freed) {
    auto& futures = PerProcess<OrderedFutures>();
    const std::lock_guard lock(futures.mutex);
    futures.origins.erase(freed);
  });
  auto& futures = PerProcess<OrderedFutures>();
  const std::lock_guard lock(futures.mutex);
  futures.origins[type.get()] = {origin.sequencer, origin.position};
  return c10::make_intrusive<c10::ivalue::Future>(type);
}

Origin OriginOf(const Future& future) {
  auto& futures = PerProcess<OrderedFutures>();
  const std::lock_guard lock(futures.mutex);
  const auto found = futures.origins.find(future->elementType().get());
  if (found == futures.origins.end()) return {};
  return {found->second.first.lock(), found->second.second};
}

void EnterCallback(Origin callback) { running_callbacks.push_back(std::move(callback)); }

void LeaveCallback() { running_callbacks.pop_back(); }

const Origin* CurrentCallback() {
  return running_callbacks.empty() ? nullptr : &running_callbacks.back();
}

void PrepareToWait(const Origin& awaited) {
  Completer::ReplaceThisThread();
  if (awaited.sequencer == nullptr || !awaited.sequencer->GiveUpTurnsBefore(awaited.position)) {
    return;
  }
  for (Origin& callback : running_callbacks) {
    if (callback.sequencer == awaited.sequencer) callback.sequencer = nullptr;
  }
}

// Communicator::Throw knows it by its count, type and operation.
void PrependOrderCheck(Operation& operation) {
  operation.rounds[0] = [own = std::move(operation.rounds[0]),
                         words = std::make_shared<std::array<uint16_t, 13>>()](
                            hcclComm_t comm, hcclStream_t stream) {
    return Together([&] {
      hcclAllReduce(words->data(), words->data(), words->size(), hcclUint16, hcclBxor, comm,
                    stream);
      own(comm, stream);
    });
  };
}

bool OrderChecker::AdmitCollective(Position callback) {
  const std::lock_guard lock(mutex_);
  last_callback_ = std::max(last_callback_, callback);
  return last_callback_ == callback;
}

bool OrderChecker::AdmitMessage(const Operation& operation) {
  const Origin* const callback = CurrentCallback();
  const bool ordered = callback != nullptr && callback->sequencer != nullptr;
  const bool any_pending = Sequencer::AnyCallbackIsPending();
  // A callback of a complete future runs as it is attached, and must not overtake earlier ones.
  if (ordered && any_pending) callback->sequencer->AwaitTurn(callback->position);
  const std::lock_guard lock(mutex_);
  if (!any_pending) {
    last_messages_.clear();
    return true;
  }
  const Position position = ordered ? callback->position : Sequencer::NextPosition();
  Position& last = last_messages_[{operation.type, operation.peer, operation.tag}];
  last = std::max(last, position);
  return last == position || !ordered;
}

}  // namespace hccl::pytorch
