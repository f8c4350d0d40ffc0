#include "cuda/staging_arena.h"

#include <bit>

namespace hccl::cuda {
namespace {

constexpr size_t kLeastPinned = 64 << 10;
// This is enough for any one call among a few dozen ranks.
constexpr size_t kLeastShared = 32 << 20;

}  // namespace

StatusOr<std::unique_ptr<StagingArena>> StagingArena::Make(HostHeap heap, bool captured) {
  std::unique_ptr<StagingArena> arena(new StagingArena(heap, captured));
  HCCL_ASSIGN_OR_RETURN(const WordsAddress address, arena->TakeWords());
  arena->progress_ = &address.words->reached;
  arena->progress_on_device_ = address.on_device;
  return arena;
}

StatusOr<std::byte*> StagingArena::Staging(size_t bytes, size_t limit, uint64_t group) {
  if (bytes == 0) return nullptr;
  bytes = std::min(std::bit_ceil(std::max(bytes, captured_ ? kLeastPinned : kLeastShared)), limit);
  if (!captured_) return AcquireStaging(progress_, group, bytes, heap_);
  if (staging_.empty() || staging_.back()->bytes.size() < bytes) {
    HCCL_ASSIGN_OR_RETURN(Pinned larger, Pin(bytes, heap_));
    staging_.push_back(std::move(larger));
  }
  return staging_.back()->bytes.data();
}

StatusOr<StagingArena::WordsAddress> StagingArena::TakeWords() {
  if (free_words_.empty()) {
    // Each page is twice the last, so a long queue of calls seldom allocates.
    HCCL_ASSIGN_OR_RETURN(
        Pinned added, Pin(pages_.empty() ? kLeastPinned : 2 * pages_.back()->bytes.size(), heap_));
    const PinnedMemory& page = *pages_.emplace_back(std::move(added));
    for (size_t offset = 0; offset < page.bytes.size(); offset += sizeof(StreamGate::Words)) {
      free_words_.push_back(
          {reinterpret_cast<StreamGate::Words*>(&page.bytes[offset]), page.on_device + offset});
    }
  }
  const WordsAddress address = free_words_.back();
  free_words_.pop_back();
  __atomic_store_n(&address.words->reached, 0, __ATOMIC_RELAXED);
  __atomic_store_n(&address.words->passed, 0, __ATOMIC_RELAXED);
  return address;
}

void StagingArena::ReturnWords(const StreamOp& op) {
  free_words_.push_back({op.gate.words, op.words_on_device});
}

StatusOr<StreamOp*> StagingArena::AddOp(std::unique_ptr<StreamOp> op, uint64_t group) {
  HCCL_ASSIGN_OR_RETURN(const WordsAddress address, TakeWords());
  op->gate.words = address.words;
  op->words_on_device = address.on_device;
  entries_.push_back({std::move(op), group});
  return entries_.back().op.get();
}

void StagingArena::DropGroup(uint64_t group) {
  for (; !entries_.empty() && entries_.back().group == group; entries_.pop_back()) {
    ReturnWords(*entries_.back().op);
  }
}

bool StagingArena::Sweep() {
  const uint64_t finished = __atomic_load_n(progress_, __ATOMIC_ACQUIRE);
  for (; !entries_.empty(); entries_.pop_front()) {
    const Entry& first = entries_.front();
    if (first.group > finished || !first.op->gate.ended()) return true;
    ReturnWords(*first.op);
  }
  return false;
}

void StagingArena::Break(const Status& why) {
  for (const Entry& entry : entries_) entry.op->gate.Break(why);
}

}  // namespace hccl::cuda
