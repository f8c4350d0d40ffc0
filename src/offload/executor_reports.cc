// What a run tells the trace, and whoever asks why it waits.
#include <algorithm>

#include "offload/executor_steps.h"

namespace hccl {

bool Executor::RunTraced(Executor& self, Step& step, Cursor& cursor) {
  const int64_t begin = SteadyNanoseconds();
  const uint32_t first_turn = cursor.turn;
  const bool whole = RunTurns(self, step, cursor);
  const uint32_t end_turn = whole ? cursor.turns : cursor.turn;

  const Wqe& entry = step.entry;
  const Share& share = self.bound_->share;
  EntryRun run = {
      .bytes = 0,
      .iteration = share.IterationAt(cursor.batch + first_turn),
      .number = self.label_.number,
      .entry = self.IndexOf(step),
      .from = kNoRank,
      .to = kNoRank,
      .iterations = end_turn - first_turn,
      .opcode = static_cast<uint16_t>(entry.opcode),
      .worker = static_cast<uint16_t>(self.sharers_ != nullptr ? self.sharers_->index : 0)};
  for (uint32_t turn = first_turn; entry.sources > 0 && turn < end_turn; ++turn) {
    const Extent piece =
        self.bound_->slicing.ExtentOf(entry, share.IterationAt(cursor.batch + turn), step.count);
    const Plan& plan = *self.bound_->plan;
    run.bytes += hccl::BytesOf(plan.call, plan.Sources(entry)[0], piece.length) * entry.blocks;
  }
  // Tracing may have ended since the run began.
  if (run.iterations == 0 || self.recorder_.trace() == nullptr) return whole;
  for (int i = entry.sources + entry.destinations; i-- > 0;) {
    const BoundOperand& operand = step.operands[i];
    if (operand.space != Space::kLane) continue;
    (i < entry.sources ? run.from : run.to) = operand.lane->peer;
  }
  self.recorder_.trace()->Push(
      {.begin = begin, .end = SteadyNanoseconds(), .type = TraceEvent::Type::kEntry, .entry = run});
  return whole;
}

std::vector<int> Executor::AwaitedPeers() const {
  std::vector<int> peers;
  if (extras_.incomplete_peer != kNoRank) peers.push_back(extras_.incomplete_peer);
  for (const Cursor* cursor = unfinished_; cursor != nullptr; cursor = cursor->next_unfinished) {
    const int peer = cursor->awaited_peer;
    if (peer != kNoRank && std::ranges::count(peers, peer) == 0) peers.push_back(peer);
  }
  return peers;
}

bool Executor::HasMovedData() const {
  if (bound_ == nullptr) return false;  // Its set-up has failed.
  size_t untouched = 0;
  for (const Cursor* cursor = unfinished_; cursor != nullptr; cursor = cursor->next_unfinished) {
    if (cursor->batch + cursor->turn == 0 && cursor->step == cursor->begin) ++untouched;
  }
  return untouched < bound_->cursors.size();
}

std::string Executor::Position() const {
  if (extras_.segment_passed) {
    return FormatText("waiting for its device's stream, after segment %d of %d", segment_ + 1,
                      extras_.gate->segments.count);
  }
  for (const Cursor* held = unfinished_; held != nullptr; held = held->next_unfinished) {
    if (held->awaited_peer == kNoRank) continue;
    return FormatText(
        "entry #%d %s, iteration %d of %d", IndexOf(*held->step), Name(held->step->entry.opcode),
        bound_->share.IterationAt(held->batch + held->turn) + 1, bound_->slicing.iterations);
  }
  if (extras_.incomplete_peer != kNoRank) return "after its last entry";
  return extras_.shared_run != nullptr ? "waiting for its other engines" : "";
}

}  // namespace hccl
