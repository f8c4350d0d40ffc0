#include "offload/executor.h"

#include <cstring>

#include "offload/executor_pieces.h"

namespace hccl {

// The part of Start that most plans do not need.
void Executor::Prepare() {
  const Plan& plan = program_->plan;
  // If memory runs out, nobody must look for cursors that are not there.
  const size_t subgraphs = std::exchange(unfinished_, 0);
  if (blocks_ != nullptr) iterations_ = plan.slicing.IterationsFor(blocks_->longest);
  if (peer_ != kNoRank) iterations_ = plan.slicing.IterationsFor(label_.count);
  const size_t locals = program_->local_lanes.size();
  if (lanes_.size() < program_->lanes.size() + locals)
    lanes_.resize(program_->lanes.size() + locals);
  if (local_lanes_.size() < locals) local_lanes_.resize(locals);
  for (size_t i = 0; i < locals; ++i) {
    local_lanes_[i].Reset(program_->local_lanes[i].slots, program_->local_lanes[i].slot_bytes);
    lanes_[program_->lanes.size() + i] = &local_lanes_[i];
  }
  if (may_lend_) marks_.assign(plan.entries.size(), 0);
  if (scalar_.address != nullptr) {
    std::memcpy(scalar_.value.data(), scalar_.address, SizeOf(plan.call.type));
  }
  if (cursors_.size() < subgraphs) cursors_.resize(subgraphs);
  signals_.assign(plan.signals, 0);
  const size_t lines = plan.ScratchBytes() / sizeof(CacheLine) + 1;
  if (scratch_.size() < lines) scratch_.resize(lines);
  unfinished_ = subgraphs;
}

// Flattened, since a small collective is little more than this function's overhead.
[[gnu::flatten]] Executor::Outcome Executor::AdvanceUntraced() { return RunSubgraphs<false>(); }

[[gnu::flatten]] Executor::Outcome Executor::AdvanceTraced() {
  traced_until_ = SteadyNanoseconds();
  return RunSubgraphs<true>();
}

template <bool kTraced>
inline Executor::Outcome Executor::RunSubgraphs() {
  bool moved = false;
  for (size_t i = 0; i < unfinished_;) {
    Cursor& cursor = cursors_[i];
    moved |= RunBatch<kTraced>(cursor);
    if (cursor.batch < iterations_) {
      ++i;
    } else if (--unfinished_ > i) {
      cursor = cursors_[unfinished_];
    }
  }
  if (unfinished_ > 0 || (may_lend_ && !AllSettled())) {
    return moved ? Outcome::kMoved : Outcome::kBlocked;
  }
  if (gate_ != nullptr && segment_ + 1 < gate_->segments.count) [[unlikely]]
    return AwaitNextSegment(moved);
  CloseLanes();
  return Outcome::kDone;
}

inline void Executor::CloseLanes() {
  if (peer_ != kNoRank || blocks_ != nullptr) [[unlikely]]
    return TallyBoundRun();
  Lane* const* lane = lanes_.data();
  for (const Program::LaneUse& use : program_->lanes) {
    Tally& tally = recorder_.link(use.peer);
    tally.bytes_sent += use.bytes_sent;
    tally.bytes_received += use.bytes_received;
    tally.operations += use.operations;
    links_.CloseLane(use.peer, route_ + use.channel, *lane++, use.sends, use.receives);
  }
}

// Returns whether anything moved.
template <bool kTraced>
inline bool Executor::RunBatch(Cursor& cursor) {
  const auto turns = static_cast<uint32_t>(
      std::min<uint64_t>(program_->plan.slicing.window, iterations_ - cursor.batch));
  bool moved = false;
  cursor.awaited_peer = kNoRank;
  for (; cursor.entry < cursor.subgraph.end; ++cursor.entry) {
    if (cursor.lent && cursor.turn == 0 && !FlowAllows(cursor)) return moved;
    [[maybe_unused]] const uint32_t first_turn = cursor.turn;
    for (; cursor.turn < turns; ++cursor.turn) {
      if (!Issue(program_->instructions[cursor.entry], cursor, turns)) {
        if constexpr (kTraced) TraceTurns(cursor, first_turn);
        return moved;
      }
      moved = true;
    }
    if constexpr (kTraced) TraceTurns(cursor, first_turn);
    cursor.turn = 0;
    cursor.expected = 0;
  }
  cursor.entry = cursor.subgraph.begin;
  cursor.batch += turns;
  return true;
}

[[gnu::noinline]] bool Executor::FlowAllows(Cursor& cursor) {
  const std::vector<Wqe>& entries = program_->plan.entries;
  const Wqe& entry = entries[cursor.entry];
  if (entry.wqe_sync != kNoEntry && !Settled(entry.wqe_sync, cursor)) return false;
  const uint32_t previous =
      (cursor.entry == cursor.subgraph.begin ? cursor.subgraph.end : cursor.entry) - 1;
  if (entries[previous].fence && !Settled(previous, cursor)) return false;
  for (uint32_t earlier = cursor.subgraph.begin; entry.sync && earlier < cursor.entry; ++earlier) {
    if (!Settled(earlier, cursor)) return false;
  }
  return true;
}

bool Executor::Settled(uint32_t entry, Cursor& cursor) {
  const Instruction& instruction = program_->instructions[entry];
  if (instruction.entry.opcode != Opcode::kSend) return true;
  const Port& to = instruction.ports[1];
  if (marks_[entry] == 0 || lanes_[to.place]->SettledUpTo(marks_[entry])) return true;
  cursor.awaited_peer = PeerOf(to.place);
  return false;
}

// The caller may not call again for a long time, so a run ends only when peers need no more of it.
[[gnu::noinline]] bool Executor::AllSettled() {
  links_.Flush();
  for (size_t i = 0; i < program_->lanes.size(); ++i) {
    if (program_->lanes[i].sends ? !lanes_[i]->settled() : lanes_[i]->owes_receipts()) {
      unsettled_peer_ = PeerOf(i);
      return false;
    }
  }
  return true;
}

inline bool Executor::Issue(const Instruction& instruction, Cursor& cursor, uint32_t turns) {
  const Wqe& entry = instruction.entry;
  if (entry.opcode >= Opcode::kSet) {
    const uint64_t iteration = cursor.batch + cursor.turn;
    if (entry.opcode == Opcode::kSet) signals_[entry.signal] = iteration + 1;
    return signals_[entry.signal] > iteration;
  }
  const Piece piece = PieceOf(instruction, cursor.batch, cursor.turn);
  if (IsBeyondItsBlock(piece, cursor.batch)) return true;
  if (may_lend_) {
    // A run on a device has verbs links, so it always may lend.
    if (gate_ != nullptr && gate_->on_device) [[unlikely]] {
      if (const std::optional<bool> issued = IssueOnDevice(piece, cursor, turns)) return *issued;
    } else if (entry.opcode <= Opcode::kRecv) {
      if (const std::optional<bool> issued = IssueWithoutSlot(piece, cursor, turns)) return *issued;
    }
  }
  return Transfer(piece, cursor);
}

// A large, plain send or receive of the user's memory may need no slot. Empty if the entry is still
// to be transferred.
[[gnu::noinline]] std::optional<bool> Executor::IssueWithoutSlot(const Piece& piece, Cursor& cursor,
                                                                 uint32_t turns) {
  const Instruction& instruction = piece.instruction;
  const bool sends = instruction.entry.opcode == Opcode::kSend;
  const Port& memory = instruction.ports[sends ? 0 : 1];
  const Port& remote = instruction.ports[sends ? 1 : 0];
  Lane* lane = lanes_[remote.place];
  if (lane == nullptr || memory.space == Space::kScratch || instruction.entry.blocks > 1) {
    return std::nullopt;
  }
  const std::span<std::byte> bytes = BytesOf(piece, memory);
  if (bytes.size() < lane->direct_threshold() && !(instruction.shares && lane->Shares(bytes))) {
    return std::nullopt;
  }
  if (sends) {
    if (!lane->Lend(piece.label, bytes)) {
      cursor.awaited_peer = PeerOf(remote.place);
      return false;
    }
    cursor.lent = true;
    marks_[cursor.entry] = lane->Mark();
    return true;
  }
  // The lane learns where the rest of the batch belongs, so that it can fetch all of it at once.
  for (uint32_t turn = std::max<uint32_t>(cursor.expected, cursor.turn); turn < turns; ++turn) {
    const Piece later = PieceOf(instruction, cursor.batch, turn);
    if (IsBeyondItsBlock(later, cursor.batch)) break;
    lane->Expect(static_cast<int>(turn - cursor.turn), later.label, BytesOf(later, memory));
  }
  cursor.expected = turns;
  return std::nullopt;
}

// Waits for every frame and every slot, and then does the whole entry at once.
inline bool Executor::Transfer(const Piece& piece, Cursor& cursor) {
  const Wqe& entry = piece.instruction.entry;
  const Port* const ports = piece.instruction.ports;
  const size_t sources = entry.sources;
  const size_t total = sources + entry.destinations;
  const uint64_t elements = piece.extent.length * entry.blocks;
  std::array<std::byte*, size_t{2} * kMaxOperands> addresses;
  uint32_t borrowed = 0;  // A bit for each source.

  for (size_t i = 0; i < total; ++i) {
    const Port& port = ports[i];
    if (port.space != Space::kLane) {
      addresses[i] = AddressOf(piece, port);
      continue;
    }
    const size_t bytes = elements * port.element_bytes;
    Lane* lane = lanes_[port.place];
    if (lane != nullptr || (lane = AwaitLink(port.place)) != nullptr) [[likely]] {
      addresses[i] =
          i < sources ? Receive(piece, port, *lane, bytes, borrowed) : lane->Reserve(bytes);
      if (addresses[i] != nullptr) continue;
    }
    cursor.awaited_peer = PeerOf(port.place);
    return false;
  }
  if (borrowed != 0 || (may_lend_ && piece.instruction.shares && total > sources + 1)) {
    return TransferShared(piece, addresses.data(), borrowed, cursor);
  }

  if (elements > 0) {
    Produce(piece, addresses.data());
    if (entry.blocks > 1) ProduceFurtherBlocks(piece, addresses.data());
  }

  // Backwards, so that frames go out before slots are handed back.
  for (size_t i = total; i-- > 0;) {
    if (ports[i].space != Space::kLane) continue;
    Lane& lane = *lanes_[ports[i].place];
    if (i < sources) {
      lane.Release();
    } else {
      lane.Commit(piece.label, elements * ports[i].element_bytes);
    }
  }
  return true;
}

// The rest of Transfer, where a source is a peer's memory, or peers might read the result in place.
[[gnu::noinline]] bool Executor::TransferShared(const Piece& piece, std::byte** addresses,
                                                uint32_t borrowed, Cursor& cursor) {
  const Instruction& instruction = piece.instruction;
  const Port* const ports = instruction.ports;
  const size_t sources = instruction.entry.sources;
  const size_t total = sources + instruction.entry.destinations;
  const auto bytes_at = [&](size_t i) {
    return piece.extent.length * instruction.entry.blocks * ports[i].element_bytes;
  };
  uint64_t in_place = borrowed;  // A bit for each operand that is borrowed or lent.
  const auto all_borrowed = [&](bool (Lane::*check)()) {
    for (size_t i = 0; i < sources; ++i) {
      if ((in_place >> i & 1) == 0 || (lanes_[ports[i].place]->*check)()) continue;
      cursor.awaited_peer = PeerOf(ports[i].place);
      return false;
    }
    return true;
  };
  if (!all_borrowed(&Lane::Claim)) return false;

  const bool shares = may_lend_ && instruction.shares && ports[sources].space != Space::kLane;
  for (size_t i = sources + 1; shares && i < total; ++i) {
    if (!lanes_[ports[i].place]->Shares({addresses[sources], bytes_at(i)})) continue;
    addresses[i] = addresses[sources];
    in_place |= uint64_t{1} << i;
  }
  if (piece.extent.length > 0) {
    Produce(piece, addresses, in_place >> sources != 0);
    if (instruction.entry.blocks > 1) ProduceFurtherBlocks(piece, addresses);
  }
  if (!all_borrowed(&Lane::Intact)) return false;

  for (size_t i = total; i-- > 0;) {
    if (ports[i].space != Space::kLane) continue;
    Lane& lane = *lanes_[ports[i].place];
    if (i < sources) {
      lane.Release();
    } else if ((in_place >> i & 1) == 0) {
      lane.Commit(piece.label, bytes_at(i));
    } else {
      HCCL_CHECK(lane.Lend(piece.label, {addresses[i], bytes_at(i)}));  // It has reserved a slot.
    }
  }
  return true;
}

// Fills every destination of one block. The kernel writes the first ones, and the rest are copies.
// A result that is `shared` is stored once, and stays in the cache for the peers that read it.
inline void Executor::Produce(const Piece& piece, std::byte* const* addresses, bool shared) const {
  const Instruction& instruction = piece.instruction;
  const size_t first = instruction.entry.sources;
  size_t next = first;
  const std::byte* result = addresses[0];
  if (instruction.entry.computes) {
    Reduction reduction = instruction.reduction;
    reduction.inputs = addresses;
    reduction.outputs = addresses + first;
    reduction.count = piece.extent.length;
    reduction.scalar = scalar_.value.data();
    if (shared) {
      reduction.num_outputs = 1;
      reduction.stream = false;
    }
    program_->kernel(reduction);
    next += reduction.num_outputs;
    result = addresses[next - 1];
  }
  for (; next < first + instruction.entry.destinations; ++next) {
    const size_t bytes = piece.extent.length * instruction.ports[next].element_bytes;
    // The link has put it there, or the peer will read it there.
    if (addresses[next] == result ||
        (shared && next > first && addresses[next] == addresses[first])) {
      continue;
    }
    if (instruction.reduction.stream && next == first && !shared) {
      StreamingCopy(addresses[next], result, bytes);
    } else if (bytes >= kVectorCopyBytes) {
      VectorCopy(addresses[next], result, bytes);
    } else {
      std::memcpy(addresses[next], result, bytes);
    }
  }
}

// Blocks lie packed in a frame, a slice apart in scratch, and a count apart in the user's buffers,
// times the operand's stride.
[[gnu::noinline]] void Executor::ProduceFurtherBlocks(const Piece& piece,
                                                      std::byte** addresses) const {
  const Wqe& entry = piece.instruction.entry;
  const Operand* const operands = &program_->plan.operands[entry.first_operand];
  for (uint32_t block = 1; block < entry.blocks; ++block) {
    for (int i = 0; i < entry.sources + entry.destinations; ++i) {
      const Port& port = piece.instruction.ports[i];
      const uint64_t pitch = port.space == Space::kLane      ? piece.extent.length
                             : port.space == Space::kScratch ? program_->plan.slicing.slice
                             : pitch_ != 0                   ? pitch_
                                                             : label_.count;
      addresses[i] += pitch * operands[i].stride * port.element_bytes;
    }
    Produce(piece, addresses);
  }
}

// Asks for all of the plan's links, so that they connect side by side.
[[gnu::noinline]] Lane* Executor::AwaitLink(size_t lane) {
  if (!std::exchange(links_wanted_, true)) {
    for (size_t i = 0; i < program_->lanes.size(); ++i) links_.Want(PeerOf(i));
  }
  OpenLane(lane);
  // A link that has fallen back from shared memory may be the worker's first on a network.
  if (!may_lend_ && links_.has_network()) {
    may_lend_ = true;
    marks_.assign(program_->plan.entries.size(), 0);
  }
  return lanes_[lane];
}

}  // namespace hccl
