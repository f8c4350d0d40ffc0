#include "cuda/itinerary.h"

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

Itinerary::~Itinerary() {
  if (!committed_) {
    for (const Leg& leg : legs_) leg.turn.stage->Withdraw(leg.turn.group);
  } else if (!enqueued_) {
    const Status why =
        failure_.ok() ? Error(hcclSystemError, "its CUDA work was not enqueued") : failure_;
    for (const Member& member : members_) member.passage->gate.Break(why);
  }
}

Status Itinerary::Prepare(std::span<StreamRequest> requests) {
  for (StreamRequest& request : requests) {
    if (request.stream->device() == nullptr) continue;
    if (request.submitter->mode() == Mode::kHost) {
      return Error(hcclInvalidUsage,
                   "a CUDA stream needs an engine to serve it, and HCCL_MODE=host has none");
    }
    const Scope scope(static_cast<CudaStream*>(request.stream->device())->context());
    HCCL_ASSIGN_OR_RETURN(Leg* const leg, LegOf(request));
    const bool captured = leg->turn.recording != nullptr;
    if (captured) HCCL_RETURN_IF_ERROR(CheckCapturable(request));
    HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Passage> made, Passage::For(request, captured));
    made->tracker.emplace(made->gate, request, leg->stream->failures(), captured,
                          leg->stream->settings().timeout);
    HCCL_ASSIGN_OR_RETURN(Passage* const passage,
                          leg->turn.stage->Admit(std::move(made), leg->turn.group));
    members_.push_back({&request, leg, passage, PhaseOf(request), CountEarlierMessages(request)});
  }
  OrderPhases();
  for (const Leg& leg : legs_) HCCL_RETURN_IF_ERROR(Accommodate(leg));
  return OkStatus();
}

StatusOr<Itinerary::Leg*> Itinerary::LegOf(const StreamRequest& request) {
  auto* stream = static_cast<CudaStream*>(request.stream->device());
  const auto found = std::ranges::find(legs_, stream, &Leg::stream);
  if (found != legs_.end()) return &*found;
  HCCL_ASSIGN_OR_RETURN(CudaStream::Turn turn, stream->StartGroup(request.submitter->mode()));
  return &legs_.emplace_back(Leg{stream, std::move(turn)});
}

// A rank's nth collective on a communicator shares its phase with those of the other ranks.
size_t Itinerary::PhaseOf(const StreamRequest& request) {
  if (!std::holds_alternative<Scalar>(request.launch.operation)) return kLastPhase;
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
void Itinerary::OrderPhases() {
  std::vector<std::vector<size_t>> follows(phases_.size());
  std::map<const void*, size_t> latest;
  for (const Member& member : members_) {
    if (member.phase == kLastPhase) continue;
    for (const void* sequence :
         std::array<const void*, 2>{member.leg, member.request->communicator}) {
      const size_t before =
          std::exchange(latest.try_emplace(sequence, member.phase).first->second, member.phase);
      if (before != member.phase) follows[member.phase].push_back(before);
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
  for (Member& member : members_) {
    if (member.phase != kLastPhase) member.phase = position[member.phase];
  }
  std::ranges::stable_sort(members_, {}, &Member::phase);
}

size_t Itinerary::CountEarlierMessages(const StreamRequest& request) {
  if (!std::holds_alternative<PointToPoint>(request.launch.operation)) return 0;
  const Collective& call = request.launch.plan->call;
  return messages_[{request.communicator, call.to, call.from, request.launch.route}]++;
}

// The last phase has memory to itself, since it starts first. The others share the rest.
size_t Itinerary::LayOut(const Leg& leg, Passage::Thrift thrift) {
  size_t shared_from = 0;
  size_t end = 0;
  size_t most = 0;
  size_t phase = kLastPhase;
  for (auto member = members_.rbegin(); member != members_.rend(); ++member) {
    if (member->leg != &leg) continue;
    if (std::exchange(phase, member->phase) != member->phase) end = shared_from;
    member->offset = end;
    end += member->passage->Fit(thrift, /*whole=*/phase == kLastPhase && members_.size() > 1);
    if (phase == kLastPhase) shared_from = end;
    most = std::max(most, end);
  }
  return most;
}

Status Itinerary::Accommodate(const Leg& leg) {
  using enum Passage::Thrift;
  const uint64_t limit = leg.stream->settings().cuda_staging;
  size_t bytes = 0;
  for (const Passage::Thrift thrift : {kNone, kReuseSlots, kSmallSlots, kOneSlot}) {
    bytes = LayOut(leg, thrift);
    if (bytes <= limit) break;
  }
  if (bytes > limit) {
    return Error(hcclInvalidUsage, "it needs %s of pinned memory, but HCCL_CUDA_STAGING allows %s",
                 FormatBytes(bytes), FormatBytes(limit));
  }
  const Scope scope(leg.stream->context());
  HCCL_ASSIGN_OR_RETURN(std::byte* const staging,
                        leg.turn.stage->Staging(bytes, limit, leg.turn.group));
  for (const Member& member : members_) {
    if (member.leg == &leg) member.passage->Place(staging + member.offset, member.request->launch);
  }
  return OkStatus();
}

Status Itinerary::Commit(absl::FunctionRef<Status()> ring) {
  committed_ = true;
  for (const Member& member : members_) {
    const CudaStream::Turn& turn = member.leg->turn;
    if (turn.recording != nullptr)
      failure_.Update(turn.recording->Add(turn.group, *member.request, *member.passage->tracker));
  }
  if (failure_.ok()) failure_ = ring();
  return failure_;
}

Status Itinerary::Enqueue() {
  failure_ = EnqueueCalls();
  if (!failure_.ok()) {
    // The streams may now end the group before the launches do.
    for (const Leg& leg : legs_) ReserveStaging(leg.turn.stage->progress());
    // At once, since the stream may be waiting for these launches with its queue full.
    for (const Member& member : members_) member.passage->gate.Break(failure_);
  }
  for (const Leg& leg : legs_) failure_.Update(Close(leg));
  enqueued_ = failure_.ok();
  return failure_;
}

Status Itinerary::EnqueueCalls() {
  for (const Leg& leg : legs_) {
    if (leg.turn.recording == nullptr) continue;
    const Scope scope(leg.stream->context());
    HCCL_RETURN_IF_ERROR(SwitchTo(leg));
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamWriteValue64, leg.stream->main(),
                                   leg.turn.stage->progress_on_device(), leg.turn.group, 0));
  }
  for (const Member& member : members_) {
    if (member.phase == kLastPhase)
      HCCL_RETURN_IF_ERROR(Offer(member, 0, member.passage->gate.segments.slots));
  }
  for (auto first = members_.begin(); first != members_.end();) {
    const auto end = std::ranges::upper_bound(members_, first->phase, {}, &Member::phase);
    HCCL_RETURN_IF_ERROR(EnqueuePhase({std::exchange(first, end), end}));
  }
  return OkStatus();
}

Status Itinerary::EnqueuePhase(std::span<Member> members) {
  std::vector<Member*> heap;
  for (Member& member : members) {
    if (member.phase != kLastPhase)
      HCCL_RETURN_IF_ERROR(Offer(member, 0, member.passage->gate.segments.slots));
    heap.push_back(&member);
  }
  // Messages to one peer run in the order of their calls, so one that reuses its slots must not
  // be waited for while an earlier one has yet to offer its own.
  const auto key = [](const Member* member) {
    return std::tuple(member->queued_behind, member->passage->Reach(member->passed), member);
  };
  const auto later = [&](const Member* a, const Member* b) { return key(a) > key(b); };
  std::ranges::make_heap(heap, later);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, later);
    Member& member = *heap.back();
    HCCL_RETURN_IF_ERROR(Await(member));
    if (member.passed == member.passage->gate.segments.count) {
      heap.pop_back();
    } else {
      std::ranges::push_heap(heap, later);
    }
  }
  return OkStatus();
}

