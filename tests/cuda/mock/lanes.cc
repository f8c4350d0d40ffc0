// Queues of operations. Each has a thread while it has work.
#include <pthread.h>

#include <chrono>
#include <csignal>
#include <thread>
#include <utility>

#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

thread_local bool on_lane_thread = false;

void RunLane(const LanePtr& lane) {
  pthread_setname_np(pthread_self(), "cuda-mock");
  on_lane_thread = true;
  std::unique_lock lock(Mutex());
  const auto has_work = [&] { return !lane->queue.empty(); };
  while (lane->filled.wait_for(lock, std::chrono::milliseconds(100), has_work)) {
    const OperationPtr operation = lane->queue.front();
    for (const OperationPtr& earlier : std::exchange(operation->after, {})) Await(earlier);
    if (operation->action) {
      lock.unlock();
      operation->action();
      lock.lock();
      operation->action = nullptr;
    }
    lane->queue.pop_front();
    lane->slots_taken -= operation->takes_slot;
    operation->done = true;
    operation->finished.notify_all();
  }
  lane->has_thread = false;
}

}  // namespace

OperationPtr Push(const LanePtr& lane, Action action, std::vector<OperationPtr> after,
                  bool takes_slot) {
  auto operation = std::make_shared<Operation>();
  operation->action = std::move(action);
  operation->after = std::move(after);
  operation->takes_slot = takes_slot;
  lane->slots_taken += takes_slot;
  lane->queue.push_back(operation);
  lane->filled.notify_one();
  if (!std::exchange(lane->has_thread, true)) {
    // The program's signals are for its own threads.
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    std::thread(RunLane, lane).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  return operation;
}

void Wait(std::condition_variable& condition) {
  std::unique_lock lock(Mutex(), std::adopt_lock);
  condition.wait(lock);
  lock.release();
}

void Await(const OperationPtr& operation) {
  // The argument may be a field that changes meanwhile.
  for (const OperationPtr held = operation; held != nullptr && !held->done;) {  // NOLINT
    Wait(held->finished);
  }
}

void AwaitSlot(const LanePtr& lane) {
  while (lane->slots_taken >= Global<Options>().queue_depth) Await(lane->queue.front());
}

bool OnLaneThread() { return on_lane_thread; }

}  // namespace cuda_mock
