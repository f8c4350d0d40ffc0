// What a run tells the counters, the timeline and whoever asks why it waits.
#include <algorithm>

#include "offload/executor_pieces.h"

namespace hccl {

// CloseLanes, for a run whose peer or counts are not its plan's.
[[gnu::noinline]] void Executor::TallyBoundRun() {
  for (const Instruction& instruction : program_->instructions) {
    const Wqe& entry = instruction.entry;
    for (int i = 0; i < entry.sources + entry.destinations; ++i) {
      const Port& port = instruction.ports[i];
      if (port.space != Space::kLane) continue;
      Tally& tally = recorder_.link(PeerOf(port.place));
      (i < entry.sources ? tally.bytes_received : tally.bytes_sent) +=
          program_->BytesThrough(port, entry, PieceOf(instruction, 0, 0).label.count);
    }
  }
  const bool continues = std::exchange(continues_, false);
  for (size_t i = 0; i < program_->lanes.size(); ++i) {
    const Program::LaneUse& use = program_->lanes[i];
    if (!continues) recorder_.link(PeerOf(i)).operations += use.operations;
    links_.CloseLane(PeerOf(i), route_ + use.channel, lanes_[i], use.sends, use.receives);
  }
}

// The cursor's entry has just run, from that turn up to the cursor's.
[[gnu::noinline]] void Executor::TraceTurns(const Cursor& cursor, uint32_t first_turn) {
  if (cursor.turn == first_turn) return;
  const Instruction& instruction = program_->instructions[cursor.entry];
  const Wqe& entry = instruction.entry;
  EntryRun run = {.bytes = 0,
                  .iteration = cursor.batch + first_turn,
                  .number = label_.number,
                  .entry = cursor.entry,
                  .from = kNoRank,
                  .to = kNoRank,
                  .iterations = cursor.turn - first_turn,
                  .opcode = static_cast<uint16_t>(entry.opcode)};
  for (uint32_t turn = first_turn; entry.sources > 0 && turn < cursor.turn; ++turn) {
    const Piece piece = PieceOf(instruction, cursor.batch, turn);
    run.bytes += piece.extent.length * entry.blocks * instruction.ports[0].element_bytes;
    if (IsBeyondItsBlock(piece, cursor.batch)) --run.iterations;
  }
  if (run.iterations == 0) return;
  for (int i = entry.sources + entry.destinations; i-- > 0;) {
    const Port& port = instruction.ports[i];
    if (port.space == Space::kLane) (i < entry.sources ? run.from : run.to) = PeerOf(port.place);
  }
  const int64_t begin = std::exchange(traced_until_, SteadyNanoseconds());
  recorder_.trace()->Push(
      {.begin = begin, .end = traced_until_, .type = TraceEvent::Type::kEntry, .entry = run});
}

std::vector<int> Executor::AwaitedPeers() const {
  std::vector<int> peers;
  if (unsettled_peer_ != kNoRank) peers.push_back(unsettled_peer_);
  for (size_t i = 0; i < unfinished_; ++i) {
    const int peer = cursors_[i].awaited_peer;
    if (peer != kNoRank && std::count(peers.begin(), peers.end(), peer) == 0) peers.push_back(peer);
  }
  return peers;
}

bool Executor::HasMovedData() const {
  if (unfinished_ < program_->plan.subgraphs.size()) return true;
  return std::ranges::any_of(std::span(cursors_).first(unfinished_), [](const Cursor& each) {
    return each.batch > 0 || each.turn > 0 || each.entry > each.subgraph.begin;
  });
}

std::string Executor::Position() const {
  const auto end = cursors_.begin() + static_cast<ptrdiff_t>(unfinished_);
  const auto held = std::find_if(cursors_.begin(), end,
                                 [](const Cursor& each) { return each.awaited_peer != kNoRank; });
  if (gate_ != nullptr && segment_passed_) {
    return absl::StrFormat("waiting for its CUDA stream, after segment %d of %d", segment_ + 1,
                           gate_->segments.count);
  }
  if (held == end) return unsettled_peer_ != kNoRank ? "after its last entry" : "";
  return absl::StrFormat("entry #%d %s, iteration %d of %d", held->entry,
                         Name(program_->plan.entries[held->entry].opcode),
                         held->batch + held->turn + 1,
                         gate_ != nullptr ? all_iterations_ : iterations_);
}

}  // namespace hccl
