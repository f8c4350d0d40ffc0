#include "offload/worker.h"

#include <sched.h>

#include "absl/strings/match.h"
#include "offload/backoff.h"

namespace hccl {

Worker::Worker(std::unique_ptr<LinkSet> links, std::shared_ptr<ErrorLatch> latch,
               std::function<void(Status)> report, const Sharing& sharing, uint32_t index)
    : Runner(std::move(latch), Error(hcclSystemError, "rank %d is out of memory", links->rank())),
      rank_(links->rank()),
      links_(std::move(links)),
      report_(std::move(report)),
      recorder_(links_->ranks()),
      sharers_{sharing, index},
      dispatcher_(*links_, recorder_, sharing.workers > 1 ? &sharers_ : nullptr) {
  kept_.reserve(kReleaseBatch);
}

std::vector<Worker*> Worker::WithSharers() {
  std::vector<Worker*> all = {this};
  for (const auto& other : sharers_.others) all.push_back(static_cast<Worker*>(other.get()));
  return all;
}

Task& Worker::EnqueueCall(const InLineCall& call, CompletionCounter& completions, uint64_t after) {
  Launch launch = {call, call.bound->plan};
  // The caller waits for the launch, so that need not own the layout.
  if (call.blocks != nullptr) {
    launch.extra = std::shared_ptr<BlockLayout>(std::shared_ptr<void>(), call.blocks);
  }
  launch.completions = &completions;
  launch.after = after;
  return Enqueue(launch, call.queue);
}

void Worker::AdvanceUntil(const CompletionCounter& completions, uint64_t until, bool spins) {
  const auto waits = [&] { return completions.finished() < until; };
  while (PassUntilMoved(Backoff(spins && waits()).passes()) && waits() && !lock_.IsAwaited()) {
  }
}

bool Worker::AfterPass(bool moved) {
  if (!moved) moved = links_->Poll();
  if (listening_.load(std::memory_order_relaxed)) moved |= AcceptAccesses();
  links_->Flush();
  return moved;
}

// Gives each peer whose access has begun to arrive a task that serves it.
bool Worker::AcceptAccesses() {
  bool any = false;
  for (const int peer : links_->linked()) {
    if (!links_->HasFrame(peer, kRequestRoute) || dispatcher_.IsServing(peer)) continue;
    Launch launch = {{{.peer = peer, .type = OpDescriptor::Type::kService}}};
    launch.completions = services_.get();
    Enqueue(launch);
    any = true;
  }
  return any;
}

void Worker::OnEnd(Task& task, bool failed) {
  if (task.IsShare()) return;  // The first worker records the whole call.
  if (failed) return recorder_.Fail(task.op, task.began);
  if (task.op.type == OpDescriptor::Type::kService) recorder_.CountService();
  recorder_.Finish(task.op, task.plan.get(), task.began);
  // Submitting threads need the cache line of a plan's reference count, so an engine drops its
  // references in batches.
  if (!task.for_engine) return;
  if (kept_.size() == kReleaseBatch) kept_.clear();
  kept_.push_back(std::move(task.plan));
}

void Worker::OnHalt(const Status& error) {
  for (;; sched_yield()) try {
      return report_(error);
    } catch (const std::bad_alloc&) {
      // Unless the failure is reported, the halted launches never end.
    }
}

Status Worker::FailureOf(const Task& task, const Status& error) const {
  const std::string operation = DescribeInFull(task.op);
  return absl::StrContains(error.message(), operation + " ")
             ? error
             : WithContext(error, FormatText("%s on rank %d", operation, rank_));
}

void Worker::CountRetries() {
  for (const int peer : links_->linked()) recorder_.link(peer).retries = links_->Retries(peer);
}

void Worker::Stop() {
  const Exclusive exclusive(*this);
  halted_ = true;
  listening_.store(false);
  CountRetries();
  links_->Close();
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

void Worker::WithRecorder(absl::FunctionRef<void(Recorder&)> use) {
  const Exclusive exclusive(*this);
  CountRetries();
  use(recorder_);
}

}  // namespace hccl
