#include "cuda/captured_calls.h"

#include <map>

#include "base/process.h"
#include "scheduler/capture_ledger.h"

namespace hccl::cuda {
namespace {

struct CaptureCounts {
  Mutex mutex;
  std::map<std::pair<CUcontext, uint64_t>, size_t> by_context
      ABSL_GUARDED_BY(mutex);  // With the context's id.
};

}  // namespace

std::vector<ContextRef> CapturedCalls::Contexts() {
  CaptureCounts& counts = PerProcess<CaptureCounts>();
  const MutexLock lock(counts.mutex);
  std::vector<ContextRef> contexts;
  for (const auto& [owner, count] : counts.by_context) {
    if (count > 0) contexts.push_back({owner.first, owner.second});
  }
  return contexts;
}

CapturedCalls::CapturedCalls(std::unique_ptr<StagingArena> arena, ContextRef owner)
    : owner_(owner), arena_(std::move(arena)) {
  CaptureCounts& counts = PerProcess<CaptureCounts>();
  const MutexLock lock(counts.mutex);
  ++counts.by_context[{owner_.context, owner_.id}];
}

StatusOr<std::shared_ptr<CapturedCalls>> CapturedCalls::AttachTo(CUgraph graph, HostHeap heap,
                                                                 Mode mode) {
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<StagingArena> arena,
                        StagingArena::Make(heap, /*captured=*/true));
  HCCL_ASSIGN_OR_RETURN(const ContextRef owner, ContextRef::Current());
  const auto captured_calls = std::make_shared<CapturedCalls>(std::move(arena), owner);
  HCCL_RETURN_IF_ERROR(captured_calls->StartPolling(mode));

  using Share = std::shared_ptr<CapturedCalls>;
  auto share = std::make_unique<Share>(captured_calls);
  CUuserObject object = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(
      cuUserObjectCreate, &object, share.get(),
      [](void* held) { delete static_cast<Share*>(held); }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  std::ignore = share.release();
  const Status retained = HCCL_CUDA(cuGraphRetainUserObject, graph, object, 1, 0);
  driver().cuUserObjectRelease(object, 1);
  HCCL_RETURN_IF_ERROR(retained);
  return captured_calls;
}

CapturedCalls::~CapturedCalls() {
  StopPolling().IgnoreError();
  // Only a replay that died with its context leaves launches waiting.
  arena_->Break(Error(hcclAborted, "its CUDA graph was destroyed"));
  AwaitLaunches().IgnoreError();
  CaptureCounts& counts = PerProcess<CaptureCounts>();
  const MutexLock lock(counts.mutex);
  --counts.by_context[{owner_.context, owner_.id}];
}

Status CapturedCalls::Add(uint64_t group, StreamRequest& request, StreamGate& gate) {
  Launch& launch = request.launch;
  Submitter& submitter = *std::exchange(request.submitter, nullptr);
  if (launch.plan != nullptr) HCCL_RETURN_IF_ERROR(submitter.ledger()->AssignRoute(launch.op));
  const MutexLock lock(mutex_);
  calls_.push_back({group, submitter.runner(), &gate, std::move(launch)});
  return OkStatus();
}

Progress CapturedCalls::Poll() {
  if (stopping()) return Progress::kDone;
  uint64_t* const word = arena_->progress();
  if (next_ == end_ && __atomic_load_n(word, __ATOMIC_RELAXED) == 0) return Progress::kBlocked;
  const MutexLock lock(mutex_);
  if (next_ == end_) {
    // The word is read and cleared atomically, because the stream does not wait for a group whose
    // launches have all failed.
    const uint64_t group = __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE);
    // A group follows the earlier ones, so that it never sends a failed call's undefined output.
    StartGroup();
    next_ = std::ranges::lower_bound(calls_, group, {}, &Call::group) - calls_.begin();
    end_ = std::ranges::upper_bound(calls_, group, {}, &Call::group) - calls_.begin();
  }
  while (next_ < end_ && Submit(calls_[next_])) ++next_;
  return Progress::kMoved;
}

// Returns false if the doorbell is full.
bool CapturedCalls::Submit(const Call& call) {
  if (const Status error = call.worker->error(); !error.ok())
    call.gate->tracker->WarnOfReplay(error);
  return call.gate->failed() || TrySubmit(*call.worker, call.launch);
}

void CapturedCalls::Abandon() {
  const MutexLock lock(mutex_);
  for (const Call& call : calls_) call.gate->Fail();
}

// The waits run on threads, because CUDA can neither query a whole context nor synchronize it with
// a timeout.
std::function<bool()> WatchForReplays() {
  const auto busy = std::make_shared<std::atomic<int>>(0);
  for (const ContextRef& owner : CapturedCalls::Contexts()) {
    if (ContextRef::Of(owner.context) != owner) continue;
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
