#include "cuda/staging_plan.h"

#include <numeric>

#include "base/parse.h"
#include "comm/communicator.h"

namespace hccl::cuda {
namespace {

Status CheckCapturable(const StreamRequest& request) {
  if (request.communicator == nullptr) {
    return Error(hcclInvalidUsage,
                 "a CUDA graph can capture only calls on a communicator; CUDA has its own words, "
                 "callbacks and child graphs");
  }
  return Capture::CheckKind(request.launch);
}

}  // namespace

StagingPlan::~StagingPlan() {
  if (!committed_) {
    for (const StreamPart& part : parts_) part.target.arena->DropGroup(part.target.group);
  } else if (!enqueued_) {
    const Status why =
        failure_.ok() ? Error(hcclSystemError, "its CUDA work was not enqueued") : failure_;
    for (const Call& call : calls_) call.op->gate.Break(why);
  }
}

Status StagingPlan::Prepare(std::span<StreamRequest> requests) {
  for (StreamRequest& request : requests) {
    if (request.stream->device() == nullptr) continue;
    if (request.submitter->mode() == Mode::kHost) {
      return Error(hcclInvalidUsage,
                   "a CUDA stream needs an engine to serve it, and HCCL_MODE=host has none");
    }
    const Scope scope(static_cast<CudaStream*>(request.stream->device())->context());
    HCCL_ASSIGN_OR_RETURN(StreamPart* const part, PartOf(request));
    const bool captured = part->target.captured_calls != nullptr;
    if (captured) HCCL_RETURN_IF_ERROR(CheckCapturable(request));
    HCCL_ASSIGN_OR_RETURN(std::unique_ptr<StreamOp> made, StreamOp::For(request, captured));
    made->tracker.emplace(made->gate, request, part->stream->failures(), captured,
                          part->stream->settings().timeout);
    HCCL_ASSIGN_OR_RETURN(StreamOp* const op,
                          part->target.arena->AddOp(std::move(made), part->target.group));
    calls_.push_back({&request, part, op, PhaseOf(request), CountEarlierMessages(request)});
  }
  OrderPhases();
  for (const StreamPart& part : parts_) HCCL_RETURN_IF_ERROR(AssignStaging(part));
  return OkStatus();
}

StatusOr<StagingPlan::StreamPart*> StagingPlan::PartOf(const StreamRequest& request) {
  auto* stream = static_cast<CudaStream*>(request.stream->device());
  const auto found = std::ranges::find(parts_, stream, &StreamPart::stream);
  if (found != parts_.end()) return &*found;
  HCCL_ASSIGN_OR_RETURN(CudaStream::GroupTarget target,
                        stream->StartGroup(request.submitter->mode()));
  return &parts_.emplace_back(StreamPart{stream, std::move(target)});
}

// A rank's nth collective on a communicator shares its phase with those of the other ranks.
size_t StagingPlan::PhaseOf(const StreamRequest& request) {
  if (!request.launch.op.IsCollective()) return kLastPhase;
  const auto id = request.communicator->session().CommunicatorId();
  auto phase = std::ranges::find_if(phases_, [&](const auto& each) {
    return each.first == id && std::ranges::count(each.second, request.communicator) == 0;
  });
  if (phase == phases_.end()) phase = phases_.insert(phase, {id, {}});
  phase->second.push_back(request.communicator);
  return phase - phases_.begin();
}

// Ranks may have given their calls in any interleaving, so a phase that was seen first may still
// follow another on some stream or communicator. Only if two contradict each other does one yield.
void StagingPlan::OrderPhases() {
  std::vector<std::vector<size_t>> follows(phases_.size());
  std::map<const void*, size_t> latest;
  for (const Call& call : calls_) {
    if (call.phase == kLastPhase) continue;
    for (const void* sequence : std::array<const void*, 2>{call.part, call.request->communicator}) {
      const size_t before =
          std::exchange(latest.try_emplace(sequence, call.phase).first->second, call.phase);
      if (before != call.phase) follows[call.phase].push_back(before);
    }
  }
  std::vector<size_t> waiting(phases_.size());
  std::iota(waiting.rbegin(), waiting.rend(), 0);
  std::vector<size_t> position(phases_.size(), kLastPhase);
  const auto placed = [&](size_t phase) { return position[phase] != kLastPhase; };
  for (size_t next = 0; !waiting.empty(); ++next) {
    auto ready = std::find_if(waiting.rbegin(), waiting.rend(), [&](size_t phase) {
      return std::ranges::all_of(follows[phase], placed);
    });
    if (ready == waiting.rend()) ready = waiting.rbegin();
    position[*ready] = next;
    waiting.erase(std::next(ready).base());
  }
  for (Call& call : calls_) {
    if (call.phase != kLastPhase) call.phase = position[call.phase];
  }
  std::ranges::stable_sort(calls_, {}, &Call::phase);
}

size_t StagingPlan::CountEarlierMessages(const StreamRequest& request) {
  const OpDescriptor& op = request.launch.op;
  return op.IsMessage() ? messages_[{request.communicator, op.type, op.peer, op.route}]++ : 0;
}

// The last phase has memory to itself, because its copies start first. The other phases run one
// after another, and so share the rest.
size_t StagingPlan::LayOut(const StreamPart& part, StreamOp::Strategy strategy) {
  size_t shared_from = 0;
  size_t end = 0;
  size_t most = 0;
  size_t phase = kLastPhase;
  for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
    if (call->part != &part) continue;
    if (std::exchange(phase, call->phase) != call->phase) end = shared_from;
    call->offset = end;
    end += call->op->PlanSegments(strategy, /*whole=*/phase == kLastPhase && calls_.size() > 1);
    if (phase == kLastPhase) shared_from = end;
    most = std::max(most, end);
  }
  return most;
}

