#include "offload/worker.h"

#include <sched.h>

#include "absl/strings/match.h"
#include "offload/queues/message_queue.h"
#include "offload/watcher.h"

namespace hccl {
namespace {

void RelaxCpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Worker::Exclusive::Exclusive(Worker& worker) : worker_(worker) { worker_.lock_.Lock(); }

Worker::Exclusive::~Exclusive() {
  worker_.lock_.Unlock();
  worker_.HandOver();
}

Worker::Worker(int rank, std::unique_ptr<LinkSet> links, std::function<void(Status)> report)
    : rank_(rank),
      links_(std::move(links)),
      report_(std::move(report)),
      out_of_memory_(Error(hcclSystemError, "rank %d is out of memory", rank)),
      dispatcher_(rank, *links_, recorder_) {
  // How many launches are pending at once depends on timing, so no warm-up would find the most.
  pool_.resize(kDoorbellEntries);
  for (Task& task : pool_) task.next = std::exchange(spare_, &task);
  active_.reserve(kDoorbellEntries);
  kept_.reserve(kPlansKept);
}

[[gnu::noinline]] void Worker::Submit(Launch& launch) {
  // Emptying a full ring into the queues runs no entry, so it suits every mode.
  while (!doorbell_.TryRing(launch)) {
    const Exclusive exclusive(*this);
    AdmitLaunches();
  }
}

// After this, a launch that has started can be queued without allocating.
[[gnu::noinline]] void Worker::PrepareToQueue() {
  // This thread's earlier launches go first, also from behind one that is still being written.
  while (!doorbell_.empty()) {
    if (!AdmitLaunches()) sched_yield();
  }
  MakeRoomForTask();
}

inline void Worker::MakeRoomForTask() {
  if (spare_ == nullptr) spare_ = &pool_.emplace_back();
  if (active_.size() == active_.capacity()) active_.reserve(2 * active_.size());
}

[[gnu::noinline]] void Worker::AdvanceUntil(const CompletionCounter& completions, uint64_t until,
                                            int passes) {
  for (int idle = 0; completions.finished() < until && idle < passes && !lock_.IsAwaited();) {
    idle = Pass(/*spinning=*/passes > 1) ? 0 : idle + 1;
    if (idle > 0) RelaxCpu();
  }
}

[[gnu::noinline]] void Worker::AdvanceOnce() { Pass(); }

Worker::Attempt Worker::TryAdvance(int passes) {
  if (!lock_.TryLock()) return Attempt::kContended;
  bool moved = Pass();
  while (!moved && --passes > 0) {
    RelaxCpu();
    moved = Pass(/*spinning=*/true);
  }
  if (!moved) StartClocks();
  lock_.Unlock();
  return moved ? Attempt::kMoved : Attempt::kIdle;
}

bool Worker::TryPrepareToSleep(Sleeper& sleeper) {
  if (!lock_.TryLock()) return true;
  bool quiet = halted_;
  try {
    for (Queue* queue : active_) {
      const Launch& launch = queue->head->launch;
      if (queue->running) {
        queue->Watch(*queue->head, sleeper);
      } else {
        sleeper.Watch(launch.completions->advanced());
      }
      if (launch.gate != nullptr && launch.completions->finished() >= launch.after) {
        launch.gate->LimitSleep(sleeper);
      }
    }
    quiet = quiet || links_->PrepareToSleep([&](int fd) { sleeper.Watch(fd); });
  } catch (const std::bad_alloc&) {
    quiet = false;
    RunOutOfMemory();
  }
  quiet = !Pass() && quiet;
  StartClocks();
  lock_.Unlock();
  // A launch rung during the pass may have woken a thread that then found the worker taken.
  return quiet && doorbell_.empty();
}

// Returns whether anything moved.
inline bool Worker::Pass(bool spinning) try {
  bool moved = doorbell_.Front() != nullptr && AdmitLaunches();
  if (halted_) [[unlikely]] {
    if (!error_.ok()) FailLaunches();
    return moved;
  }
  if (listening_.load(std::memory_order_relaxed)) [[unlikely]]
    Listen();
  for (size_t i = 0; i < active_.size();) {
    active_[i]->busy_polls = spinning && active_.size() == 1;
    moved |= Advance(*active_[i]);
    if (active_[i]->head != nullptr) {
      ++i;
    } else {
      active_[i] = active_.back();
      active_.pop_back();
    }
  }
  if (!moved) moved = links_->Poll();
  links_->Flush();
  if (active_.empty()) busy_.store(false, std::memory_order_release);
  return moved;
} catch (const std::bad_alloc&) {
  RunOutOfMemory();
  return false;
}

[[gnu::noinline]] bool Worker::AdmitLaunches() {
  bool admitted = false;
  for (; Launch* launch = doorbell_.Front(); admitted = true) {
    Admit(*launch);
    doorbell_.Pop();
  }
  return admitted;
}

// If it throws, the launch stays where it was, and is not lost.
inline void Worker::Admit(Launch& launch) {
  MakeRoomForTask();
  Task task(launch);
  Enqueue(dispatcher_.LabelAndFindQueue(task), task);
}

// Moves the launch into one of the worker's own tasks, at the end of the queue.
void Worker::Enqueue(Queue& queue, const Task& started) {
  Task& task = *spare_;
  spare_ = std::exchange(task.next, nullptr);
  static_cast<TaskState&>(task) = started;
  task.launch = std::move(started.launch);
  Append(queue, task);
  busy_.store(true, std::memory_order_release);
  if (task.launch.for_engine && engine_tasks_++ == 0) for_engine_.store(true);
}

inline void Worker::Append(Queue& queue, Task& task) {
  if (queue.head == nullptr) active_.push_back(&queue);
  (queue.head == nullptr ? queue.head : queue.tail->next) = &task;
  queue.tail = &task;
}

// Gives each peer whose access has begun to arrive a task that serves it.
[[gnu::noinline]] void Worker::Listen() {
  for (const int peer : links_->linked()) {
    if (!links_->HasFrame(peer, kRequestRoute) || dispatcher_.IsServing(peer)) continue;
    Launch launch = {.operation = Service{peer}, .completions = services_.get()};
    Admit(launch);
  }
}

inline bool Worker::Advance(Queue& queue) {
  Task& task = *queue.head;
  Progress progress = Progress::kBlocked;
  if (queue.running) {
    progress = queue.Advance(task);
  } else {
    const Launch& launch = task.launch;
    if (launch.completions->finished() < launch.after) return false;
    if (launch.completions->has_error() && report_) [[unlikely]] {
      // To run it would give peers an unwritten buffer as a success, and to skip it would hang
      // them.
      if (const Status earlier = launch.completions->ErrorBefore(launch.after); !earlier.ok()) {
        return Halt(WithContext(earlier, "an earlier operation on the same stream failed"));
      }
    }
    if (launch.gate != nullptr && !launch.gate->Reached(0)) [[unlikely]]
      return AwaitGate(queue);
    queue.running = true;
    if (task.label.count >= recorder_.timed_count()) [[unlikely]]
      task.StartClock();
    progress = std::max(queue.Start(task), Progress::kMoved);
  }
  if (progress == Progress::kBlocked) return task.launch.gate != nullptr && AwaitGate(queue);
  queue.moved = true;
  if (progress == Progress::kDone) {
    Retire(queue, nullptr);
  } else if (progress != Progress::kMoved) [[unlikely]] {
    Divert(queue, progress);
  }
  return true;
}

// Returns whether the launch has ended.
[[gnu::noinline]] bool Worker::AwaitGate(Queue& queue) {
  const Status error = queue.head->launch.gate->Check(queue.running);
  if (error.ok()) return false;
  if (report_) return Halt(FailureOf(*queue.head, error));
  Retire(queue, &error);
  return true;
}

[[gnu::noinline]] void Worker::Divert(Queue& queue, Progress progress) {
  if (progress == Progress::kFailed) return Retire(queue, &queue.error());
  if (progress == Progress::kBroken) {
    Halt(queue.error());
    return;
  }
  Task& task = *queue.head;
  ++task.stage;
  Queue& next = dispatcher_.LabelAndFindQueue(task);
  queue.head = std::exchange(task.next, nullptr);
  queue.running = false;
  if (!std::holds_alternative<PointToPoint>(task.launch.operation) || next.head == nullptr) {
    Append(next, task);
  } else {
    task.next = std::exchange(next.head, &task);
  }
  // A receive from any peer has chosen a message. It takes it before another receive can.
  if (std::holds_alternative<PointToPoint>(task.launch.operation)) {
    next.running = true;
    next.moved = true;
    static_cast<MessageQueue&>(next).Begin(task);
  }
}

[[gnu::cold, gnu::noinline]] bool Worker::Halt(const Status& error) {
  if (std::exchange(halted_, true)) return false;
  for (;; sched_yield()) try {
      report_(error);
      return false;
    } catch (const std::bad_alloc&) {
      // Unless the failure is reported, the halted launches never end.
    }
}

[[gnu::cold, gnu::noinline]] void Worker::RunOutOfMemory() {
  if (report_) {
    Halt(out_of_memory_);
  } else {
    FailWhileHeld(out_of_memory_);
  }
}

// Removes the head of the queue, and tells its completion counter.
inline void Worker::Retire(Queue& queue, const Status* error) {
  Task* task = queue.head;
  Launch& launch = task->launch;
  const Status failure = error != nullptr ? FailureOf(*task, *error) : OkStatus();
  queue.head = std::exchange(task->next, spare_);
  queue.running = false;
  spare_ = task;
  if (error == nullptr) {
    recorder_.Finish(*task);
  } else {
    recorder_.Fail(*task);
  }
  launch.blocks.reset();
  if (launch.for_engine && --engine_tasks_ == 0) for_engine_.store(false);
  if (error == nullptr) {
    launch.completions->Finish();
    if (launch.gate != nullptr) [[unlikely]]
      launch.gate->End();
  } else if (launch.completions != services_.get()) {
    if (launch.gate != nullptr) launch.gate->Fail();
    if (auto* watching = std::get_if<Watching>(&launch.operation)) watching->watcher->Abandon();
    launch.completions->Fail(launch.after, failure);
  }
  if (launch.for_engine || halted_) Keep(launch);
  launch.plan.reset();
}

// Submitting threads need the cache line of a plan's reference count, so an engine drops its
// references in batches. A sequencer that has failed keeps its graphs for good, since other workers
// may still run their nodes.
[[gnu::noinline]] void Worker::Keep(Launch& launch) {
  if (halted_ ? report_ != nullptr : launch.plan == nullptr) return;
  if (kept_.size() == kPlansKept && !halted_) kept_.clear();
  kept_.push_back(std::move(launch.plan));
}

// A small launch is timed only once it has to wait, when the thread has time to read the clock.
void Worker::StartClocks() {
  for (Queue* queue : active_) {
    if (queue->running) queue->head->StartClock();
  }
}

void Worker::CountRetries() {
  if (!report_) return;
  for (const int peer : links_->linked()) recorder_.link(peer).retries = links_->Retries(peer);
}

void Worker::CloseLinks() {
  CountRetries();
  links_->Close();
}

[[gnu::cold, gnu::noinline]] void Worker::FailLaunches() {
  for (Queue* queue : active_) {
    while (queue->head != nullptr) Retire(*queue, &error_);
  }
  active_.clear();
  busy_.store(false);
}

[[gnu::cold, gnu::noinline]] std::string Worker::Describe(const Task& task) const {
  return report_ ? DescribeInFull(DescriptorOf(task.launch, task.label.number))
                 : hccl::Describe(task.launch);
}

[[gnu::cold, gnu::noinline]] Status Worker::FailureOf(const Task& task, const Status& error) const {
  const std::string operation = Describe(task);
  if (!report_) return WithContext(error, operation);
  return absl::StrContains(error.message(), operation + " ")
             ? error
             : WithContext(error, FormatText("%s on rank %d", operation, rank_));
}

void Worker::Pause() {
  const Exclusive exclusive(*this);
  halted_ = true;
}

void Worker::Stop() {
  const Exclusive exclusive(*this);
  halted_ = true;
  CloseLinks();
}

void Worker::Fail(const Status& error) {
  const Exclusive exclusive(*this);
  FailWhileHeld(error);
}

void Worker::FailWhileHeld(const Status& error) {
  halted_ = true;
  listening_.store(false);
  CloseLinks();
  if (error_.ok()) error_ = error;
  failed_.store(true);
  AdmitLaunches();
  FailLaunches();
}

void Worker::WithLinks(absl::FunctionRef<void(LinkSet&)> use) {
  const Exclusive exclusive(*this);
  use(*links_);
}

void Worker::WithWindowTable(absl::FunctionRef<void(WindowTable&)> use) {
  const Exclusive exclusive(*this);
  use(dispatcher_.window_table());
  listening_.store(!halted_);
}

}  // namespace hccl
