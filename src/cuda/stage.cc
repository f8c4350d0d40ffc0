#include "cuda/stage.h"

#include <bit>

namespace hccl::cuda {
namespace {

constexpr size_t kLeastPinned = 64 << 10;
// Enough for any one call among a few dozen ranks.
constexpr size_t kLeastShared = 32 << 20;

}  // namespace

StatusOr<std::unique_ptr<Stage>> Stage::Make(HostHeap heap, bool captured) {
  std::unique_ptr<Stage> stage(new Stage(heap, captured));
  HCCL_ASSIGN_OR_RETURN(const Place place, stage->TakeWords());
  stage->progress_ = &place.words->reached;
  stage->progress_on_device_ = place.on_device;
  return stage;
}

StatusOr<std::byte*> Stage::Staging(size_t bytes, size_t limit, uint64_t group) {
  if (bytes == 0) return nullptr;
  bytes = std::min(std::bit_ceil(std::max(bytes, captured_ ? kLeastPinned : kLeastShared)), limit);
  if (!captured_) return BorrowStaging(progress_, group, bytes, heap_);
  if (staging_.empty() || staging_.back()->bytes.size() < bytes) {
    HCCL_ASSIGN_OR_RETURN(Pinned larger, Pin(bytes, heap_));
    staging_.push_back(std::move(larger));
  }
  return staging_.back()->bytes.data();
}

StatusOr<Stage::Place> Stage::TakeWords() {
  if (vacant_.empty()) {
    // Each page is twice the last, so a long queue of calls seldom allocates.
    HCCL_ASSIGN_OR_RETURN(
        Pinned added, Pin(pages_.empty() ? kLeastPinned : 2 * pages_.back()->bytes.size(), heap_));
    const PinnedMemory& page = *pages_.emplace_back(std::move(added));
    for (size_t offset = 0; offset < page.bytes.size(); offset += sizeof(Gate::Words)) {
      vacant_.push_back(
          {reinterpret_cast<Gate::Words*>(&page.bytes[offset]), page.on_device + offset});
    }
  }
  const Place place = vacant_.back();
  vacant_.pop_back();
  __atomic_store_n(&place.words->reached, 0, __ATOMIC_RELAXED);
  __atomic_store_n(&place.words->passed, 0, __ATOMIC_RELAXED);
  return place;
}

void Stage::Vacate(const Passage& passage) {
  vacant_.push_back({passage.gate.words, passage.words_on_device});
}

StatusOr<Passage*> Stage::Admit(std::unique_ptr<Passage> passage, uint64_t group) {
  HCCL_ASSIGN_OR_RETURN(const Place place, TakeWords());
  passage->gate.words = place.words;
  passage->words_on_device = place.on_device;
  entries_.push_back({std::move(passage), group});
  return entries_.back().passage.get();
}

void Stage::Withdraw(uint64_t group) {
  for (; !entries_.empty() && entries_.back().group == group; entries_.pop_back()) {
    Vacate(*entries_.back().passage);
  }
}

bool Stage::Sweep() {
  const uint64_t finished = __atomic_load_n(progress_, __ATOMIC_ACQUIRE);
  for (; !entries_.empty(); entries_.pop_front()) {
    const Entry& first = entries_.front();
    if (first.group > finished || !first.passage->gate.ended()) return true;
    Vacate(*first.passage);
  }
  return false;
}

void Stage::Break(const Status& why) {
  for (const Entry& entry : entries_) entry.passage->gate.Break(why);
}

}  // namespace hccl::cuda
