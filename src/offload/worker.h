// A worker owns a set of links, and runs plans on them.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "offload/dispatcher.h"
#include "offload/runner.h"

namespace hccl {

// A collective or a message for Worker::InLine, which fills in the last two fields.
struct InLineCall : Call {
  BlockLayout* blocks = nullptr;
  PlanQueue* queue;
  BoundPlan* bound;
};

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
  // `latch` is set. It is worker `index` of those that `sharing` counts.
  Worker(std::unique_ptr<LinkSet> links, std::shared_ptr<ErrorLatch> latch,
         std::function<void(Status)> report, const Sharing& sharing = {}, uint32_t index = 0);
  // Tells the first worker of the next one, before its first launch.
  void AddSharer(const std::shared_ptr<Worker>& next) { sharers_.others.push_back(next); }
  // This worker, and those to which it gives shares of its calls.
  std::vector<Worker*> WithSharers();
  bool runs_only_shares() const { return sharers_.index > 0; }

  // A blocking caller's hold on the worker. Its calls skip the doorbell and start at once, and only
  // one that has to wait becomes a launch. Clang's thread-safety analysis cannot follow a lock that
  // an object may hold.
  class InLine {
   public:
    // It takes the worker if that is free. `completions` must have nothing pending, and will count
    // the calls that are queued.
    InLine(Worker& worker, CompletionCounter& completions,
           uint64_t finished) ABSL_NO_THREAD_SAFETY_ANALYSIS : worker_(worker),
                                                               held_(worker.lock_.TryLock()),
                                                               completions_(completions),
                                                               after_(finished) {}
    InLine(const InLine&) = delete;
    ~InLine() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (!held_) return;
      worker_.lock_.Unlock();
      worker_.HandOver();
    }

    // Starts all of the calls, or else none and returns false. That is so if the worker is taken or
    // has halted, or if it has yet to bind some call's plan. If it `spins`, it waits for a moment
    // before it gives up on a call. It throws only before the first call starts.
    template <size_t kExtent>
    bool TryStart(std::span<InLineCall, kExtent> calls, bool spins) ABSL_NO_THREAD_SAFETY_ANALYSIS;
    uint64_t queued() const { return queued_; }

   private:
    void Start(InLineCall& call, bool busy_polls) ABSL_NO_THREAD_SAFETY_ANALYSIS;
    Task& Enqueue(const InLineCall& call) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      ++queued_;
      return worker_.EnqueueCall(call, completions_, after_);
    }

    Worker& worker_;
    const bool held_;
    CompletionCounter& completions_;
    const uint64_t after_;
    uint64_t queued_ = 0;
  };

  // It reads only atomics, so it needs no lock.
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
  // A call that several workers share is shown once, with all the peers that they wait for.
  Snapshot TakeSnapshot();
  // A frame that a finished collective did not take shows that the peer's call differed.
  Status CheckNothingIsLeft();
  // Finds this rank's collective with the same number as a peer's, if it is a recent one.
  std::optional<Label> CounterpartOf(const Label& call);

 private:
  static constexpr size_t kReleaseBatch = 64;

  Queue& QueueFor(Task& task) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return dispatcher_.QueueFor(task);
  }
  void OnHalt(const Status& error) override;
  void OnStart(Task& task) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    if (task.began == 0) task.began = recorder_.Begin(task.op, task.blocks());
  }
  void OnEnd(Task& task, bool failed) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Status FailureOf(const Task& task, const Status& error) const override;
  bool AfterPass(bool moved) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool PrepareToSleep(Sleeper& sleeper) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return links_->PrepareToSleep([&](int fd) { sleeper.Watch(fd); });
  }

  Task& EnqueueCall(const InLineCall& call, CompletionCounter& completions, uint64_t after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void AdvanceUntil(const CompletionCounter& completions, uint64_t until, bool spins)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Snapshot TakeOwnSnapshot();
  bool AcceptAccesses() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void CountRetries() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  const int rank_;
  const std::unique_ptr<LinkSet> links_ ABSL_PT_GUARDED_BY(lock_);
  const std::function<void(Status)> report_;
  Recorder recorder_ ABSL_GUARDED_BY(lock_);
  Sharers sharers_;  // The lock guards its runs, and the rest does not change.
  Dispatcher dispatcher_ ABSL_GUARDED_BY(lock_);
  std::vector<std::shared_ptr<const PreparedPlan>> kept_ ABSL_GUARDED_BY(lock_);
  const CompletionCounter::Handle services_ = CompletionCounter::Take();  // Nobody waits for it.
};

template <size_t kExtent>
bool Worker::InLine::TryStart(std::span<InLineCall, kExtent> calls, bool spins) {
  if (!held_) [[unlikely]]
    return false;
  worker_.PrepareToQueue(calls.size());
  if (worker_.halted_) [[unlikely]]
    return false;
  for (InLineCall& call : calls) {
    call.queue = worker_.dispatcher_.FindPlanQueue(call.op);
    call.bound = call.queue != nullptr ? call.queue->FindBound(call.op) : nullptr;
    if (call.bound == nullptr) [[unlikely]]
      return false;
  }
  // Receives go last, since peers wait for the rest. Only the last call may busy-poll.
  size_t left = calls.size();
  for (InLineCall& call : calls) {
    if (!call.op.IsReceive()) Start(call, --left == 0 && spins);
  }
  for (InLineCall* call = calls.data(); left > 0; ++call) {
    if (call->op.IsReceive()) Start(*call, --left == 0 && spins);
  }
  try {
    worker_.links_->Flush();
  } catch (const std::bad_alloc&) {
    worker_.Halt(worker_.out_of_memory_);
  }
  // Other threads' launches get a pass too, since in host mode a stream advances only during calls.
  if (!worker_.active_.empty()) worker_.AdvanceUntil(completions_, after_ + queued_, spins);
  return true;
}

// Runs the plan as far as it can go. It sends, and if the peers' frames are there it also
// receives and reduces. So a small call usually ends here, and is never queued.
inline void Worker::InLine::Start(InLineCall& call, bool busy_polls) {
  PlanQueue& queue = *call.queue;
  worker_.dispatcher_.Number(call.op);
  if (queue.head != nullptr) [[unlikely]] {
    Enqueue(call);
    return;
  }
  const int64_t began = worker_.recorder_.Begin(call.op, call.blocks);
  try {
    const Progress progress =
        queue.StartPlan(*call.bound, call, call.blocks, busy_polls && worker_.active_.empty());
    if (progress == Progress::kDone) [[likely]]
      return worker_.recorder_.Finish(call.op, call.bound->plan.get(), began);
    if (progress == Progress::kFailed) worker_.Halt(queue.error);
  } catch (const std::bad_alloc&) {
    worker_.Halt(worker_.out_of_memory_);
  }
  Enqueue(call).began = began;
  queue.running = queue.moved = true;
}

}  // namespace hccl