Status StagingPlan::AssignStaging(const StreamPart& part) {
  using enum StreamOp::Strategy;
  const uint64_t limit = part.stream->settings().cuda_staging;
  size_t bytes = 0;
  for (const StreamOp::Strategy strategy : {kFastest, kReuseSlots, kSmallSlots, kOneSlot}) {
    bytes = LayOut(part, strategy);
    if (bytes <= limit) break;
  }
  if (bytes > limit) {
    return Error(hcclInvalidUsage, "it needs %s of pinned memory, but HCCL_CUDA_STAGING allows %s",
                 FormatBytes(bytes), FormatBytes(limit));
  }
  const Scope scope(part.stream->context());
  HCCL_ASSIGN_OR_RETURN(std::byte* const staging,
                        part.target.arena->Staging(bytes, limit, part.target.group));
  for (const Call& call : calls_) {
    if (call.part == &part) call.op->Place(staging + call.offset, call.request->launch);
  }
  return OkStatus();
}

Status StagingPlan::Commit(absl::FunctionRef<Status()> submit) {
  committed_ = true;
  for (const Call& call : calls_) {
    const CudaStream::GroupTarget& target = call.part->target;
    if (target.captured_calls != nullptr)
      failure_.Update(target.captured_calls->Add(target.group, *call.request, call.op->gate));
  }
  if (failure_.ok()) failure_ = submit();
  return failure_;
}

Status StagingPlan::Enqueue() {
  failure_ = EnqueueCalls();
  if (!failure_.ok()) {
    // The streams may now end the group before the launches do.
    for (const StreamPart& part : parts_) ReserveStaging(part.target.arena->progress());
    // The launches fail at once, because the stream may be waiting for them with its queue full.
    for (const Call& call : calls_) call.op->gate.Break(failure_);
  }
  for (const StreamPart& part : parts_) failure_.Update(Close(part));
  enqueued_ = failure_.ok();
  return failure_;
}

Status StagingPlan::EnqueueCalls() {
  for (const StreamPart& part : parts_) {
    if (part.target.captured_calls == nullptr) continue;
    const Scope scope(part.stream->context());
    HCCL_RETURN_IF_ERROR(SwitchTo(part));
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamWriteValue64, part.stream->main(),
                                   part.target.arena->progress_on_device(), part.target.group, 0));
  }
  for (const Call& call : calls_) {
    if (call.phase == kLastPhase)
      HCCL_RETURN_IF_ERROR(EnqueueInputs(call, 0, call.op->gate.segments.slots));
  }
  for (auto first = calls_.begin(); first != calls_.end();) {
    const auto end = std::ranges::upper_bound(calls_, first->phase, {}, &Call::phase);
    HCCL_RETURN_IF_ERROR(EnqueuePhase({std::exchange(first, end), end}));
  }
  return OkStatus();
}