// A graph may run its branches in any order, even one after another. So a group is one chain in it.
Status Itinerary::SwitchTo(const Leg& leg) {
  if (leg.turn.recording == nullptr) return OkStatus();
  const CudaStream* last = std::exchange(last_in_capture_[leg.turn.capture], leg.stream);
  if (last == nullptr || last == leg.stream) return OkStatus();
  return last->Order(last->main(), leg.stream->main());
}

// Hands segments to the engine, once the main stream's work so far is done with their slots.
Status Itinerary::Offer(const Member& member, uint64_t first, uint64_t end) {
  const CudaStream& stream = *member.leg->stream;
  Passage& passage = *member.passage;
  const Scope scope(stream.context());
  HCCL_RETURN_IF_ERROR(SwitchTo(*member.leg));
  const bool aside = passage.gate.segments.slots > 1 && member.leg->turn.recording == nullptr;
  CUstream on = aside ? stream.side() : stream.main();
  if (aside) {
    HCCL_RETURN_IF_ERROR(stream.Order(stream.main(), stream.side()));
    member.leg->uses_side = true;
  }
  for (uint64_t segment = first; segment < end; ++segment) {
    HCCL_RETURN_IF_ERROR(passage.Before(segment, on));
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamWriteValue64, on,
                                   passage.words_on_device + offsetof(Gate::Words, reached),
                                   segment + 1, 0));
  }
  return OkStatus();
}

// Takes the member's next segment back, and offers the one that follows it in its slot.
Status Itinerary::Await(Member& member) {
  const CudaStream& stream = *member.leg->stream;
  Passage& passage = *member.passage;
  const Gate::Segments& segments = passage.gate.segments;
  const CUdeviceptr passed = passage.words_on_device + offsetof(Gate::Words, passed);
  const uint64_t segment = member.passed++;
  const Scope scope(stream.context());
  HCCL_RETURN_IF_ERROR(SwitchTo(*member.leg));
  HCCL_RETURN_IF_ERROR(
      HCCL_CUDA(cuStreamWaitValue64, stream.main(), passed, segment + 1, CU_STREAM_WAIT_VALUE_GEQ));
  HCCL_RETURN_IF_ERROR(passage.After(segment, stream.main()));
  const uint64_t next = segment + segments.slots;
  if (next < segments.count) return Offer(member, next, next + 1);
  // A replay waits for the same values again.
  const bool resets = member.passed == segments.count && member.leg->turn.recording != nullptr;
  return resets ? HCCL_CUDA(cuStreamWriteValue32, stream.main(), passed, 0, 0) : OkStatus();
}

Status Itinerary::Close(const Leg& leg) {
  const CudaStream& stream = *leg.stream;
  const Scope scope(stream.context());
  if (leg.uses_side) HCCL_RETURN_IF_ERROR(stream.Order(stream.side(), stream.main()));
  if (leg.turn.recording != nullptr) return OkStatus();
  return HCCL_CUDA(cuStreamWriteValue64, stream.main(), leg.turn.stage->progress_on_device(),
                   leg.turn.group, 0);
}

}  // namespace hccl::cuda
