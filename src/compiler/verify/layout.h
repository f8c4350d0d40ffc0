// Numbers the memory that one iteration of a plan can touch, so that operands which alias get the
// same cells. A cell is a chunk of the caller's buffers, or a unit of scratch. Different iterations
// share none.
#pragma once

#include <cstdint>

#include "ir/plan.h"

namespace hccl {

struct Cells {
  uint32_t begin;
  uint32_t end;
  bool operator==(const Cells&) const = default;
};

// One of the chunks that an entry moves: a part, of the block that is `row` after the operand's.
struct Chunk {
  uint32_t row;
  uint32_t part;
};

inline uint32_t ChunksIn(const Wqe& entry) { return entry.blocks * entry.parts; }
inline Chunk ChunkOf(const Wqe& entry, uint32_t number) {
  return {number / entry.parts, entry.part + number % entry.parts};
}

class Layout {
 public:
  explicit Layout(const Plan& plan) : call_(plan.call) {
    const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
    if (plan.call.in_place && blocks.input > 0 && blocks.output > 0) {
      input_ = blocks.input < blocks.output ? plan.rank : 0;
      output_ = blocks.output < blocks.input ? plan.rank : 0;
    } else {
      output_ = blocks.input;
    }
    const uint32_t all_blocks = std::max(input_ + blocks.input, output_ + blocks.output);
    if (plan.SpansBlocks()) {
      part_pitch_ = all_blocks;
    } else {
      block_pitch_ = plan.slicing.parts;
    }
    scratch_ = all_blocks * plan.slicing.parts;
    size_ = scratch_ + plan.scratch_units;
  }

  uint32_t size() const { return size_; }

  uint32_t CellOf(Space space, uint32_t block, uint32_t part) const {
    return ((space == Space::kInput ? input_ : output_) + block) * block_pitch_ +
           part * part_pitch_;
  }

  // The cells of a memory operand's chunk `number`.
  Cells CellsOf(const Wqe& entry, const Operand& operand, uint32_t number) const {
    const bool scratch = operand.space == Space::kScratch;
    const uint32_t width = scratch ? ElementBytes(call_, operand) : 1;
    const uint32_t first =
        scratch ? scratch_ + operand.index : CellOf(operand.space, operand.index, entry.part);
    const uint32_t begin = first + number * operand.stride * width;
    return {begin, begin + width};
  }

  // The cells from its first chunk to its last.
  Cells CellsOf(const Wqe& entry, const Operand& operand) const {
    return {CellsOf(entry, operand, 0).begin, CellsOf(entry, operand, ChunksIn(entry) - 1).end};
  }

 private:
  Collective call_;
  uint32_t block_pitch_ = 1;
  uint32_t part_pitch_ = 1;
  uint32_t input_ = 0;  // The first blocks of the two buffers.
  uint32_t output_ = 0;
  uint32_t scratch_ = 0;  // The first cell.
  uint32_t size_ = 0;
};

}  // namespace hccl
