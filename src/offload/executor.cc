#include "offload/executor.h"

#include <typeinfo>

#include "base/shared_heap.h"
#include "offload/executor_steps.h"

namespace hccl {
namespace {

// For copies that no other core takes part in, a thread is both ends of a tuner.
void CopyLocally(std::byte* to, const std::byte* from, size_t bytes) {
  static thread_local CopyTuner::Requests requests;
  static thread_local CopyTuner tuner(requests, requests);
  tuner.BeginWrite(bytes);
  Copy(tuner.ReadMethod(bytes), to, from, bytes);
  tuner.EndWrite();
  const CopyTuner::Stamp stamp = tuner.TakeStamp();
  tuner.CountFrame(stamp.request, bytes, stamp.ns);
}

}  // namespace

constinit const Executor::Handlers Executor::kSharedMemoryHandlers =
    HandlersFor<Handling::kSharedMemory>();
constinit const Executor::Handlers Executor::kCopyHandlers = HandlersFor<Handling::kCopy>();

void Executor::Load(const Launch& launch) {
  unfinished_ = nullptr;  // If memory runs out, nobody must look at the cursors of the last run.
  BoundPlan& bound = bound_plans_.Obtain(launch, recorder_);
  const BlockLayout* blocks = launch.blocks();
  if (launch.IsShare()) {
    const SharedRun::Arguments& arguments = std::get<SharedRun*>(launch.extra)->arguments();
    blocks = arguments.blocks;
    scalar_ = arguments.scalar;
  } else if (const Scalar* scalar = launch.scalar()) {
    scalar_ = *scalar;
    if (scalar->address != nullptr) {
      std::memcpy(scalar_.value.data(), scalar->address, SizeOf(launch.plan->call.type));
    }
  }
  if (launch.plan->call.op == ReduceOp::kPreMulSum) {
    for (Step& step : bound.steps) step.reduction.scalar = scalar_.value.data();
  }
  Load(bound, launch, blocks, launch.gate);
  if (launch.IsShare()) CountAsContinuation();
  if (launch.gate == nullptr) return;
  first_slot_ = {const_cast<std::byte*>(launch.input), launch.output};
  EnterSegment(0);
}

[[gnu::noinline]] void Executor::SetUp(const Call& call, const BlockLayout* blocks, Gate* gate) {
  BoundPlan& bound = *bound_;
  const uint64_t count = call.op.count;
  const uint64_t pitch =
      gate != nullptr && gate->segments.pitch != 0 ? gate->segments.pitch : count;
  if (blocks != nullptr || bound.count != count || bound.pitch != pitch) {
    bound.BindLengths(count, pitch, blocks);
    if (bound.iterations > 1 && sharers_ != nullptr)
      bound.KeepShare(sharers_->sharing, sharers_->index);
  }
  if (!bound.lanes_stay_open) OpenLanes();
  if (bound.plan->has_state) SetUpState();
  extras_.gate = gate;
  ChooseHandlers();
  const bool is_shared = bound.iterations < bound.slicing.iterations;
  if (is_shared && sharers_->index == 0) StartOtherShares(call, blocks);
  extras_.any = !bound.lanes_stay_open || extras_.zero_copy || gate != nullptr || is_shared;
  // Whether large frames are read in place depends on where the next run's buffers are.
  bound.is_ready = !extras_.any && !bound.plan->has_state && blocks == nullptr &&
                   recorder_.trace() == nullptr && bound.largest_frame < kMinZeroCopyBytes;
}

[[gnu::noinline]] void Executor::StartOtherShares(const Call& call, const BlockLayout* blocks) {
  SharedRun& run = sharers_->TakeRun();
  run.Start(call, bound_->plan, {blocks, extras_.gate, scalar_},
            bound_->share.WorkersAmong(bound_->slicing.iterations));
  extras_.shared_run = &run;
  extras_.gate = run.first_gate();
}

[[gnu::noinline]] void Executor::SetUpState() {
  const PreparedPlan& plan = *bound_->plan;
  const Slicing& slicing = bound_->slicing;
  signals_.assign(plan.signals, 0);
  const size_t lines = plan.ScratchBytes(slicing) / sizeof(CacheLine) + 1;
  if (scratch_.size() < lines) scratch_.resize(lines);
  buffers_[static_cast<size_t>(Space::kScratch)] = scratch_.front().bytes.data();

  local_lanes_.resize(std::max(local_lanes_.size(), plan.local_lanes.size()));
  for (size_t i = 0; i < plan.local_lanes.size(); ++i) {
    const auto [frames, unit_bytes] = plan.local_lanes[i];
    local_lanes_[i].Reset(std::min<uint64_t>(frames * slicing.iterations, plan.local_slots),
                          unit_bytes * slicing.slice);
    bound_->lanes[plan.lanes.size() + i].lane = &local_lanes_[i];
  }
}

[[gnu::noinline]] void Executor::OpenLanes() {
  BoundPlan& bound = *bound_;
  bool stay_open = true;
  bool on_shared_memory = bound.plan->local_lanes.empty();
  for (size_t i = 0; i < bound.plan->lanes.size(); ++i) {
    OpenLane(i);
    const Lane* lane = bound.lanes[i].lane;
    stay_open &= lane != nullptr && bound.route + bound.plan->lanes[i].channel < kDedicatedLanes;
    on_shared_memory &= stay_open && typeid(*lane) == typeid(ShmLane);
  }
  bound.lanes_stay_open = stay_open;
  bound.on_shared_memory = on_shared_memory;
}

void Executor::OpenLane(size_t index) {
  const PreparedPlan::LaneUse& use = bound_->plan->lanes[index];
  BoundLane& lane = bound_->lanes[index];
  lane.lane = links_.OpenLane(lane.peer, bound_->route + use.channel, use.sends, use.receives);
  if (lane.lane == nullptr) return;
  lane.zero_copy = lane.lane->zero_copy();
  lane.device_access = lane.lane->device_access();
}

// Asks for all of the links that the run will use, so that they connect side by side.
[[gnu::noinline]] Lane* Executor::AwaitLink(const BoundLane& lane) {
  if (!std::exchange(extras_.links_wanted, true)) {
    for (Step& step : bound_->steps) {
      if (step.iterations == 0) continue;
      for (const BoundOperand& operand : step.all_operands()) {
        if (operand.lane != nullptr && operand.lane->lane == nullptr) {
          links_.Want(operand.lane->peer);
        }
      }
    }
  }
  OpenLane(&lane - bound_->lanes.data());
  // A link that has fallen back from shared memory may be the worker's first on a network.
  if (!extras_.zero_copy && links_.has_network()) ChooseHandlers();
  return lane.lane;
}

inline const Executor::Handlers& Executor::HandlersOfRun() const {
  if (!extras_.zero_copy) return bound_->on_shared_memory ? kSharedMemoryHandlers : kCopyHandlers;
  // A run on a device has verbs links, so it always has zero copy.
  return extras_.gate != nullptr && extras_.gate->on_device ? kDeviceHandlers : kZeroCopyHandlers;
}

inline void Executor::ChooseHandlers() {
  static constinit std::atomic<uint64_t> multicast_runs = 0;
  const bool multicasts = bound_->largest_frame >= kMinMulticastBytes &&
                          bound_->plan->has_multicast && links_.shm_links() > 1;
  if (multicasts) extras_.multicast_run = ++multicast_runs;
  extras_.zero_copy = links_.has_network() || multicasts ||
                      (bound_->largest_frame >= kMinZeroCopyBytes && SharedHeap::Get().in_use());
  if (extras_.zero_copy) send_sequences_.assign(bound_->steps.size(), 0);
  const bool loops = extras_.zero_copy || bound_->slicing.iterations > 1;
  const BoundPlan::Handler wrapper = recorder_.trace() != nullptr ? RunTraced
                                     : loops                      ? RunTurns
                                                                  : nullptr;
  const Handlers& handlers = HandlersOfRun();
  for (Step& step : bound_->steps) {
    step.run = wrapper != nullptr ? wrapper : handlers[static_cast<size_t>(step.shape)];
  }
}

bool Executor::RunTurns(Executor& self, Step& step, Cursor& cursor) {
  const BoundPlan& bound = *self.bound_;
  if (self.extras_.has_posted && cursor.turn == 0 && !self.FlowAllows(step, cursor)) return false;
  const uint64_t end = std::min(self.end_iteration_, step.iterations);
  cursor.turns = std::min<uint64_t>(bound.slicing.window, end - std::min(end, cursor.batch));
  const BoundPlan::Handler handler = self.HandlersOfRun()[static_cast<size_t>(step.shape)];
  for (const uint32_t first_turn = cursor.turn; cursor.turn < cursor.turns; ++cursor.turn) {
    bound.Seek(step, cursor.batch, cursor.turn);
    if (handler(self, step, cursor)) continue;
    self.turn_moved_ = cursor.turn != first_turn;
    return false;
  }
  cursor.turn = cursor.posted = cursor.landed = 0;
  return true;
}

[[gnu::noinline]] Progress Executor::TearDown(bool moved) {
  if (extras_.zero_copy && !AllCompleted()) return Unfinished(moved);
  extras_.incomplete_peer = kNoRank;
  if (extras_.gate != nullptr && segment_ + 1 < extras_.gate->segments.count) {
    return AwaitNextSegment(moved);
  }
  if (SharedRun* const run = extras_.shared_run) {
    if (!run->OthersHaveFinished()) return Unfinished(moved);
    run->AdvanceGate();
    sharers_->GiveBack(*run);
  }
  for (size_t i = 0; i < bound_->plan->lanes.size(); ++i) {
    const PreparedPlan::LaneUse& use = bound_->plan->lanes[i];
    const BoundLane& lane = bound_->lanes[i];
    links_.CloseLane(lane.peer, bound_->route + use.channel, lane.lane, use.sends, use.receives);
  }
  if (!extras_.continues) CountOperation();
  extras_ = {};
  return Progress::kDone;
}

// A copy into or out of shared memory is made in the way that its lane has found fastest.
[[gnu::noinline]] void Executor::CopyLarge(const Step& step, size_t operand, std::byte* to,
                                           const std::byte* from) {
  const auto tuner_of = [&](size_t i) {
    const BoundLane* const bound = step.operands[i].lane;
    return bound != nullptr && step.entry.blocks == 1 ? bound->lane->copy_tuner() : nullptr;
  };
  const size_t bytes = step.operands[operand].bytes;
  if (step.reduction.stream && operand == step.entry.sources) {
    Copy(CopyMethod::kStreaming, to, from, bytes);
  } else if (CopyTuner* const writer = tuner_of(operand)) {
    Copy(writer->BeginWrite(bytes), to, from, bytes);
    writer->EndWrite();
  } else if (const CopyTuner* const reader = tuner_of(0)) {
    Copy(reader->ReadMethod(bytes), to, from, bytes);
  } else {
    CopyLocally(to, from, bytes);
  }
}

// Blocks lie packed in a frame, a slice apart in scratch, and a pitch apart in the user's buffers,
// times the operand's stride.
[[gnu::noinline]] void Executor::ProduceFurtherBlocks(Step& step, std::byte** addresses) const {
  const Wqe& entry = step.entry;
  const Operand* const operands = &bound_->plan->operands[entry.first_operand];
  for (uint32_t block = 1; block < entry.blocks; ++block) {
    for (int i = 0; i < entry.sources + entry.destinations; ++i) {
      const uint64_t pitch =
          operands[i].space == Space::kScratch ? bound_->slicing.slice : bound_->pitch;
      addresses[i] += IsLane(operands[i])
                          ? step.operands[i].bytes
                          : pitch * operands[i].stride * step.operands[i].element_bytes;
    }
    Produce<Shape::kAny>(step, addresses);
  }
}

// It gives up, for the rest of the pass, after a few times as long as a cache line takes between
// distant cores. Other subgraphs would be held up, and on a network each look is a system call.
[[gnu::noinline]] const Frame* Executor::BusyPoll(Lane& lane) {
  constexpr int kLooks = 256;
  const bool suits = unfinished_->next_unfinished == nullptr && !links_.has_network();
  for (int look = 0; suits && look < kLooks; ++look) {
    if (const Frame* frame = lane.Peek()) return frame;
  }
  busy_polls_ = false;
  return nullptr;
}

}  // namespace hccl
