// The memory that an operand touches in one iteration, as numbered cells. Operands that overlap
// have a cell in common. In scratch, so do those that lie in each other's gaps.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "compiler/passes/passes.h"

namespace hccl {

struct Footprint {
  size_t begin = 0;
  size_t end = 0;
  size_t step = 1;
};

// In the user's buffers, where a cell is a chunk. Chunks are numbered block by block, or part by
// part if it is blocks that entries span.
class BufferFootprints {
 public:
  explicit BufferFootprints(const Plan& plan) {
    const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
    const Aliasing aliasing = plan.call.in_place ? AliasingOf(plan) : Aliasing{0, blocks.input};
    input_ = aliasing.input_block;
    output_ = aliasing.output_block;
    const size_t all_blocks = std::max(input_ + blocks.input, output_ + blocks.output);
    if (plan.SpansBlocks()) {
      part_pitch_ = all_blocks;
    } else {
      block_pitch_ = plan.slicing.parts;
    }
    size_ = all_blocks * plan.slicing.parts;
  }

  size_t size() const { return size_; }

  Footprint Of(const Wqe& entry, const Operand& operand) const {
    if (operand.space == Space::kLane || operand.space == Space::kScratch) return {};
    const size_t block = (operand.space == Space::kInput ? input_ : output_) + operand.index;
    const size_t begin = block * block_pitch_ + entry.part * part_pitch_;
    return {begin, begin + ReachOf(entry, operand) * entry.parts, operand.stride};
  }

 private:
  size_t block_pitch_ = 1;
  size_t part_pitch_ = 1;
  size_t input_;
  size_t output_;
  size_t size_;
};

// In scratch too. That is cut only where an operand starts or ends, so a message of thousands of
// chunks that is only passed on is one cell.
class Footprints {
 public:
  explicit Footprints(const Plan& plan)
      : call_(plan.call), buffers_(plan), words_(plan.scratch_units / 64 + 1) {
    for (const Wqe& entry : plan.entries) {
      for (uint32_t i = 0; i < entry.sources + entry.destinations; ++i) {
        const Operand& operand = plan.operands[entry.first_operand + i];
        if (operand.space != Space::kScratch) continue;
        for (const size_t unit : {size_t{operand.index}, EndOf(entry, operand)}) {
          words_[unit / 64].cuts |= uint64_t{1} << unit % 64;
        }
      }
    }
    size_ = buffers_.size();
    for (Word& word : words_) {
      word.first_cell = size_;
      if (word.cuts != 0) size_ += std::popcount(word.cuts);
    }
  }

  size_t size() const { return size_; }

  Footprint Of(const Wqe& entry, const Operand& operand) const {
    if (operand.space != Space::kScratch) return buffers_.Of(entry, operand);
    return {CellFrom(operand.index), CellFrom(EndOf(entry, operand))};
  }

 private:
  // For 64 units of scratch.
  struct Word {
    uint64_t cuts = 0;
    size_t first_cell = 0;
  };

  size_t EndOf(const Wqe& entry, const Operand& operand) const {
    return operand.index + ReachOf(entry, operand) * entry.parts * ElementBytes(call_, operand);
  }
  size_t CellFrom(size_t unit) const {
    const Word& word = words_[unit / 64];
    return word.first_cell + std::popcount(word.cuts & ((uint64_t{1} << unit % 64) - 1));
  }

  const Collective call_;
  BufferFootprints buffers_;
  std::vector<Word> words_;
  size_t size_;
};

}  // namespace hccl