Status StagingPlan::EnqueuePhase(std::span<Call> calls) {
  std::vector<Call*> heap;
  for (Call& call : calls) {
    if (call.phase != kLastPhase)
      HCCL_RETURN_IF_ERROR(EnqueueInputs(call, 0, call.op->gate.segments.slots));
    heap.push_back(&call);
  }
  // Messages to one peer run in the order of their calls, so one that reuses its slots must not
  // be waited for while an earlier one has yet to offer its own.
  const auto key = [](const Call* call) {
    return std::tuple(call->queued_behind, call->op->ProgressAfter(call->passed), call);
  };
  const auto later = [&](const Call* a, const Call* b) { return key(a) > key(b); };
  std::ranges::make_heap(heap, later);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, later);
    Call& call = *heap.back();
    HCCL_RETURN_IF_ERROR(EnqueueWait(call));
    if (call.passed == call.op->gate.segments.count) {
      heap.pop_back();
    } else {
      std::ranges::push_heap(heap, later);
    }
  }
  return OkStatus();
}

// A graph may run its branches in any order, even one after another. So a group is one chain in it.
Status StagingPlan::SwitchTo(const StreamPart& part) {
  if (part.target.captured_calls == nullptr) return OkStatus();
  const CudaStream* last = std::exchange(last_in_capture_[part.target.capture], part.stream);
  if (last == nullptr || last == part.stream) return OkStatus();
  return last->Order(last->main(), part.stream->main());
}

// Hands segments to the engine, once the main stream's work so far is done with their slots.
Status StagingPlan::EnqueueInputs(const Call& call, uint64_t first, uint64_t end) {
  const CudaStream& stream = *call.part->stream;
  StreamOp& op = *call.op;
  const Scope scope(stream.context());
  HCCL_RETURN_IF_ERROR(SwitchTo(*call.part));
  const bool on_side = op.gate.segments.slots > 1 && call.part->target.captured_calls == nullptr;
  CUstream on = on_side ? stream.side() : stream.main();
  if (on_side) {
    HCCL_RETURN_IF_ERROR(stream.Order(stream.main(), stream.side()));
    call.part->uses_side = true;
  }
  for (uint64_t segment = first; segment < end; ++segment) {
    HCCL_RETURN_IF_ERROR(op.Before(segment, on));
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamWriteValue64, on,
                                   op.words_on_device + offsetof(StreamGate::Words, reached),
                                   segment + 1, 0));
  }
  return OkStatus();
}

// Enqueues the wait for the call's next segment and the copy of its output, and then the input of
// the segment that reuses its slot.
Status StagingPlan::EnqueueWait(Call& call) {
  const CudaStream& stream = *call.part->stream;
  StreamOp& op = *call.op;
  const Gate::Segments& segments = op.gate.segments;
  const CUdeviceptr passed = op.words_on_device + offsetof(StreamGate::Words, passed);
  const uint64_t segment = call.passed++;
  const Scope scope(stream.context());
  HCCL_RETURN_IF_ERROR(SwitchTo(*call.part));
  HCCL_RETURN_IF_ERROR(
      HCCL_CUDA(cuStreamWaitValue64, stream.main(), passed, segment + 1, CU_STREAM_WAIT_VALUE_GEQ));
  HCCL_RETURN_IF_ERROR(op.After(segment, stream.main()));
  const uint64_t next = segment + segments.slots;
  if (next < segments.count) return EnqueueInputs(call, next, next + 1);
  // The flag is reset, because the next replay waits for the same values again.
  const bool resets = call.passed == segments.count && call.part->target.captured_calls != nullptr;
  return resets ? HCCL_CUDA(cuStreamWriteValue32, stream.main(), passed, 0, 0) : OkStatus();
}

Status StagingPlan::Close(const StreamPart& part) {
  const CudaStream& stream = *part.stream;
  const Scope scope(stream.context());
  if (part.uses_side) HCCL_RETURN_IF_ERROR(stream.Order(stream.side(), stream.main()));
  if (part.target.captured_calls != nullptr) return OkStatus();
  return HCCL_CUDA(cuStreamWriteValue64, stream.main(), part.target.arena->progress_on_device(),
                   part.target.group, 0);
}

}  // namespace hccl::cuda
