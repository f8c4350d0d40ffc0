// A lane between two subgraphs of one run. One thread runs both, so it is a plain ring of frames.
#pragma once

#include <vector>

#include "transport/lane.h"

namespace hccl {

class LocalLane final : public Lane {
 public:
  // Empties it. It keeps its memory, so that only a larger shape allocates.
  void Reset(size_t slots, size_t slot_bytes) {
    slot_words_ = slot_bytes / sizeof(uint64_t) + 1;
    if (words_.size() < slots * slot_words_) words_.resize(slots * slot_words_);
    frames_.resize(slots);
    oldest_ = held_ = 0;
  }

  std::byte* Reserve(size_t /*size*/) override {
    return held_ < frames_.size() ? SlotAt(Next()) : nullptr;
  }
  void Commit(const Label& label, size_t size) override {
    frames_[Next()] = {label, SlotAt(Next()), size};
    ++held_;
  }

  const Frame* Peek(PeekMode /*mode*/) override { return held_ > 0 ? &frames_[oldest_] : nullptr; }
  // An empty ring starts again from its first slot, which is still in the cache.
  void Release() override { oldest_ = --held_ == 0 ? 0 : (oldest_ + 1) % frames_.size(); }

 private:
  size_t Next() const { return (oldest_ + held_) % frames_.size(); }
  std::byte* SlotAt(size_t slot) {
    return reinterpret_cast<std::byte*>(&words_[slot * slot_words_]);
  }

  std::vector<uint64_t> words_;
  std::vector<Frame> frames_;
  size_t slot_words_ = 0;
  size_t oldest_ = 0;
  size_t held_ = 0;
};

}  // namespace hccl
