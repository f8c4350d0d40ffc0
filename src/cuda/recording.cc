#include "cuda/recording.h"

#include <map>

#include "base/process.h"
#include "comm/capture_ledger.h"

namespace hccl::cuda {
namespace {

struct RecordingCounts {
  std::mutex mutex;
  std::map<std::pair<CUcontext, uint64_t>, size_t> by_context;  // With the context's id.
};

}  // namespace

std::vector<Owner> Recording::Contexts() {
  RecordingCounts& counts = PerProcess<RecordingCounts>();
  const std::lock_guard lock(counts.mutex);
  std::vector<Owner> contexts;
  for (const auto& [owner, count] : counts.by_context) {
    if (count > 0) contexts.push_back({owner.first, owner.second});
  }
  return contexts;
}

Recording::Recording(std::unique_ptr<Stage> stage, Owner owner)
    : owner_(owner), stage_(std::move(stage)) {
  RecordingCounts& counts = PerProcess<RecordingCounts>();
  const std::lock_guard lock(counts.mutex);
  ++counts.by_context[{owner_.context, owner_.id}];
}

StatusOr<std::shared_ptr<Recording>> Recording::AttachTo(CUgraph graph, HostHeap heap, Mode mode) {
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Stage> stage, Stage::Make(heap, /*captured=*/true));
  HCCL_ASSIGN_OR_RETURN(const Owner owner, Owner::Current());
  const auto recording = std::make_shared<Recording>(std::move(stage), owner);
  HCCL_ASSIGN_OR_RETURN(recording->sequencer_, SequencerFor(mode));
  Launch launch = {.operation = Watching{recording.get()}};
  HCCL_RETURN_IF_ERROR(recording->carrier_.Submit(*recording->sequencer_, launch));

  using Share = std::shared_ptr<Recording>;
  auto share = std::make_unique<Share>(recording);
  CUuserObject object = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(
      cuUserObjectCreate, &object, share.get(),
      [](void* held) { delete static_cast<Share*>(held); }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  std::ignore = share.release();
  const Status retained = HCCL_CUDA(cuGraphRetainUserObject, graph, object, 1, 0);
  driver().cuUserObjectRelease(object, 1);
  HCCL_RETURN_IF_ERROR(retained);
  return recording;
}

Recording::~Recording() {
  closing_.store(true);
  if (sequencer_ != nullptr) sequencer_->worker()->HandOver();
  carrier_.Drain().IgnoreError();
  // Only a replay that died with its context leaves launches waiting.
  stage_->Break(Error(hcclAborted, "its CUDA graph was destroyed"));
  WaitUntil([&] { return completions_->finished() >= submitted_; },
            {.spins = false, .event = &completions_->advanced()});
  completions_->TakeError().IgnoreError();
  RecordingCounts& counts = PerProcess<RecordingCounts>();
  const std::lock_guard lock(counts.mutex);
  --counts.by_context[{owner_.context, owner_.id}];
}

Status Recording::Add(uint64_t group, StreamRequest& request, FailureTracker& tracker) {
  Launch& launch = request.launch;
  Submitter& submitter = *std::exchange(request.submitter, nullptr);
  if (std::holds_alternative<Scalar>(launch.operation) ||
      std::holds_alternative<PointToPoint>(launch.operation)) {
    HCCL_ASSIGN_OR_RETURN(launch.route, submitter.ledger()->NextRoute(launch));
  }
  const std::lock_guard lock(mutex_);
  Call& call = calls_.emplace_back();
  call.group = group;
  call.worker = submitter.worker();
  call.tracker = &tracker;
  call.launch = std::move(launch);
  call.launch.KeepBlocksIn(call.table);
  return OkStatus();
}

Progress Recording::Poll() {
  if (closing_.load()) return Progress::kDone;
  uint64_t* const word = stage_->progress();
  if (next_ == end_ && __atomic_load_n(word, __ATOMIC_RELAXED) == 0) return Progress::kBlocked;
  const std::lock_guard lock(mutex_);
  if (next_ == end_) {
    // In one step, since the stream does not wait for a group whose launches have all failed.
    const uint64_t group = __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE);
    before_group_ = submitted_;
    next_ = std::ranges::lower_bound(calls_, group, {}, &Call::group) - calls_.begin();
    end_ = std::ranges::upper_bound(calls_, group, {}, &Call::group) - calls_.begin();
  }
  while (next_ < end_ && Submit(calls_[next_])) ++next_;
  return Progress::kMoved;
}

// Returns false if the doorbell is full.
bool Recording::Submit(const Call& call) {
  if (const Status error = call.worker->error(); !error.ok()) call.tracker->WarnOfReplay(error);
  if (call.launch.gate->failed()) return true;
  Launch launch = call.launch.ForReplay();
  launch.completions = completions_.get();
  launch.after = before_group_;  // So that it does not pass on what a failed call left.
  launch.for_engine = true;
  const bool rung = call.worker->TrySubmit(launch);
  if (rung) ++submitted_;
  call.worker->Wake(/*engine=*/true);
  call.worker->FailIfBroken();
  return rung;
}

void Recording::Abandon() {
  const std::lock_guard lock(mutex_);
  for (const Call& call : calls_) call.launch.gate->Fail();
}

// On threads, since CUDA has no way to ask whether a whole context is idle, or to bound the wait.
std::function<bool()> WatchForReplays() {
  const auto busy = std::make_shared<std::atomic<int>>(0);
  for (const Owner& owner : Recording::Contexts()) {
    if (Owner::Of(owner.context) != owner) continue;
    ++*busy;
    StatusOr<std::thread> thread = StartThread("hccl-exit", [busy, owner] {
      driver().cuCtxSetCurrent(owner.context);
      driver().cuCtxSynchronize();
      --*busy;
    });
    if (thread.ok()) {
      thread->detach();
    } else {
      --*busy;
    }
  }
  return [busy] { return busy->load() > 0; };
}

}  // namespace hccl::cuda
