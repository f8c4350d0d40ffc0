#include "offload/runner.h"

#include <sched.h>

#include "offload/trace_buffer.h"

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

Runner::Runner(std::shared_ptr<ErrorLatch> latch, Status out_of_memory)
    : latch_(std::move(latch)), out_of_memory_(std::move(out_of_memory)) {
  // How many launches are pending at once depends on timing, so no warm-up would find the most.
  ReserveTasks(kDoorbellEntries);
}

void Runner::Submit(Launch& launch) {
  // Emptying a full ring into the queues runs no entry, so it suits every mode.
  while (!doorbell_.TryRing(launch)) {
    const Exclusive exclusive(*this);
    try {
      if (latch_->failed()) FailLaunches();
      AdmitLaunches();
    } catch (const std::bad_alloc&) {
      // Earlier launches of the caller's group are under way, so this one must fail with them.
      Halt(out_of_memory_);
    }
  }
}

bool Runner::TrySubmitAndWake(Launch& launch) {
  const bool for_engine = launch.for_engine;
  const bool accepted = doorbell_.TryRing(launch);
  Wake(for_engine || !accepted);
  FailIfBroken();
  return accepted;
}

Runner::Attempt Runner::TryAdvance(int passes) {
  if (!lock_.TryLock()) return Attempt::kContended;
  const bool moved = PassUntilMoved(passes);
  if (!moved) StartClocks();
  lock_.Unlock();
  return moved ? Attempt::kMoved : Attempt::kIdle;
}

bool Runner::TryPrepareToSleep(Sleeper& sleeper) {
  if (!lock_.TryLock()) return true;
  bool quiet = false;
  try {
    for (Queue* queue : active_) {
      const Task& task = *queue->head;
      queue->running ? queue->Watch(sleeper) : sleeper.Watch(task.completions->advanced());
      if (task.gate != nullptr && task.IsDue()) task.gate->LimitSleep(sleeper);
    }
    quiet = halted_ || PrepareToSleep(sleeper);
  } catch (const std::bad_alloc&) {
    Halt(out_of_memory_);
  }
  quiet = !Pass(/*spinning=*/false) && quiet;
  StartClocks();
  lock_.Unlock();
  // A launch rung during the pass may have woken a thread that then found the runner taken.
  return quiet && doorbell_.empty();
}

bool Runner::PassUntilMoved(int passes) {
  for (bool spinning = false; !Pass(spinning); spinning = true) {
    if (--passes == 0 || lock_.IsAwaited()) return false;
    RelaxCpu();
  }
  return true;
}

// Returns whether anything moved.
bool Runner::Pass(bool spinning) {
  bool moved = false;
  try {
    moved = doorbell_.Front() != nullptr && AdmitLaunches();
    for (size_t i = 0; i < active_.size() && !halted_;) {
      active_[i]->busy_polls = spinning && active_.size() == 1;
      moved |= Advance(*active_[i]);
      if (active_[i]->head != nullptr) {
        ++i;
      } else {
        active_[i] = active_.back();
        active_.pop_back();
      }
    }
    if (!halted_) moved = AfterPass(moved);
  } catch (const std::bad_alloc&) {
    Halt(out_of_memory_);
  }
  if (halted_ && latch_->failed()) [[unlikely]] {
    moved |= !active_.empty();
    FailLaunches();
  }
  if (active_.empty()) busy_.store(false, std::memory_order_release);
  return moved;
}

// Runs the task in front as far as it goes, and returns whether it moved.
inline bool Runner::Advance(Queue& queue) {
  Task& task = *queue.head;
  Progress progress = Progress::kBlocked;
  if (queue.running) {
    progress = queue.Advance(task);
  } else {
    if (!task.IsDue()) return false;
    if (const Status earlier = task.completions->ErrorBefore(task.after);
        !earlier.ok() && !queue.fails_singly) [[unlikely]] {
      // To run it would give peers an unwritten buffer as a success, and to skip it would hang
      // them.
      Halt(WithContext(earlier, "an earlier operation on the same stream failed"));
      return false;
    }
    if (task.gate != nullptr && !task.gate->Reached(0)) return AwaitGate(queue);
    queue.running = true;
    OnStart(task);
    progress = std::max(queue.Start(task), Progress::kMoved);
  }
  if (progress == Progress::kBlocked) return task.gate != nullptr && AwaitGate(queue);
  queue.moved = true;
  if (progress == Progress::kDone) {
    Retire(queue, OkStatus());
  } else if (progress == Progress::kRequeue) {
    ++task.hops;
    Place(PopFront(queue), nullptr);
  } else if (progress == Progress::kFailed) {
    queue.fails_singly ? Retire(queue, queue.error) : Halt(queue.error);
  }
  return true;
}

