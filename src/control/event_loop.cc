#include "control/event_loop.h"

#include <sys/eventfd.h>

#include <atomic>
#include <map>
#include <vector>

#include "base/epoll.h"
#include "base/mutex.h"
#include "base/process.h"

namespace hccl {

namespace {

constexpr int kOutOfMemoryRetryMs = 10;

}  // namespace

// This state is separate from EventLoop, since the loop's last holder may be a task on the thread
// itself.
struct EventLoop::Core {
  // A task that somebody waits for. It lives on that thread's stack, so that teardown needs no
  // memory.
  struct BlockingTask {
    absl::FunctionRef<void()> task;
    BlockingTask* next = nullptr;
    bool done = false;
    CondVar finished;
    std::exception_ptr failure;
  };

  struct Timer {
    std::weak_ptr<void> owner;
    Task task;
  };

  Epoll epoll;
  Fd wake_fd;
  Mutex mutex;
  std::vector<Task> posted ABSL_GUARDED_BY(mutex);
  BlockingTask* blocking_tasks ABSL_GUARDED_BY(mutex) = nullptr;
  std::atomic<bool> stopping{false};

  // Only the loop's thread uses the rest.
  uint64_t last_id = 0;  // Events carry ids, which unlike descriptors are never used again.
  std::map<uint64_t, Task> watchers;
  std::multimap<Clock::time_point, Timer> timers;
  size_t timers_after_sweep = 0;

  std::vector<std::pair<std::weak_ptr<void>, Task>> oom_handlers;
  bool out_of_memory = false;

  template <typename Body>
  void Try(const Body& body) {
    try {
      body();
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }

  void RunBlocking(BlockingTask& blocking) {
    try {
      blocking.task();
    } catch (const std::bad_alloc&) {
      blocking.failure = std::current_exception();
      out_of_memory = true;
    }
    const MutexLock lock(mutex);
    blocking.done = true;
    blocking.finished.NotifyAll();
  }

  void HandleOutOfMemory() {
    out_of_memory = false;
    // NOLINTNEXTLINE(modernize-loop-convert): a handler may add another.
    for (size_t i = 0; i < oom_handlers.size(); ++i) {
      if (const auto owner = oom_handlers[i].first.lock()) Try(oom_handlers[i].second);
    }
  }

  // A task that was cut short leaves its state half done, which no other task may see.
  template <typename Body>
  void Perform(const Body& body) {
    if (out_of_memory) HandleOutOfMemory();
    Try(body);
  }

  int MillisecondsToNextTimer() const {
    if (out_of_memory) return kOutOfMemoryRetryMs;
    if (timers.empty()) return -1;
    const Clock::duration sleep = Clock::SleepFor(timers.begin()->first);
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(sleep).count());
  }

  // A cancelled timer holds its owner's memory. Sweeping whenever the number of timers has doubled
  // bounds that memory at a constant cost for each timer.
  void SweepTimers() {
    if (timers.size() <= 2 * timers_after_sweep) return;
    std::erase_if(timers, [](const auto& each) { return each.second.owner.expired(); });
    timers_after_sweep = timers.size();
  }

  void RunOnce() {
    Epoll::Events events;
    for (const epoll_event& event : epoll.Wait(events, MillisecondsToNextTimer())) {
      Perform([&] {
        const auto watcher = watchers.find(uint64_t{event.data.u64});  // A copy: it is packed.
        // The callback is copied, since it may end its own watch.
        if (watcher != watchers.end()) Task(watcher->second)();
      });
    }
    std::vector<Task> tasks;
    BlockingTask* blocking = nullptr;
    {
      const MutexLock lock(mutex);
      tasks.swap(posted);
      blocking = std::exchange(blocking_tasks, nullptr);
    }
    for (Task& task : tasks) Perform(std::exchange(task, nullptr));
    while (blocking != nullptr)
      Perform([&] { RunBlocking(*std::exchange(blocking, blocking->next)); });
    for (const auto now = Clock::now(); !timers.empty() && timers.begin()->first <= now;) {
      Perform(timers.extract(timers.begin()).mapped().task);
    }
    if (out_of_memory) HandleOutOfMemory();
  }
};

class EventLoop::Watch {
 public:
  Watch(Core& core, int fd, uint64_t id) : core_(core), fd_(fd), id_(id) {}
  Watch(const Watch&) = delete;
  ~Watch() {
    core_.epoll.Unwatch(fd_);
    core_.watchers.erase(id_);
  }

 private:
  Core& core_;
  const int fd_;
  const uint64_t id_;
};

StatusOr<std::shared_ptr<EventLoop>> EventLoop::Get() {
  struct Current {
    Mutex mutex;
    std::weak_ptr<EventLoop> loop ABSL_GUARDED_BY(mutex);
  };
  Current& current = PerProcess<Current>();
  const MutexLock lock(current.mutex);
  if (std::shared_ptr<EventLoop> loop = current.loop.lock()) return loop;

  const auto core = std::make_shared<Core>();
  HCCL_RETURN_IF_ERROR(core->epoll.Open());
  HCCL_ASSIGN_OR_RETURN(core->wake_fd, Fd::Open("cannot create an eventfd", [] {
                          return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
                        }));
  // Each write is a new edge, so the wake_fd is never read.
  HCCL_RETURN_IF_ERROR(core->epoll.Watch(core->wake_fd.get(), {.u64 = 0}, EPOLLIN | EPOLLET));
  const auto loop = std::make_shared<EventLoop>();
  loop->core_ = core;
  HCCL_ASSIGN_OR_RETURN(loop->thread_, StartThread("hccl-control", [core] {
                          while (!core->stopping) core->RunOnce();
                        }));
  current.loop = loop;
  return loop;
}

EventLoop::~EventLoop() {
  if (!thread_.joinable()) return;
  core_->stopping = true;
  eventfd_write(core_->wake_fd.get(), 1);
  if (std::this_thread::get_id() == thread_.get_id()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void EventLoop::Post(Task task) {
  const MutexLock lock(core_->mutex);
  core_->posted.push_back(std::move(task));
  eventfd_write(core_->wake_fd.get(), 1);
}

void EventLoop::Run(absl::FunctionRef<void()> task) {
  Core::BlockingTask blocking = {task};
  const MutexLock lock(core_->mutex);
  blocking.next = std::exchange(core_->blocking_tasks, &blocking);
  eventfd_write(core_->wake_fd.get(), 1);
  while (!blocking.done) blocking.finished.Wait(core_->mutex);
  if (blocking.failure) std::rethrow_exception(blocking.failure);
}

void EventLoop::WhenOutOfMemory(std::weak_ptr<void> owner, Task task) {
  CheckOnLoop();
  std::erase_if(core_->oom_handlers, [](const auto& each) { return each.first.expired(); });
  core_->oom_handlers.emplace_back(std::move(owner), std::move(task));
}

void EventLoop::AddTimer(Clock::duration delay, std::weak_ptr<void> owner, Task task) {
  CheckOnLoop();
  core_->SweepTimers();
  core_->timers.emplace(Clock::now() + delay, Core::Timer{std::move(owner), std::move(task)});
}

StatusOr<std::shared_ptr<EventLoop::Watch>> EventLoop::WatchEdges(int fd, Task ready) {
  CheckOnLoop();
  const uint64_t id = ++core_->last_id;
  HCCL_RETURN_IF_ERROR(
      core_->epoll.Watch(fd, {.u64 = id}, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET));
  core_->watchers[id] = std::move(ready);
  return std::make_shared<Watch>(*core_, fd, id);
}

}  // namespace hccl
