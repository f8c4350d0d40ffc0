// A worker owns one communicator's links and pending launches. Whichever thread holds it, an engine
// or a waiting caller, makes progress on them. Nobody sleeps while holding it. A worker without
// peers is a sequencer: it runs the operations that need no link.
//
// A thread that fails to take the worker may go to sleep. That is safe because a holder must either
// keep coming back, sleep on the links by TryPrepareToSleep, or call HandOver as it leaves.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "offload/dispatcher.h"
#include "offload/doorbell.h"
#include "offload/worker_lock.h"

namespace hccl {

class Worker {
 public:
  using Clock = RunningClock;

  // A launch that has not moved since an earlier look.
  struct Stall {
    Label call;
    std::string description;
    bool collective;
    std::vector<int> peers;
    Clock::duration duration;
    std::string entry;  // Where it stands in its plan, if it has one.
  };
  // What the worker is doing.
  struct Activity {
    uint32_t collectives = 0;  // The number of the last that was submitted.
    std::string last_finished;
    std::vector<Stall> running;  // Those that have moved since the last look have no duration.
    size_t queued = 0;
  };

  // What a flight recorder's file is made of.
  struct History {
    struct Pending {
      OpDescriptor operation;
      int64_t began;  // 0 if it has not been timed.
      bool running;
      std::vector<int> peers;
      std::string entry;
    };
    std::vector<Recorder::Record> finished;
    std::vector<Pending> pending;  // Those that run, and then at most Recorder::kKept others.
    size_t left_out = 0;
  };

  // `report` is told of a failure that the worker finds, and must bring about a call of Fail. It
  // must not block. The worker halts meanwhile. A sequencer has none: its launches fail singly.
  Worker(int rank, std::unique_ptr<LinkSet> links, std::function<void(Status)> report);

  // Any thread may call any of these.

  // This alone of what the links know needs no lock.
  uint8_t TransportsTo(int peer) const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return links_->TransportsTo(peer);
  }

  // Collectives start in the order of submission, and so do the sends to one peer and the receives
  // from one. It wakes nobody: the caller goes on to wait, or calls Wake.
  void Submit(Launch& launch);
  // The same, but it returns false if the doorbell is full.
  bool TrySubmit(Launch& launch) { return doorbell_.TryRing(launch); }

  // A blocking caller's hold on the worker, if that is free. Its launches skip the doorbell, start
  // at once, and are queued only if they have to wait.
  class InLine {
   public:
    // The analysis cannot follow a lock that is held only if `held_` is set.
    InLine(Worker& worker, bool wanted) ABSL_NO_THREAD_SAFETY_ANALYSIS
        : worker_(worker),
          held_(wanted&& worker.lock_.TryLock()) {}
    InLine(const InLine&) = delete;
    ~InLine() {
      if (!held_) return;
      worker_.lock_.AssumeHeld();
      worker_.lock_.Unlock();
      worker_.HandOver();
    }

    bool held() const { return held_; }
    // Returns true if the launch has ended, in which case its completion counter does not count it.
    // If it throws, the launch has not been submitted. If it `spins`, it looks for a missing frame
    // for a moment before it gives up.
    bool Start(Launch& launch, bool spins) {
      worker_.lock_.AssumeHeld();
      return worker_.StartInLine(launch, spins);
    }
    // Pushes out what the links have batched, and wakes peers that sleep. If launches are queued,
    // it also makes a pass over them, since in host mode a stream advances only during calls.
    void Flush() {
      worker_.lock_.AssumeHeld();
      worker_.FlushAndAdvance();
    }
    // Makes passes until `completions` has counted `until`, or `passes` in a row have not moved.
    void SpinUntil(const CompletionCounter& completions, uint64_t until, int passes) {
      worker_.lock_.AssumeHeld();
      if (completions.finished() < until) worker_.AdvanceUntil(completions, until, passes);
    }

   private:
    Worker& worker_;
    const bool held_;
  };

