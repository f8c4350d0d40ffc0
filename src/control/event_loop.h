// The process's one control thread. It sleeps until a socket, a timer or a task needs it, and only
// it touches the control plane's state.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "base/running_clock.h"
#include "base/status.h"

namespace hccl {

// A callback that calls `method` on `object` if that still exists.
template <typename T, typename Method>
struct WeakCallback {
  std::weak_ptr<T> object;
  Method method;

  template <typename... Arguments>
  void operator()(Arguments&&... arguments) const {
    if (const auto alive = object.lock()) {
      std::invoke(method, *alive, std::forward<Arguments>(arguments)...);
    }
  }
};

template <typename T, typename Method>
WeakCallback<T, Method> IfAlive(T* object, Method method) {
  return {object->weak_from_this(), std::move(method)};
}

class EventLoop {
 public:
  using Task = std::function<void()>;
  using Clock = RunningClock;

  // Stops the calls when it is destroyed. That must be on the loop, before the descriptor closes.
  class Watch;

  // The thread runs for as long as somebody holds the loop.
  static StatusOr<std::shared_ptr<EventLoop>> Get();
  ~EventLoop();

  // From any thread.
  void Post(Task task);
  // From any other thread. It returns once the task has run, and throws what that throws.
  void Run(absl::FunctionRef<void()> task);

  // On the loop. The timer is cancelled when the object of `task` is destroyed.
  template <typename T, typename Method>
  void After(Clock::duration delay, const WeakCallback<T, Method>& task) {
    AddTimer(delay, task.object, task);
  }
  // Runs `task`, while `owner` lives, after any task has been cut short for lack of memory.
  void WhenOutOfMemory(std::weak_ptr<void> owner, Task task);
  // Calls `ready` whenever the descriptor becomes readable or writable, or ends. It is not called
  // again for what it leaves unread.
  StatusOr<std::shared_ptr<Watch>> WatchEdges(int fd, Task ready);

 private:
  struct Core;

  void AddTimer(Clock::duration delay, std::weak_ptr<void> owner, Task task);
  void CheckOnLoop() const { HCCL_CHECK(std::this_thread::get_id() == thread_.get_id()); }

  std::shared_ptr<Core> core_;
  std::thread thread_;
};

}  // namespace hccl
