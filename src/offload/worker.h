// A worker owns a set of links, and runs plans on them.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "offload/dispatcher.h"
#include "offload/runner.h"

namespace hccl {

class Worker final : public Runner {
 public:
  using Clock = RunningClock;

  // A launch that has not ended, as reports show it.
  struct Pending {
    OpDescriptor op;
    int64_t began = 0;  // 0 if it has not been timed.
    bool running = false;
    // The rest is only for one that is running.
    std::vector<int> peers;     // Those that it waits for.
    std::string entry;          // Where it stands in its plan, if it has one.
    Clock::duration stalled{};  // For how long it has not moved.
  };
  // What the worker has done and is doing.
  struct Snapshot {
    uint32_t collectives = 0;  // The number of the last that was submitted.
    std::vector<Recorder::Record> finished;
    std::vector<Pending> pending;  // Those that run, and then at most Recorder::kKept others.
    size_t left_out = 0;
  };

  // `report` is told of a failure that the worker finds, and must not block. The worker halts until
  // `latch` is set.
  Worker(std::unique_ptr<LinkSet> links, std::shared_ptr<ErrorLatch> latch,
         std::function<void(Status)> report);

  // A blocking caller's hold on the worker. Its launches skip the doorbell, start at once, and are
  // queued only if they have to wait. The analysis cannot follow a lock that an object may hold.
  class InLine {
   public:
    // It takes the worker if that is free and not null. Launches that have to wait are counted in
    // `submitted` now, and by `completions` when they end.
    InLine(Worker* worker, CompletionCounter& completions, uint64_t& submitted,
           bool spins) ABSL_NO_THREAD_SAFETY_ANALYSIS
        : worker_(worker != nullptr && worker->lock_.TryLock() ? worker : nullptr),
          completions_(completions),
          submitted_(submitted),
          after_(submitted),
          spins_(spins) {}
    InLine(const InLine&) = delete;
    ~InLine() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (!held()) return;
      worker_->lock_.Unlock();
      worker_->HandOver();
    }

    bool held() const { return worker_ != nullptr; }
    bool has_queued() const { return submitted_ != after_; }
    // It comes first, and is the only one of these that may throw.
    void Reserve(size_t launches) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      worker_->PrepareToQueue(launches);
    }
    // The `last` launch looks for a missing frame for a moment before it is queued.
    void Start(Launch& launch, bool last) ABSL_NO_THREAD_SAFETY_ANALYSIS;
    // Wakes peers that sleep, and goes on with queued launches for as long as that needs no pause.
    void Finish() ABSL_NO_THREAD_SAFETY_ANALYSIS;

   private:
    Task& Enqueue(Launch& launch, Queue* queue) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      launch.completions = &completions_;
      launch.after = after_;
      ++submitted_;
      return worker_->Enqueue(launch, queue);
    }

    Worker* const worker_;
    CompletionCounter& completions_;
    uint64_t& submitted_;
    const uint64_t after_;
    const bool spins_;
  };

  // This alone of what the links know needs no lock.
  uint8_t TransportsTo(int peer) const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return links_->TransportsTo(peer);
  }

  // These wait for the worker, and are not for the data path.

  // Halts, and closes the links, after which nothing touches the user's buffers.
  void Stop();
  void WithLinks(absl::FunctionRef<void(LinkSet&)> use);
  // From the first call on, the worker serves the one-sided operations of its peers.
  void WithWindowTable(absl::FunctionRef<void(WindowTable&)> use);
  // It first brings the recorder's counts of retries up to date.
  void WithRecorder(absl::FunctionRef<void(Recorder&)> use);
  // Returns the running launches that have not moved since the last call.
  std::vector<Pending> FindStalls(Clock::time_point now);
  Snapshot TakeSnapshot();
  // A frame that a finished collective did not take shows that the peer's call differed.
  Status CheckNothingIsLeft();
  // Finds this rank's collective with the same number as a peer's, if it is a recent one.
  std::optional<Label> CounterpartOf(const Label& call);

 private:
  static constexpr size_t kPlansKept = 64;

  Queue& QueueFor(Task& task) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return dispatcher_.QueueFor(task);
  }
  void OnHalt(const Status& error) override;
  void OnStart(Task& task) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    if (task.began == 0) task.began = recorder_.Begin(task);
  }
  void OnEnd(Task& task, bool failed) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Status FailureOf(const Task& task, const Status& error) const override;
  bool AfterPass(bool moved) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool PrepareToSleep(Sleeper& sleeper) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return links_->PrepareToSleep([&](int fd) { sleeper.Watch(fd); });
  }

  void AdvanceUntil(const CompletionCounter& completions, uint64_t until, bool spins)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool AcceptAccesses() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void CountRetries() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  const int rank_;
  const std::unique_ptr<LinkSet> links_ ABSL_PT_GUARDED_BY(lock_);
  const std::function<void(Status)> report_;
  Recorder recorder_ ABSL_GUARDED_BY(lock_);
  Dispatcher dispatcher_ ABSL_GUARDED_BY(lock_);
  std::vector<std::shared_ptr<const PreparedPlan>> kept_ ABSL_GUARDED_BY(lock_);
  const CompletionCounter::Handle services_ = CompletionCounter::Take();  // Nobody waits for it.
};

// StartPlan runs the plan as far as it can go. It sends, and if the peers' frames are there it also
// receives and reduces. So a small call usually ends here, and is never queued.
inline void Worker::InLine::Start(Launch& launch, bool last) {
  Worker& worker = *worker_;
  // The first message to or from a peer has no queue yet, and starts in Finish instead.
  PlanQueue* const queue = worker.dispatcher_.FindPlanQueue(launch);
  if (queue == nullptr || queue->head != nullptr || worker.halted_) [[unlikely]] {
    Enqueue(launch, nullptr);
    return;
  }
  worker.dispatcher_.Number(launch.op);
  const int64_t began = worker.recorder_.Begin(launch);
  queue->busy_polls = last && spins_ && worker.active_.empty();
  try {
    const Progress progress = queue->StartPlan(launch);
    if (progress == Progress::kDone) [[likely]]
      return worker.recorder_.Finish(launch, began);
    if (progress == Progress::kFailed) worker.Halt(queue->error);
  } catch (const std::bad_alloc&) {
    worker.Halt(worker.out_of_memory_);
  }
  Enqueue(launch, queue).began = began;
  queue->running = queue->moved = true;
}

inline void Worker::InLine::Finish() {
  Worker& worker = *worker_;
  try {
    if (!worker.halted_) worker.links_->Flush();
  } catch (const std::bad_alloc&) {
    worker.Halt(worker.out_of_memory_);
  }
  // Other threads' launches get a pass too, since in host mode a stream advances only during calls.
  if (!worker.active_.empty()) worker.AdvanceUntil(completions_, submitted_, spins_);
}

}  // namespace hccl
