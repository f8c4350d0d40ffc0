// Runs that take turns with a device's stream, or whose buffers are a device's.
#include <algorithm>

#include "offload/executor_steps.h"

namespace hccl {

constinit const Executor::Handlers Executor::kDeviceHandlers =
    HandlersFor<Handling::kDeviceMemory>();

// No batch depends on a later one, on any rank. So ranks need not agree on their segments.
[[gnu::noinline]] void Executor::EnterSegment(uint64_t segment) {
  const Gate::Segments& segments = extras_.gate->segments;
  const uint64_t first = segment * segments.iterations;
  const Share& share = bound_->share;
  segment_ = segment;
  extras_.segment_passed = false;
  if (segments.iterations > 0) {
    end_iteration_ = std::min(share.CountAmong(first + segments.iterations), bound_->iterations);
    // A slot starts with the segment's first element, and not with the block's.
    const uint64_t skipped =
        first * bound_->slicing.slice * bound_->slicing.parts * SizeOf(bound_->plan->call.type);
    for (size_t space = 0; space < first_slot_.size(); ++space) {
      buffers_[space] =
          first_slot_[space] + segment % segments.slots * segments.slot_bytes - skipped;
    }
  }
  signals_.assign(bound_->plan->signals, 0);
  for (Cursor& cursor : bound_->cursors) cursor.batch = share.CountAmong(first);
  unfinished_ = bound_->first_cursor;
}

Progress Executor::AwaitNextSegment(bool moved) {
  if (!std::exchange(extras_.segment_passed, true)) {
    extras_.gate->EndSegment();
    moved = true;
  }
  if (!extras_.gate->Reached(segment_ + 1)) return Unfinished(moved);
  EnterSegment(segment_ + 1);
  return Progress::kMoved;
}

// The buffers are a device's, and only links may touch them. Such a plan moves single blocks
// unchanged, and overwrites nothing that it sends. Empty for an entry that only forwards.
[[gnu::noinline]] std::optional<bool> Executor::IssueOnDevice(Step& step, Cursor& cursor) {
  const std::span operands(step.operands, 1U + step.entry.destinations);
  if (std::ranges::count(operands, Space::kLane, &BoundOperand::space) == std::ssize(operands)) {
    return std::nullopt;
  }
  for (const BoundOperand& operand : operands) {
    if (operand.space != Space::kLane || operand.lane->lane != nullptr) continue;
    if (AwaitLink(*operand.lane) == nullptr) return WaitFor(operand);
  }
  const bool receives = operands[0].space == Space::kLane;
  if (receives && cursor.turn == 0 && !LandBatch(step, cursor)) return false;

  // A copy from memory to memory has been made by the device's stream.
  const std::span onward = operands.subspan(operands[1].space == Space::kLane ? 1 : 2);
  for (const BoundOperand& to : onward) {
    if (to.lane->lane->Reserve(0) == nullptr) return WaitFor(to);
  }
  for (const BoundOperand& to : onward) {
    const std::span<std::byte> bytes = BytesOf(operands[receives ? 1 : 0]);
    HCCL_CHECK(to.lane->zero_copy->PostSend(label_, bytes));
    to.lane->counters->bytes_sent += bytes.size();
  }
  return true;
}

// Receives all turns before any is sent on, because a frame on the device that waited for another
// lane's credit would keep its own lane from fetching.
bool Executor::LandBatch(Step& step, Cursor& cursor) {
  const BoundOperand& from = step.operands[0];
  const BoundLane& lane = *from.lane;
  PostReceives(step, cursor);
  for (; cursor.landed < cursor.turns; ++cursor.landed) {
    bound_->Seek(step, cursor.batch, cursor.landed);
    const std::span<std::byte> place = BytesOf(step.operands[1]);
    const Frame* frame = Receive<Lane>(lane, place.size());
    if (frame == nullptr) return WaitFor(from);
    if (!place.empty() && frame->data != place.data() &&
        !lane.device_access->Upload(frame->data, place)) {
      return false;
    }
    lane.counters->bytes_received += place.size();
    lane.lane->Release();
  }
  bound_->Seek(step, cursor.batch, cursor.turn);
  return !lane.device_access->uploading();
}

}  // namespace hccl
