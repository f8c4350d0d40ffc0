#include "offload/queues/local_queue.h"

#include "offload/graph.h"
#include "offload/watcher.h"

namespace hccl {
namespace {

uint64_t LoadWord(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
void StoreWord(uint64_t& word, uint64_t value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }

}  // namespace

Progress LocalQueue::Start(Task& task) {
  const Launch& launch = task.launch;
  earlier_ = launch.completions->ErrorBefore(launch.after);
  if (launch.gate != nullptr) earlier_.Update(launch.gate->EarlierFailure());
  in_run_ = false;
  runs_ = 0;
  later_graph_is_broken_ = false;
  poll_.Reset();
  if (const auto* write = std::get_if<ValueWrite>(&launch.operation)) {
    StoreWord(*write->word, earlier_.ok() ? write->value : kFailedValue);
    return Progress::kDone;
  }
  if (const auto* callback = std::get_if<Callback>(&launch.operation)) {
    callback->function(earlier_.ok() ? hcclSuccess : ResultOf(earlier_), callback->argument);
    return Progress::kDone;
  }
  return Advance(task);
}

Progress LocalQueue::Advance(Task& task) {
  const Launch& launch = task.launch;
  if (const auto* run = std::get_if<GraphRun>(&launch.operation)) return Run(*run);
  if (const auto* trigger = std::get_if<Trigger>(&launch.operation)) return Serve(*trigger);
  if (const auto* watching = std::get_if<Watching>(&launch.operation)) {
    const Progress progress = watching->watcher->Poll();
    if (progress == Progress::kMoved) poll_.Reset();
    return progress;
  }
  return Await(std::get<ValueWait>(launch.operation), *launch.completions);
}

Progress LocalQueue::Await(const ValueWait& wait, const CompletionCounter& completions) {
  // Read first, since a word that was stored before the cancellation still counts.
  const bool cancelled = wait.cancelled != nullptr && wait.cancelled->load();
  const uint64_t seen = LoadWord(wait.word);
  if (seen == kFailedValue && wait.value != kFailedValue) {
    return Fail(Error(hcclAborted, "the word reports that what it stands for has failed"));
  }
  if (seen >= wait.value) return Progress::kDone;
  // After a failure the store may never come, and what it was to start is lost anyway.
  if (cancelled || completions.has_error() || later_graph_is_broken_) {
    return Fail(Error(hcclAborted, "the wait was cancelled while the word held %d", seen));
  }
  if (poll_.Waited() < wait.timeout) return Progress::kBlocked;
  return Fail(Error(hcclTimeout, "the word still holds %d after %.1f s (HCCL_TIMEOUT)", seen,
                    std::chrono::duration<double>(wait.timeout).count()));
}

Progress LocalQueue::Run(const GraphRun& run) {
  Graph& graph = *run.graph;
  if (!in_run_) {
    in_run_ = graph.TryBegin(earlier_, run.blocking);
    if (!in_run_) return Progress::kBlocked;
  }
  const Progress progress = graph.Advance();
  if (progress != Progress::kDone) return progress;
  const Status error = graph.End(/*launched=*/true);
  return error.ok() ? Progress::kDone : Fail(error);
}

Progress LocalQueue::Serve(const Trigger& trigger) {
  Graph& graph = *trigger.graph;
  if (!in_run_) {
    const bool disarming = graph.disarming();
    const uint64_t seen = disarming ? graph.last_trigger() : LoadWord(trigger.trigger);
    const auto due = static_cast<int64_t>(seen - trigger.start - runs_);
    if (due < 0 && !disarming) {
      return Disarm(trigger, Error(hcclInvalidUsage, "the trigger went back from %d to %d",
                                   trigger.start + runs_, seen));
    }
    if (due <= 0) {
      const Status error = graph.FindBrokenCommunicator();
      if (!error.ok()) return Disarm(trigger, error);
      return disarming ? Progress::kDone : Progress::kBlocked;
    }
    in_run_ = graph.TryBegin(OkStatus(), /*blocking=*/false);
    if (!in_run_) return Progress::kBlocked;
  }
  const Progress progress = graph.Advance();
  if (progress != Progress::kDone) return progress;
  if (const Status error = graph.End(/*launched=*/false); !error.ok())
    return Disarm(trigger, error);
  in_run_ = false;
  poll_.Reset();
  StoreWord(*trigger.done, ++runs_);
  return Progress::kMoved;
}

Progress LocalQueue::Disarm(const Trigger& trigger, const Status& error) {
  trigger.graph->ForgetTrigger();
  StoreWord(*trigger.done, kFailedValue);
  return Fail(error);
}

void LocalQueue::Watch(const Task& task, Sleeper& sleeper) {
  const Operation& operation = task.launch.operation;
  if (const auto* run = std::get_if<GraphRun>(&operation)) {
    if (in_run_) run->graph->Watch(sleeper);
  } else if (in_run_) {
    std::get<Trigger>(operation).graph->Watch(sleeper);
  } else {
    // Unlike a communicator's own launches, a graph's learn of its failure only when they start.
    for (const Task* later = task.next; later != nullptr; later = later->next) {
      const auto* waiting = std::get_if<GraphRun>(&later->launch.operation);
      if (waiting == nullptr) continue;
      later_graph_is_broken_ |= !waiting->graph->FindBrokenCommunicator().ok();
    }
    poll_.LimitSleep(sleeper, std::holds_alternative<Watching>(operation)
                                  ? TimedPoll::kLongestForDevice
                                  : TimedPoll::kLongest);
  }
}

}  // namespace hccl
