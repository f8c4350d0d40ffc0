// What a worker and a scheduler have in common: launches arrive by a doorbell, wait in queues, and
// advance on whichever thread holds the runner, be that an engine or a waiting caller. Nobody
// sleeps while holding it.
//
// A thread that fails to take the runner may go to sleep. That is safe because a holder must either
// keep coming back, sleep by TryPrepareToSleep, or call HandOver as it leaves.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "absl/functional/function_ref.h"
#include "offload/doorbell.h"
#include "offload/error_latch.h"
#include "offload/queue.h"
#include "offload/runner_lock.h"

namespace hccl {

class Runner {
 public:
  virtual ~Runner() = default;

  // Any thread may call any of these.

  // Launches of one queue start in the order of submission. It wakes nobody: the caller goes on to
  // wait, or calls Wake. It does not throw.
  void Submit(Launch& launch);
  // Submits and wakes, or returns false if the doorbell is full. It never waits for the runner,
  // unless that has failed, so the holder of another may call it.
  bool TrySubmitAndWake(Launch& launch);

  // Takes the runner if it is free, and makes passes until one moves or `passes` have not.
  enum class Attempt : uint8_t { kContended, kIdle, kMoved };
  Attempt TryAdvance(int passes);
  // Returns false if there may be more to do. If the runner is taken, it does nothing.
  bool TryPrepareToSleep(Sleeper& sleeper);
  void Wake(bool engine) {
    wakes_callers_.Notify();
    if (engine) wakes_engine_.Notify();
  }
  // Wakes the threads that could carry on with the pending launches.
  void HandOver() {
    if (HasWork()) Wake(HasWorkForEngine());
  }
  // A caller counts each wait in which it runs work that an engine would otherwise have to.
  void CountTakeover() { takeovers_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t takeovers() const { return takeovers_.load(std::memory_order_relaxed); }
  Event& wakes_callers() { return wakes_callers_; }
  Event& wakes_engine() { return wakes_engine_; }

  // The doorbell is read first, since a launch is counted here before it leaves there.
  bool HasLaunches() const { return !doorbell_.empty() || HasQueuedLaunches(); }
  bool HasQueuedLaunches() const { return busy_.load(); }
  bool HasWork() const { return HasLaunches() || listening_.load(); }
  bool HasWorkForEngine() const {
    return doorbell_.rung() || for_engine_.load() || listening_.load();
  }
  // This can be true only in a signal handler or a stream's callback.
  bool IsHeldByThisThread() const { return lock_.IsHeldByThisThread(); }
  // Once anyone can see an error here, nothing touches the user's buffers.
  Status error() const { return latch_->error(); }

  // These wait for the runner, and are not for the data path.

  // Nothing moves from now on. The latch must be set next.
  void Pause();
  // Once the latch is set, it fails all pending launches, since no thread may be left to do that.
  void FailIfBroken();
  // A launch that only has to wait for its device's stream counts as started.
  enum class Stage : uint8_t { kQueued, kStarted, kMovingData };
  void ForEachPending(absl::FunctionRef<void(const Launch&, Stage)> visit);

 protected:
  // Holds the runner, however long it has to wait.
  class ABSL_SCOPED_LOCKABLE Exclusive {
   public:
    explicit Exclusive(Runner& runner) ABSL_EXCLUSIVE_LOCK_FUNCTION(runner.lock_)
        : runner_(runner) {
      runner_.lock_.Lock();
    }
    Exclusive(const Exclusive&) = delete;
    ~Exclusive() ABSL_UNLOCK_FUNCTION() {
      runner_.lock_.Unlock();
      runner_.HandOver();
    }

   private:
    Runner& runner_;
  };

  Runner(std::shared_ptr<ErrorLatch> latch, Status out_of_memory);

  virtual Queue& QueueFor(Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) = 0;
  // The runner has halted because of `error`. This must bring about the setting of the latch.
  virtual void OnHalt(const Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) = 0;
  virtual void OnStart(Task& /*task*/) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {}
  virtual void OnEnd(Task& task, bool failed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) = 0;
  // Returns `error` with the name of the task that it ends.
  virtual Status FailureOf(const Task& task, const Status& error) const = 0;
  // It ends each pass, and returns whether anything has moved.
  virtual bool AfterPass(bool moved) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) { return moved; }
  // Returns false if there may be more to do.
  virtual bool PrepareToSleep(Sleeper& /*sleeper*/) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return true;
  }

  // Makes passes until one moves or `passes` have not, and returns whether one has.
  bool PassUntilMoved(int passes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  // Takes all that is in the doorbell, and makes room to queue `launches` more without allocating.
  void PrepareToQueue(size_t launches) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    if (!doorbell_.empty() || spare_tasks_.size() < launches) [[unlikely]]
      DrainAndReserve(launches);
  }
  bool AdmitLaunches() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  // Moves the launch into a spare task, at the end of `queue` or else of the one that QueueFor
  // gives. It throws only if there was no spare task, and then leaves the launch alone.
  Task& Enqueue(Launch& launch, Queue* queue = nullptr) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Halt(const Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void StartClocks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  const std::shared_ptr<ErrorLatch> latch_;
  const Status out_of_memory_;  // It is made early, since making it needs memory.
  // True while a worker serves one-sided requests, and so has work without launches.
  std::atomic<bool> listening_{false};
  alignas(64) RunnerLock lock_;
  bool halted_ ABSL_GUARDED_BY(lock_) = false;
  std::vector<Queue*> active_ ABSL_GUARDED_BY(lock_);  // The queues that have tasks.

 private:
  static constexpr size_t kDoorbellEntries = 128;

  bool Pass(bool spinning) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool Advance(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool AwaitGate(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void DrainAndReserve(size_t launches) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void ReserveTasks(size_t tasks) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Place(Task& task, Queue* queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Task& PopFront(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Retire(Queue& queue, const Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void FailLaunches() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  std::atomic<bool> busy_{false};        // Whether active_ has a queue.
  std::atomic<bool> for_engine_{false};  // Whether engine_tasks_ is above 0.
  size_t engine_tasks_ ABSL_GUARDED_BY(lock_) = 0;
  std::vector<Task*> spare_tasks_ ABSL_GUARDED_BY(lock_);
  std::deque<Task> tasks_ ABSL_GUARDED_BY(lock_);
  // A task waits here to be failed if there was no memory to make its own queue.
  Queue unplaced_ ABSL_GUARDED_BY(lock_);

  // A submitter reads only these, so they lie apart from what the holder writes.
  alignas(64) Event wakes_callers_;
  Event wakes_engine_;
  std::atomic<uint64_t> takeovers_{0};  // It only guides an engine's backoff, and orders nothing.
  Doorbell<Launch, kDoorbellEntries> doorbell_;
};

}  // namespace hccl