  // Takes the worker if it is free, and makes passes until one moves or `passes` have not.
  enum class Attempt : uint8_t { kContended, kIdle, kMoved };
  Attempt TryAdvance(int passes);
  // Returns false if there may be more to do. If the worker is taken, it does nothing.
  bool TryPrepareToSleep(Sleeper& sleeper);
  void Wake(bool engine) {
    wakes_callers_.Notify();
    if (engine) wakes_engine_.Notify();
  }
  // Wakes the threads that could carry on with the pending launches.
  void HandOver() {
    if (HasWork()) Wake(HasWorkForEngine());
  }

  // The doorbell is read first, since a launch is counted here before it leaves there.
  bool HasLaunches() const { return !doorbell_.empty() || busy_.load(); }
  bool HasWork() const { return HasLaunches() || listening_.load(); }
  bool HasWorkForEngine() const {
    return doorbell_.rung() || for_engine_.load() || listening_.load();
  }
  // This can be true only in a signal handler or a stream's callback.
  bool IsHeldByThisThread() const { return lock_.IsHeldByThisThread(); }
  Event& wakes_callers() { return wakes_callers_; }
  Event& wakes_engine() { return wakes_engine_; }

  // These wait for the worker, and are not for the data path.

  // Nothing moves from now on. Fail must follow.
  void Pause();
  // Closes the links, after which nothing touches the user's buffers. Fail must follow.
  void Stop();
  // Closes the links, and then fails every launch, later ones too, with the first error given.
  void Fail(const Status& error);
  // Gives that error. Once anyone can see it, nothing touches the user's buffers.
  Status error() const { return failed_.load() ? error_ : OkStatus(); }
  bool failed() const { return failed_.load(); }
  // Fails the launches that were rung too late, since a worker that has failed may have no thread.
  void FailIfBroken() {
    if (failed_.load()) [[unlikely]]
      Fail(error_);
  }
  void WithLinks(absl::FunctionRef<void(LinkSet&)> use);
  // From the first call on, the worker serves the one-sided operations of its peers.
  void WithWindowTable(absl::FunctionRef<void(WindowTable&)> use);
  std::vector<Stall> FindStalls(Clock::time_point now);
  Activity Inspect();
  History ReadHistory();
  // It must be called before any launch, on every worker but a sequencer.
  void OpenRecorder(int ranks) {
    const Exclusive exclusive(*this);
    recorder_.Open(ranks);
  }
  // It first brings the recorder's counts of retries up to date.
  void WithRecorder(absl::FunctionRef<void(Recorder&)> use);
  // Unlike HasLaunches, it never counts a launch whose end has been seen.
  bool HasPendingLaunch();
  // A launch that only has to wait for its device's stream counts as started.
  enum class Stage : uint8_t { kQueued, kStarted, kMovingData };
  void ForEachPending(absl::FunctionRef<void(const Launch&, Stage)> visit);
  // Whether Launch::UsesMemory holds for any pending launch.
  bool UsesMemory(absl::FunctionRef<bool(const void*)> matches);
  // A frame that a finished collective did not take shows that the peer's call differed.
  Status CheckNothingIsLeft();
  // Finds this rank's collective with the same number as a peer's, if it is a recent one.
  std::optional<Label> CounterpartOf(const Label& call);

 private:
  // Holds the worker, however long it has to wait.
  class ABSL_SCOPED_LOCKABLE Exclusive {
   public:
    explicit Exclusive(Worker& worker) ABSL_EXCLUSIVE_LOCK_FUNCTION(worker.lock_);
    Exclusive(const Exclusive&) = delete;
    ~Exclusive() ABSL_UNLOCK_FUNCTION();

   private:
    Worker& worker_;
  };

  struct OwnTask : Task {
    OwnTask() : Task(owned) {}
    Launch owned;
  };

  static constexpr size_t kDoorbellEntries = 128;
  static constexpr size_t kPlansKept = 64;

