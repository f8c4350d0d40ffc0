// Runs in which links read or write the user's buffers themselves, or peers read them in place.
#include "offload/executor_steps.h"

namespace hccl {

constinit const Executor::Handlers Executor::kZeroCopyHandlers = HandlersFor<Handling::kZeroCopy>();

[[gnu::noinline]] bool Executor::FlowAllows(const Step& step, Cursor& cursor) {
  const Wqe& entry = step.entry;
  if (entry.wqe_sync != kNoEntry && !SendCompleted(bound_->steps[entry.wqe_sync], cursor))
    return false;
  const Step& previous = *((&step == cursor.begin ? cursor.end : &step) - 1);
  if (previous.entry.fence && !SendCompleted(previous, cursor)) return false;
  for (const Step* earlier = cursor.begin; entry.sync && earlier != &step; ++earlier) {
    if (!SendCompleted(*earlier, cursor)) return false;
  }
  return true;
}

bool Executor::SendCompleted(const Step& step, Cursor& cursor) {
  const uint64_t mark = send_sequences_[IndexOf(step)];
  if (step.entry.opcode != Opcode::kSend || mark == 0) return true;
  const BoundOperand& to = step.operands[1];
  return to.lane->zero_copy->completed() >= mark || WaitFor(to, cursor);
}

// The caller may not call again for a long time, so a run ends only when peers need no more of it.
bool Executor::AllCompleted() {
  links_.Flush();
  for (size_t i = 0; i < bound_->plan->lanes.size(); ++i) {
    ZeroCopy* const zero_copy = bound_->lanes[i].zero_copy;
    if (zero_copy == nullptr) continue;
    if (bound_->plan->lanes[i].sends ? !zero_copy->AllCompleted() : zero_copy->OwesAcks()) {
      extras_.incomplete_peer = bound_->lanes[i].peer;
      return false;
    }
  }
  return true;
}

// A large, plain send or receive of the user's memory may need no slot. Empty if the entry is still
// to be transferred.
[[gnu::noinline]] std::optional<bool> Executor::IssueWithoutSlot(const Piece& piece,
                                                                 Cursor& cursor) {
  Step& step = piece.step;
  if (step.entry.opcode > Opcode::kRecv) return std::nullopt;
  const bool sends = step.entry.opcode == Opcode::kSend;
  const BoundOperand& memory = step.operands[sends ? 0 : 1];
  const BoundOperand& remote = step.operands[sends ? 1 : 0];
  ZeroCopy* const zero_copy = remote.lane->zero_copy;
  if (zero_copy == nullptr || memory.space == Space::kScratch || step.entry.blocks > 1) {
    return std::nullopt;
  }
  // A peer may read in place only the sends that the compiler has marked.
  if (zero_copy->peer_memory() != nullptr && !(sends && step.entry.zero_copy)) return std::nullopt;
  const std::span<std::byte> bytes = BytesOf(piece, memory);
  if (!zero_copy->SavesCopy(bytes)) return std::nullopt;
  if (sends) {
    if (!zero_copy->PostSend(label_, bytes)) return WaitFor(remote, cursor);
    remote.lane->counters->bytes_sent += bytes.size();
    cursor.has_posted = true;
    send_sequences_[IndexOf(step)] = zero_copy->sent();
    return true;
  }
  // The lane learns where the rest of the batch belongs, so that it can fetch all of it at once.
  for (uint32_t turn = std::max<uint32_t>(cursor.expected, cursor.turn);
       turn < cursor.turns && cursor.batch + turn < step.iterations; ++turn) {
    zero_copy->receives()->PostRecv(static_cast<int>(turn - cursor.turn), label_,
                                    BytesOf(PieceOf(step, cursor.batch, turn), memory));
  }
  cursor.expected = cursor.turns;
  return std::nullopt;
}

// Produce, where the sources in `in_place` are peers' own buffers, or peers might read the result
// in this rank's. It returns `in_place` with the destinations for which they will, or nothing if it
// has to wait.
[[gnu::noinline]] std::optional<uint64_t> Executor::ProduceInPlace(Piece piece,
                                                                   std::byte** addresses,
                                                                   uint64_t in_place,
                                                                   Cursor& cursor) {
  const Wqe& entry = piece.step.entry;
  const BoundOperand* const operands = piece.step.operands;
  const size_t sources = entry.sources;
  const auto all_sources_in_place = [&](bool (PeerMemory::*check)()) {
    for (size_t i = 0; i < sources; ++i) {
      if ((in_place >> i & 1) != 0 && !(operands[i].lane->zero_copy->peer_memory()->*check)()) {
        return WaitFor(operands[i], cursor);
      }
    }
    return true;
  };
  if (!all_sources_in_place(&PeerMemory::BeginRead)) return std::nullopt;

  const bool offers = extras_.zero_copy && OffersResult(entry);
  for (size_t i = sources + 1; offers && i < sources + entry.destinations; ++i) {
    const std::span result(addresses[sources], piece.extent.length * operands[i].element_bytes);
    ZeroCopy* const to = operands[i].lane->zero_copy;
    if (to == nullptr || to->peer_memory() == nullptr || !to->SavesCopy(result)) continue;
    addresses[i] = addresses[sources];
    in_place |= uint64_t{1} << i;
  }
  if (piece.extent.length > 0) {
    Produce<Shape::kAny>(piece, addresses, in_place >> sources != 0);
    if (entry.blocks > 1) ProduceFurtherBlocks(piece, addresses);
  }
  return all_sources_in_place(&PeerMemory::ValidateRead) ? std::optional(in_place) : std::nullopt;
}

}  // namespace hccl
