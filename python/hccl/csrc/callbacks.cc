#include "callbacks.h"

#include <array>
#include <unordered_map>

#include "error.h"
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

thread_local std::vector<RunningCallback> running_callbacks;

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

void EnterCallback(RunningCallback callback) {
  if (callback.position == 0) static_cast<Origin&>(callback) = running_callbacks.back();
  running_callbacks.push_back(std::move(callback));
}

void LeaveCallback() { running_callbacks.pop_back(); }

const RunningCallback* CurrentCallback() {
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

void PrependOrderCheck(Operation& operation, uint64_t identity, bool out_of_order,
                       std::shared_ptr<Communicator> communicator) {
  // A bit is set in both of the first two words if the ranks' identities differ in it.
  // Communicator::Throw knows the call by its count, type and operation.
  using Words = std::array<uint64_t, 13>;
  const auto words = std::make_shared<Words>(Words{identity, ~identity, out_of_order});
  operation.rounds[0] = [words, own = std::move(operation.rounds[0])](hcclComm_t comm,
                                                                      hcclStream_t stream) {
    return Together([&] {
      hcclAllReduce(words->data(), words->data(), words->size(), hcclUint64, hcclBor, comm, stream);
      own(comm, stream);
    });
  };
  operation.conclude = [words, communicator = std::move(communicator),
                        own = std::move(operation.conclude)] {
    if (((*words)[0] & (*words)[1]) != 0 && (*words)[2] != 0) {
      FailOutOfOrder(*communicator,
                     "the ranks started a collective in different callbacks, which did not run "
                     "in the order of their attachment. Wait for the first callback before "
                     "attaching the second");
    }
    if (own) own();
  };
}

// Peers must not go on as if the order were right.
void FailOutOfOrder(Communicator& communicator, const std::string& reason) {
  communicator.Abort(reason, hcclMismatch);
  HCCL_FAIL("hccl: ", reason);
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