  bool Pass(bool spinning = false) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool StartInLine(Launch& launch, bool spins) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void PrepareToQueue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void MakeRoomForTask() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void FlushAndAdvance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void AdvanceOnce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void AdvanceUntil(const CompletionCounter& completions, uint64_t until, int passes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool AdmitLaunches() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Admit(Launch& launch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Enqueue(Queue& queue, const Task& started) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Append(Queue& queue, Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Listen() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool Advance(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool AwaitGate(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Divert(Queue& queue, Progress progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool Halt(const Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void RunOutOfMemory() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Retire(Queue& queue, const Status* error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void Keep(Launch& launch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void StartClocks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void CountRetries() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void CloseLinks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void FailWhileHeld(const Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void FailLaunches() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  std::string Describe(const Task& task) const;
  Status FailureOf(const Task& task, const Status& error) const;
  Stall StallOf(const Queue& queue, Clock::time_point now) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  Doorbell<Launch, kDoorbellEntries> doorbell_;
  // A submitter reads only this line and the doorbell, so neither is written often by the holder.
  alignas(64) std::atomic<bool> failed_{false};
  std::atomic<bool> listening_{false};
  Event wakes_callers_;
  Event wakes_engine_;
  Status error_;  // Written once, before failed_ is set.
  alignas(64) WorkerLock lock_;
  std::atomic<bool> busy_{false};        // Whether active_ has a queue.
  std::atomic<bool> for_engine_{false};  // Whether engine_tasks_ is above 0.

  const int rank_;
  const std::unique_ptr<LinkSet> links_ ABSL_PT_GUARDED_BY(lock_);
  const std::function<void(Status)> report_;
  const Status out_of_memory_;  // It is made early, since making it needs memory.
  bool halted_ ABSL_GUARDED_BY(lock_) = false;
  Recorder recorder_ ABSL_GUARDED_BY(lock_);
  Dispatcher dispatcher_ ABSL_GUARDED_BY(lock_);
  std::vector<Queue*> active_ ABSL_GUARDED_BY(lock_);
  size_t engine_tasks_ ABSL_GUARDED_BY(lock_) = 0;
  std::deque<OwnTask> pool_ ABSL_GUARDED_BY(lock_);
  Task* spare_ ABSL_GUARDED_BY(lock_) = nullptr;
  std::vector<std::shared_ptr<const PreparedPlan>> kept_ ABSL_GUARDED_BY(lock_);
  const CompletionCounter::Handle services_ = CompletionCounter::Take();  // Nobody waits for it.
};

// Queue::Start runs the plan as far as it can go. It sends, and if the peers' frames are there it
// also receives and reduces. So a small call usually ends here, and is never queued.
inline bool Worker::StartInLine(Launch& launch, bool spins) {
  if (!doorbell_.empty() || spare_ == nullptr || active_.size() == active_.capacity()) [[unlikely]]
    PrepareToQueue();
  Task task(launch);
  Queue& queue = dispatcher_.LabelAndFindQueue(task);
  if (queue.head == nullptr && queue.starts_in_line && !halted_) [[likely]] {
    if (task.label.count >= recorder_.timed_count()) [[unlikely]]
      task.StartClock();
    queue.busy_polls = spins && active_.empty();
    try {
      const Progress progress = queue.Start(task);
      if (progress == Progress::kDone) [[likely]] {
        recorder_.Finish(task);
        return true;
      }
      if (progress == Progress::kBroken) Halt(queue.error());
    } catch (const std::bad_alloc&) {
      RunOutOfMemory();
    }
    queue.running = queue.moved = true;
  }
  Enqueue(queue, task);
  return false;
}

inline void Worker::FlushAndAdvance() try {
  if (!halted_) links_->Flush();
  if (!active_.empty()) AdvanceOnce();
} catch (const std::bad_alloc&) {
  RunOutOfMemory();
}

}  // namespace hccl
