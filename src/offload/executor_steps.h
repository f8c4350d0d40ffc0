// The template of which all handlers are instances. For the executor's own files.
#pragma once

#include <cstring>

#include "offload/executor.h"
#include "transport/shm/shm_lane.h"

namespace hccl {

// A step's operands, with as much as its shape tells known at compile time.
template <BoundPlan::Shape kShape>
struct OperandsOfShape {
  using enum BoundPlan::Shape;
  static constexpr bool kReduces = kShape == kReduceFrameFirst || kShape == kReduceFrameSecond;

  size_t sources() const { return kShape == kAny ? step.entry.sources : kReduces ? 2 : 1; }
  size_t total() const { return sources() + (kShape == kAny ? step.entry.destinations : 1); }
  uint32_t blocks() const { return kShape == kAny ? step.entry.blocks : 1; }
  bool computes() const { return kShape == kAny ? step.entry.computes : kReduces; }
  bool IsLane(size_t i) const {
    if (kShape == kAny) return step.operands[i].lane != nullptr;
    return i == 0 ? kShape == kReceive || kShape == kReduceFrameFirst
                  : i == 1 && (kShape == kSend || kShape == kReduceFrameSecond);
  }

  // Calls `visit` with each operand's number until it returns false. Compilers do not unroll so
  // long a body by themselves.
  template <typename Visit>
  bool All(const Visit& visit) const {
    if constexpr (kShape != kAny) return visit(0) && visit(1) && (!kReduces || visit(2));
    for (size_t i = 0; i < total(); ++i) {
      if (!visit(i)) return false;
    }
    return true;
  }

  const BoundPlan::Step& step;
};

// Only the handlers that copy are quick enough to gain from knowing the shape.
template <Executor::Handling kHandling>
constexpr Executor::Handlers Executor::HandlersFor() {
  return []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    constexpr auto known = [](Shape shape) {
      return kHandling <= Handling::kCopy || shape == Shape::kSignal ? shape : Shape::kAny;
    };
    return Handlers{MovePiece<kHandling, known(static_cast<Shape>(kIndex))>...};
  }
  (std::make_index_sequence<BoundPlan::kShapes>());
}

template <Executor::Handling kHandling, Executor::Shape kShape>
[[gnu::flatten]] bool Executor::MovePiece(Executor& self, Step& step, Cursor& cursor) {
  if constexpr (kShape == Shape::kSignal) {
    const uint64_t iteration = cursor.batch + cursor.turn;
    if (step.entry.opcode == Opcode::kSet) self.signals_[step.entry.signal] = iteration + 1;
    return self.signals_[step.entry.signal] > iteration;
  } else {
    self.label_.count = step.labelled_count;
    if constexpr (kHandling == Handling::kDeviceMemory) {
      if (const std::optional<bool> issued = self.IssueOnDevice(step, cursor)) return *issued;
    } else if constexpr (kHandling == Handling::kZeroCopy) {
      if (const std::optional<bool> issued = self.IssueWithoutSlot(step, cursor)) return *issued;
    }
    return self.Transfer<kHandling, kShape>(step, cursor);
  }
}