// Returns whether the launch has ended.
bool Runner::AwaitGate(Queue& queue) {
  const Status error = queue.head->gate->Check(queue.running);
  if (error.ok()) return false;
  queue.fails_singly ? Retire(queue, error) : Halt(FailureOf(*queue.head, error));
  return queue.fails_singly;
}

bool Runner::AdmitLaunches() {
  bool admitted = false;
  for (; Launch* launch = doorbell_.Front(); admitted = true) {
    Enqueue(*launch);
    doorbell_.Pop();
  }
  return admitted;
}

void Runner::DrainAndReserve(size_t launches) {
  // This thread's earlier launches go first, also from behind one that is still being written.
  while (!doorbell_.empty()) {
    if (!AdmitLaunches()) sched_yield();
  }
  ReserveTasks(launches);
}

void Runner::ReserveTasks(size_t tasks) {
  if (spare_tasks_.size() >= tasks) return;
  // A queue that a task has just left is still listed, so there may be one more than tasks.
  const size_t room = std::bit_ceil(tasks_.size() + tasks + 1);
  spare_tasks_.reserve(room);
  active_.reserve(room);
  while (spare_tasks_.size() < tasks) spare_tasks_.push_back(&tasks_.emplace_back());
}

Task& Runner::Enqueue(Launch& launch, Queue* queue) {
  ReserveTasks(1);
  Task& task = *spare_tasks_.back();
  spare_tasks_.pop_back();
  static_cast<Launch&>(task) = std::move(launch);
  task.began = task.hops = 0;
  Place(task, queue);
  busy_.store(true, std::memory_order_release);
  if (task.for_engine && engine_tasks_++ == 0) for_engine_.store(true);
  return task;
}

void Runner::Place(Task& task, Queue* queue) {
  try {
    if (queue == nullptr) queue = &QueueFor(task);
  } catch (const std::bad_alloc&) {
    queue = &unplaced_;
    Halt(out_of_memory_);
  }
  if (queue->head == nullptr) {
    active_.push_back(queue);
    queue->head = queue->tail = &task;
  } else if (task.hops > 0 && task.op.IsReceive()) {
    // A receive from any peer has chosen a message, which no other receive must take.
    task.next = std::exchange(queue->head, &task);
  } else {
    queue->tail = queue->tail->next = &task;
  }
}

Task& Runner::PopFront(Queue& queue) {
  Task& task = *queue.head;
  queue.head = std::exchange(task.next, nullptr);
  queue.running = false;
  return task;
}

// Removes the task in front, and tells its stream. It does not throw.
void Runner::Retire(Queue& queue, const Status& error) {
  Task& task = PopFront(queue);
  if (task.for_engine && --engine_tasks_ == 0) for_engine_.store(false);
  Status failure = error;
  try {
    if (!error.ok()) failure = FailureOf(task, error);
  } catch (const std::bad_alloc&) {
    // The task must end, even without its name in the error.
  }
  try {
    OnEnd(task, !error.ok());
  } catch (const std::bad_alloc&) {
    // Only keeping a record of the task needs memory, and that comes last.
  }
  task.extra = {};  // A caller that sees the end may then use its block layout again.
  if (error.ok()) {
    task.completions->Finish();
    if (task.gate != nullptr) task.gate->End();
  } else {
    if (task.gate != nullptr) task.gate->Fail();
    task.completions->Fail(task.after, failure);
  }
  task.plan.reset();
  spare_tasks_.push_back(&task);
}

void Runner::Halt(const Status& error) {
  if (!std::exchange(halted_, true)) OnHalt(error);
}

// A small launch is timed only once it has to wait, when the thread has time to read the clock.
void Runner::StartClocks() {
  for (Queue* queue : active_) {
    if (queue->running && queue->head->began == 0) queue->head->began = SteadyNanoseconds();
  }
}

void Runner::FailLaunches() {
  for (Queue* queue : active_) {
    while (queue->head != nullptr) Retire(*queue, error());
  }
  active_.clear();
  busy_.store(false);
}

void Runner::Pause() {
  const Exclusive exclusive(*this);
  halted_ = true;
}

void Runner::FailIfBroken() {
  if (!latch_->failed()) return;
  const Exclusive exclusive(*this);
  halted_ = true;
  FailLaunches();  // This frees tasks for those in the doorbell.
  AdmitLaunches();
  FailLaunches();
}

void Runner::ForEachPending(absl::FunctionRef<void(const Launch&, Stage)> visit) {
  if (!HasLaunches()) return;
  const Exclusive exclusive(*this);
  AdmitLaunches();
  for (const Queue* queue : active_) {
    for (const Task* task = queue->head; task != nullptr; task = task->next) {
      if (task == queue->head && queue->running) {
        visit(*task, queue->HasMovedData() ? Stage::kMovingData : Stage::kStarted);
      } else {
        visit(*task, task->gate != nullptr && task->IsDue() ? Stage::kStarted : Stage::kQueued);
      }
    }
  }
}

}  // namespace hccl
