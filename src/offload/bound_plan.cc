#include "offload/bound_plan.h"

#include "ir/relations.h"

namespace hccl {
namespace {

BoundPlan::Shape ShapeOf(const Plan& plan, const Wqe& entry) {
  using enum BoundPlan::Shape;
  if (IsSignal(entry)) return kSignal;
  if (entry.blocks > 1) return kAny;
  if (entry.opcode == Opcode::kSend) return kSend;
  if (entry.opcode == Opcode::kRecv) return kReceive;
  if (entry.opcode == Opcode::kCopy && !entry.computes) return kCopy;
  const std::span sources = plan.Sources(entry);
  if (entry.opcode != Opcode::kRecvReduce || sources.size() != 2 ||
      IsLane(sources[0]) == IsLane(sources[1])) {
    return kAny;
  }
  return IsLane(sources[0]) ? kReduceFrameFirst : kReduceFrameSecond;
}

// Nothing but a write to its source makes an entry wait for a SEND.
void MarkOverwrittenSources(std::span<BoundPlan::Step> steps, const Subgraph& subgraph) {
  bool later_entry_syncs = false;
  for (uint32_t index = subgraph.end; index-- > subgraph.begin;) {
    BoundPlan::Step& step = steps[index];
    step.source_is_overwritten =
        step.entry.opcode == Opcode::kSend && (step.source_is_overwritten || later_entry_syncs);
    later_entry_syncs |= step.entry.sync;
    if (step.entry.wqe_sync != kNoEntry) steps[step.entry.wqe_sync].source_is_overwritten = true;
  }
}

}  // namespace

void BoundPlan::Bind(const Launch& launch, Recorder& recorder) {
  const PreparedPlan& prepared = *launch.plan;
  key = count = UINT64_MAX;  // Memory may run out on the way.
  plan.reset();
  is_ready = lanes_stay_open = false;
  route = launch.op.route;
  options = launch.op.options();

  lanes.clear();
  peers.clear();
  for (const PreparedPlan::LaneUse& use : prepared.lanes) {
    const int peer = launch.op.peer != kNoRank ? launch.op.peer : use.peer;
    lanes.push_back({.counters = &recorder.link(peer), .peer = peer});
    if (use.first_of_peer) peers.push_back(lanes.back().counters);
  }
  lanes.resize(lanes.size() + prepared.local_lanes.size(),
               {.counters = &recorder.discarded(), .peer = kNoRank});

  operands.clear();
  for (const Operand& operand : prepared.operands) {
    operands.push_back(
        {.lane = IsLane(operand) ? &lanes[prepared.lane_of[operands.size()]] : nullptr,
         .index = operand.index,
         .element_bytes = static_cast<uint8_t>(ElementBytes(prepared.call, operand)),
         .encoded = operand.encoded,
         .space = operand.space});
  }
  steps.clear();
  for (const Wqe& entry : prepared.entries) {
    const WireReduction reduction = prepared.ReductionOf(entry);
    steps.push_back(
        {.operands = operands.data() + entry.first_operand,
         .reduction = reduction,
         .kernel = prepared.KernelOf(entry, reduction),
         .entry = entry,
         .shape = ShapeOf(prepared, entry),
         .original = entry.repeats ? steps.back().original : static_cast<uint32_t>(steps.size())});
  }
  cursors.clear();
  cursors.reserve(prepared.subgraphs.size());
  first_cursor = nullptr;
  for (size_t i = prepared.subgraphs.size(); i-- > 0;) {
    const Subgraph& subgraph = prepared.subgraphs[i];
    if (subgraph.begin == subgraph.end) continue;
    MarkOverwrittenSources(steps, subgraph);
    cursors.push_back({steps.data() + subgraph.begin, steps.data() + subgraph.end, first_cursor});
    first_cursor = &cursors.back();
  }
  plan = launch.plan;
}

[[gnu::flatten]] void BoundPlan::BindLengths(uint64_t its_count, uint64_t its_pitch,
                                             const BlockLayout* blocks) {
  count = its_count;
  pitch = its_pitch;
  slicing = plan->SlicingFor(count);
  if (blocks != nullptr) slicing.iterations = slicing.IterationsFor(blocks->longest);
  iterations = slicing.iterations;
  share = {};
  largest_frame = 0;
  for (Step& step : steps) {
    step.count = count;
    step.iterations = slicing.iterations;
    for (BoundOperand& operand : step.all_operands()) {
      if (operand.space == Space::kScratch) {
        operand.block_offset = operand.index * slicing.slice;
      } else if (operand.space != Space::kLane) {
        uint64_t first = operand.index * pitch;
        if (blocks != nullptr) {
          const Extent& block =
              (operand.space == Space::kInput ? blocks->input : blocks->output)[operand.index];
          if (pitch == 0) first = block.offset;
          step.count = block.length;
          step.iterations = slicing.IterationsFor(block.length);
        }
        operand.block_offset = first * operand.element_bytes;
      }
    }
    step.labelled_count = LabelledCount(step.count, options);
    SeekIteration(step, 0, 0);
    if (step.shape != Shape::kSignal)
      largest_frame = std::max(largest_frame, step.operands[0].bytes * step.entry.blocks);
  }
}

void BoundPlan::KeepShare(const Sharing& sharing, uint32_t worker) {
  share = Share(*plan, slicing, sharing, worker);
  iterations = share.CountAmong(iterations);
  for (Step& step : steps) step.iterations = share.CountAmong(step.iterations);
}

void BoundPlan::SeekIteration(Step& step, uint64_t iteration, uint32_t turn) const {
  const Extent piece = slicing.ExtentOf(step.entry, iteration, step.count);
  step.reduction.count = piece.length;
  for (BoundOperand& operand : step.all_operands()) {
    operand.bytes = piece.length * operand.element_bytes;
    // Each turn of a batch has scratch of its own.
    operand.offset = operand.block_offset + (operand.space == Space::kScratch
                                                 ? turn * slicing.slice * plan->scratch_units
                                                 : piece.offset * operand.element_bytes);
  }
  if (step.reduction.encoded_inputs + step.reduction.encoded_outputs == 0) [[likely]]
    return;
  for (BoundOperand& operand : step.all_operands()) {
    if (operand.encoded) operand.bytes = EncodedBytes(plan->call.options.wire, piece.length);
  }
}

}  // namespace hccl