// Waits for every frame and every slot, and then does the whole entry at once.
template <Executor::Handling kHandling, Executor::Shape kShape>
bool Executor::Transfer(Step& step, const Cursor& cursor) {
  using LaneType = std::conditional_t<kHandling == Handling::kSharedMemory, ShmLane, Lane>;
  constexpr bool kSendsWithZeroCopy = kHandling > Handling::kCopy;
  const OperandsOfShape<kShape> shape = {step};
  const BoundOperand* const operands = step.operands;
  std::array<std::byte*, kShape == Shape::kAny ? 2 * kMaxOperands : 3> addresses;
  uint64_t zero_copy = 0;  // A bit for each frame that lies in its sender's own buffer.

  const bool all_there = shape.All([&](size_t i) {
    const BoundOperand& operand = operands[i];
    if (!shape.IsLane(i)) {
      addresses[i] = AddressOf(operand);
      return true;
    }
    if constexpr (kHandling != Handling::kSharedMemory) {
      if (operand.lane->lane == nullptr && AwaitLink(*operand.lane) == nullptr) [[unlikely]]
        return WaitFor(operand);
    }
    const size_t bytes = operand.bytes * shape.blocks();
    if (i >= shape.sources()) {
      addresses[i] = static_cast<LaneType*>(operand.lane->lane)->Reserve(bytes);
      return addresses[i] != nullptr || WaitFor(operand);
    }
    const Frame* frame = Receive<LaneType>(*operand.lane, bytes);
    if (frame == nullptr) return WaitFor(operand);
    addresses[i] = const_cast<std::byte*>(frame->data);
    // A peer may send with zero copy although this rank cannot.
    zero_copy |= uint64_t{frame->in_peer_memory} << i;
    return true;
  });
  if (!all_there) return false;

  if (zero_copy != 0 || (kSendsWithZeroCopy && (OffersResult(step.entry) || step.entry.multicast)))
      [[unlikely]] {
    const std::optional<uint64_t> all =
        ProduceWithZeroCopy(step, cursor, addresses.data(), zero_copy);
    if (!all) return false;
    zero_copy = *all;
  } else if (step.reduction.count > 0) {
    Produce<kShape>(step, addresses.data());
    if (shape.blocks() > 1) ProduceFurtherBlocks(step, addresses.data());
  }

  // On shared memory, Commit makes a frame visible to the peer. This goes backwards, so that frames
  // go out before slots are handed back.
  return shape.All([&](size_t from_end) {
    const size_t i = shape.total() - 1 - from_end;
    if (!shape.IsLane(i)) return true;
    const BoundLane& bound = *operands[i].lane;
    auto& lane = static_cast<LaneType&>(*bound.lane);
    const size_t bytes = operands[i].bytes * shape.blocks();
    if (i < shape.sources()) {
      bound.counters->bytes_received += bytes;
      lane.Release();
      return true;
    }
    bound.counters->bytes_sent += bytes;
    if (kSendsWithZeroCopy && (zero_copy >> i & 1) != 0) {
      // It cannot lack credit, since it has reserved a slot.
      HCCL_CHECK(bound.zero_copy->PostSend(label_, {addresses[i], bytes}));
    } else {
      lane.Commit(label_, bytes);
    }
    return true;
  });
}

// Fills every destination of one block. The kernel writes the first ones, and the rest are copies.
template <Executor::Shape kShape>
void Executor::Produce(Step& step, std::byte* const* addresses) {
  const OperandsOfShape<kShape> shape = {step};
  const size_t first = shape.sources();
  size_t next = first;
  const std::byte* result = addresses[0];
  if (shape.computes()) {
    Reduction& reduction = step.reduction;
    reduction.inputs = addresses;
    reduction.outputs = addresses + first;
    step.kernel(reduction);
    if (kShape != Shape::kAny) return;
    next += reduction.num_outputs;
    result = addresses[next - 1];
  }
  for (; next < shape.total(); ++next) {
    const size_t bytes = step.operands[next].bytes;
    if (addresses[next] == result) continue;  // The link has put it there.
    if (bytes < kLargeCopyBytes) {
      std::memcpy(addresses[next], result, bytes);
    } else {
      CopyLarge(step, next, addresses[next], result);
    }
  }
}

template <typename LaneType>
const Frame* Executor::Receive(const BoundLane& from, size_t bytes) {
  const Frame* frame = static_cast<LaneType*>(from.lane)->Peek(PeekMode::kMayReadSocket);
  if (frame == nullptr) [[unlikely]] {
    if (busy_polls_) frame = BusyPoll(*from.lane);
    if (frame == nullptr) return nullptr;
  }
  static_assert(std::has_unique_object_representations_v<Label>);
  if (std::memcmp(&frame->label, &label_, sizeof(Label)) == 0 && frame->size == bytes) [[likely]]
    return frame;
  unexpected_ = {from.peer, label_, frame->label};
  return nullptr;
}

}  // namespace hccl
