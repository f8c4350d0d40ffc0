#include "offload/executor.h"

#include "base/shared_heap.h"
#include "offload/executor_steps.h"

namespace hccl {

constinit const Executor::Handlers Executor::kCopyHandlers = HandlersFor<Handling::kCopy>();

[[gnu::noinline, gnu::flatten]] void Executor::SetUp(const PreparedPlan& plan, Route route,
                                                     int peer, const BlockLayout* blocks,
                                                     Gate* gate, const Scalar* scalar) {
  BoundPlan& bound = *bound_;
  // If memory runs out, nobody must look at the cursors of the last run.
  unfinished_end_ = cursors_.data();
  bound.skips_set_up = false;
  if (bound.plan_id != plan.id || bound.route != route) {
    bound.Bind(plan, route, peer, recorder_);
    if (cursors_.size() < plan.subgraphs.size()) cursors_.resize(plan.subgraphs.size());
    unfinished_end_ = cursors_.data();
  }
  const bool staged = gate != nullptr && gate->segments.pitch != 0;
  bound.BindLengths(label_.count, staged ? gate->segments.pitch : label_.count, blocks);
  end_iteration_ = bound.slicing.iterations;

  bool all_lanes_dedicated = true;
  for (size_t i = 0; i < plan.lanes.size(); ++i) {
    OpenLane(i);
    all_lanes_dedicated &=
        bound.lanes[i].lane != nullptr && route + plan.lanes[i].channel < kDedicatedLanes;
  }
  const bool has_state = plan.scratch_units + plan.signals + plan.local_lanes.size() > 0 ||
                         plan.call.op == ReduceOp::kPreMulSum;
  if (has_state) SetUpState(scalar);
  extras_.gate = gate;
  ChooseHandlers();
  extras_.any = !all_lanes_dedicated || gate != nullptr || handlers_ != &kCopyHandlers;
  // Whether large frames are read in place depends on where the next run's buffers are.
  bound.skips_set_up =
      !extras_.any && !has_state && blocks == nullptr && bound.largest_frame < kMinZeroCopyBytes;
  ResetCursors(0);
  if (gate == nullptr) return;
  first_slot_ = buffers_;
  EnterSegment(0);
}

[[gnu::noinline]] void Executor::SetUpState(const Scalar* scalar) {
  const PreparedPlan& plan = *bound_->plan;
  const Slicing& slicing = bound_->slicing;
  if (scalar != nullptr) scalar_ = *scalar;
  if (scalar != nullptr && scalar->address != nullptr) {
    std::memcpy(scalar_.value.data(), scalar->address, SizeOf(plan.call.type));
  }
  signals_.assign(plan.signals, 0);
  const size_t lines = plan.ScratchBytes(slicing) / sizeof(CacheLine) + 1;
  if (scratch_.size() < lines) scratch_.resize(lines);

  local_lanes_.resize(std::max(local_lanes_.size(), plan.local_lanes.size()));
  for (size_t i = 0; i < plan.local_lanes.size(); ++i) {
    const auto [frames, unit_bytes] = plan.local_lanes[i];
    local_lanes_[i].Reset(std::min<uint64_t>(frames * slicing.iterations, plan.local_slots),
                          unit_bytes * slicing.slice);
    bound_->lanes[plan.lanes.size() + i].lane = &local_lanes_[i];
  }
}

inline void Executor::OpenLane(size_t index) {
  const PreparedPlan::LaneUse& use = bound_->plan->lanes[index];
  BoundLane& lane = bound_->lanes[index];
  lane.lane = links_.OpenLane(lane.peer, bound_->route + use.channel, use.sends, use.receives);
  if (lane.lane == nullptr) return;
  lane.zero_copy = lane.lane->zero_copy();
  lane.device_access = lane.lane->device_access();
}

inline void Executor::ChooseHandlers() {
  extras_.zero_copy = links_.has_network() ||
                      (bound_->largest_frame >= kMinZeroCopyBytes && SharedHeap::Get().in_use());
  handlers_ = &kCopyHandlers;
  if (extras_.zero_copy) {
    send_sequences_.assign(bound_->steps.size(), 0);
    // A run on a device has verbs links, so it is always among these.
    const bool on_device = extras_.gate != nullptr && extras_.gate->on_device;
    handlers_ = on_device ? &kDeviceHandlers : &kZeroCopyHandlers;
  }
  if (recorder_.trace() != nullptr) extras_.untraced = std::exchange(handlers_, &kTracingHandlers);
}

[[gnu::noinline]] Executor::Outcome Executor::TearDown(bool moved) {
  if (extras_.zero_copy && !AllCompleted()) return moved ? Outcome::kMoved : Outcome::kBlocked;
  if (extras_.gate != nullptr && segment_ + 1 < extras_.gate->segments.count) {
    return AwaitNextSegment(moved);
  }
  for (size_t i = 0; i < bound_->plan->lanes.size(); ++i) {
    const PreparedPlan::LaneUse& use = bound_->plan->lanes[i];
    const BoundLane& lane = bound_->lanes[i];
    links_.CloseLane(lane.peer, bound_->route + use.channel, lane.lane, use.sends, use.receives);
  }
  if (!extras_.continues) CountOperation();
  extras_ = {};
  handlers_ = &kCopyHandlers;
  return Outcome::kDone;
}

// Blocks lie packed in a frame, a slice apart in scratch, and a pitch apart in the user's buffers,
// times the operand's stride.
[[gnu::noinline]] void Executor::ProduceFurtherBlocks(Piece piece, std::byte** addresses) const {
  const Wqe& entry = piece.step.entry;
  const Operand* const operands = &bound_->plan->operands[entry.first_operand];
  for (uint32_t block = 1; block < entry.blocks; ++block) {
    for (int i = 0; i < entry.sources + entry.destinations; ++i) {
      const uint64_t pitch = operands[i].space == Space::kLane      ? piece.extent.length
                             : operands[i].space == Space::kScratch ? bound_->slicing.slice
                                                                    : bound_->pitch;
      addresses[i] += pitch * operands[i].stride * piece.step.operands[i].element_bytes;
    }
    Produce<Shape::kAny>(piece, addresses);
  }
}

// It gives up, for the rest of the pass, after about as long as a cache line takes between distant
// cores.
[[gnu::noinline]] const Frame* Executor::BusyPoll(Lane& lane) {
  constexpr int kLooks = 24;
  // On a network each look would be a system call.
  for (int look = 0; look < kLooks && !links_.has_network(); ++look) {
    if (const Frame* frame = lane.Peek()) return frame;
  }
  busy_polls_ = false;
  return nullptr;
}

// Asks for all of the plan's links, so that they connect side by side.
[[gnu::noinline]] Lane* Executor::AwaitLink(const BoundLane& lane) {
  if (!std::exchange(extras_.links_wanted, true)) {
    for (size_t i = 0; i < bound_->plan->lanes.size(); ++i) links_.Want(bound_->lanes[i].peer);
  }
  OpenLane(&lane - bound_->lanes.data());
  // A link that has fallen back from shared memory may be the worker's first on a network.
  if (!extras_.zero_copy && links_.has_network()) ChooseHandlers();
  return lane.lane;
}

}  // namespace hccl
