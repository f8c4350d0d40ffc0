// Runs in which links read or write the user's buffers themselves, or peers read them in place.
#include <bit>

#include "offload/executor_steps.h"

namespace hccl {

constinit const Executor::Handlers Executor::kZeroCopyHandlers = HandlersFor<Handling::kZeroCopy>();

[[gnu::noinline]] bool Executor::FlowAllows(const Step& step, const Cursor& cursor) {
  const Wqe& entry = step.entry;
  if (entry.wqe_sync != kNoEntry && !SendCompleted(bound_->steps[entry.wqe_sync])) return false;
  const Step& previous = *((&step == cursor.begin ? cursor.end : &step) - 1);
  if (previous.entry.fence && !SendCompleted(previous)) return false;
  for (const Step* earlier = cursor.begin; entry.sync && earlier != &step; ++earlier) {
    if (!SendCompleted(*earlier)) return false;
  }
  return true;
}

bool Executor::SendCompleted(const Step& step) {
  const uint64_t mark = send_sequences_[IndexOf(step)];
  if (step.entry.opcode != Opcode::kSend || mark == 0) return true;
  const BoundOperand& to = step.operands[1];
  return to.lane->zero_copy->completed() >= mark || WaitFor(to);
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

// Returns whether the link, or the peer on this host, should read these bytes where they are.
bool Executor::SendsInPlace(const Step& step, ZeroCopy& to,
                            std::span<const std::byte> bytes) const {
  if (!to.SavesCopy(bytes)) return false;
  const uint64_t block_bytes = bytes.size() * step.iterations;
  PeerMemory* const peer = to.peer_memory();
  if (peer == nullptr) return to.receives()->BeatsCopying(block_bytes);
  // A peer may read in place only what the compiler has marked. A result that bypasses the cache
  // would be slow to read, and keeping it there costs more than a second store to a slot.
  if (!step.entry.zero_copy || (OffersResult(step.entry) && step.reduction.stream)) return false;
  // Where the call is larger than the caches, its lines are evicted before anyone writes them
  // again.
  const PreparedPlan& plan = *bound_->plan;
  return plan.streams_output ||
         peer->BeatsCopying(block_bytes, step.source_is_overwritten ? block_bytes * plan.ranks : 0);
}

// A large piece of the user's memory that is sent or received unchanged may need no slot. Empty if
// the entry is still to be transferred.
[[gnu::noinline]] std::optional<bool> Executor::IssueWithoutSlot(Step& step, Cursor& cursor) {
  if (step.entry.computes || step.entry.blocks > 1) return std::nullopt;
  const bool sends = step.entry.opcode == Opcode::kSend;
  const BoundOperand& memory = step.operands[sends ? 0 : 1];
  const BoundOperand& remote = step.operands[sends ? 1 : 0];
  if (memory.space > Space::kOutput || remote.lane == nullptr ||
      remote.lane->zero_copy == nullptr) {
    return std::nullopt;
  }
  ZeroCopy& zero_copy = *remote.lane->zero_copy;
  const std::span<std::byte> bytes = BytesOf(memory);
  if (!sends) {
    if (zero_copy.receives() != nullptr && bytes.size() >= kMinZeroCopyBytes) {
      PostReceives(step, cursor);
    }
    return std::nullopt;
  }
  if (!SendsInPlace(step, zero_copy, bytes)) return std::nullopt;
  if (!zero_copy.PostSend(label_, bytes)) return WaitFor(remote);
  remote.lane->counters->bytes_sent += bytes.size();
  recorder_.bytes_not_copied() += bytes.size();
  extras_.has_posted = true;
  send_sequences_[IndexOf(step)] = zero_copy.sent();
  return true;
}

// The lane learns where the rest of the batch belongs, so that it can fetch all of it at once.
void Executor::PostReceives(Step& step, Cursor& cursor) {
  if (cursor.posted == cursor.turns) return;
  PostedReceives& receives = *step.operands[0].lane->zero_copy->receives();
  for (uint32_t turn = std::max<uint32_t>(cursor.posted, cursor.turn); turn < cursor.turns;
       ++turn) {
    bound_->Seek(step, cursor.batch, turn);
    receives.PostRecv(static_cast<int>(turn - cursor.turn), label_, BytesOf(step.operands[1]));
  }
  cursor.posted = cursor.turns;
  bound_->Seek(step, cursor.batch, cursor.turn);
}

uint64_t Executor::OfferResult(const Step& step, std::byte** addresses) const {
  if (!extras_.zero_copy || !OffersResult(step.entry)) return 0;
  const size_t first = step.entry.sources;
  uint64_t offered = 0;
  for (size_t i = first + 1; i < first + step.entry.destinations; ++i) {
    ZeroCopy* const to = step.operands[i].lane->zero_copy;
    if (to == nullptr || !SendsInPlace(step, *to, {addresses[first], step.operands[i].bytes})) {
      continue;
    }
    addresses[i] = addresses[first];
    offered |= uint64_t{1} << i;
  }
  return offered;
}

// If no buffer is free, each peer gets a copy of its own, so a slow reader holds up no other plan.
uint64_t Executor::ShareBuffer(const Step& step, const Cursor& cursor, std::byte** addresses,
                               uint64_t offered, bool& is_filled) const {
  const Wqe& entry = step.entry;
  if (!entry.multicast || extras_.multicast_run == 0 ||
      step.operands[entry.sources].bytes * entry.blocks < kMinMulticastBytes) {
    return 0;
  }
  Multicast* multicast = nullptr;
  uint64_t readers = 0;
  for (size_t i = entry.sources; i < size_t{entry.sources} + entry.destinations; ++i) {
    const BoundLane* const to = step.operands[i].lane;
    if (to == nullptr || to->zero_copy == nullptr || to->zero_copy->multicast() == nullptr)
      continue;
    multicast = to->zero_copy->multicast();
    readers |= uint64_t{1} << i & ~offered;
  }
  if (readers == 0) return 0;
  const Multicast::Key key = {extras_.multicast_run, cursor.batch + cursor.turn, step.original};
  std::byte* buffer = entry.repeats ? multicast->Find(key) : nullptr;
  is_filled = buffer != nullptr;
  if (!is_filled) buffer = multicast->Acquire(key);
  if (buffer == nullptr) return 0;
  for (uint64_t left = readers; left != 0; left &= left - 1)
    addresses[std::countr_zero(left)] = buffer;
  return readers;
}

// Produce, where the sources in `zero_copy` are peers' own buffers, or peers might read the result
// in this rank's or in one that they share. It returns `zero_copy` with the destinations for which
// they will, or nothing if it has to wait.
[[gnu::noinline]] std::optional<uint64_t> Executor::ProduceWithZeroCopy(Step& step,
                                                                        const Cursor& cursor,
                                                                        std::byte** addresses,
                                                                        uint64_t zero_copy) {
  const Wqe& entry = step.entry;
  const BoundOperand* const operands = step.operands;
  const size_t sources = entry.sources;
  const auto all_peer_sources = [&](bool (PeerMemory::*check)()) {
    for (size_t i = 0; i < sources; ++i) {
      if ((zero_copy >> i & 1) != 0 && !(operands[i].lane->zero_copy->peer_memory()->*check)()) {
        return WaitFor(operands[i]);
      }
    }
    return true;
  };
  if (!all_peer_sources(&PeerMemory::BeginRead)) return std::nullopt;

  bool is_filled = false;
  const uint64_t offered = OfferResult(step, addresses);
  const uint64_t sharing = ShareBuffer(step, cursor, addresses, offered, is_filled);
  zero_copy |= offered | sharing;
  // Only the first of those that share a buffer has to fill it.
  const uint64_t skipped = offered | (is_filled ? sharing : sharing & (sharing - 1));
  recorder_.bytes_not_copied() += std::popcount(skipped) * operands[sources].bytes * entry.blocks;

  // This is the step without them. Its remaining destinations after the first are all lanes, and
  // it does not matter which of those lanes' tuners chooses how they are filled.
  Step stores = step;
  std::array<std::byte*, 2 * kMaxOperands> kept;
  size_t total = 0;
  for (size_t i = 0; i < sources + entry.destinations; ++i) {
    if ((skipped >> i & 1) == 0) kept[total++] = addresses[i];
  }
  stores.entry.destinations = static_cast<uint8_t>(total - sources);
  stores.reduction.num_outputs =
      std::min<int>(step.reduction.num_outputs, stores.entry.destinations);
  stores.reduction.stream &= offered == 0;  // The links are about to read it.
  if (step.reduction.count > 0 && total > sources) {
    Produce<Shape::kAny>(stores, kept.data());
    if (entry.blocks > 1) ProduceFurtherBlocks(stores, kept.data());
  }
  return all_peer_sources(&PeerMemory::ValidateRead) ? std::optional(zero_copy) : std::nullopt;
}

}  // namespace hccl
