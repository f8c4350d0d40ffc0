// Recognises, from an exit handler, memory that the program has already given up.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace hccl {

class ReleasedMemory {
 public:
  // On the thread that has called exit.
  ReleasedMemory();

  // True for the stack frames of functions that have returned, such as main, for pages that are no
  // longer mapped, and for most blocks that were freed recently. It is never true for live memory.
  bool Has(const void* address) const;

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  struct Block {
    std::unique_ptr<void, Free> begin;
    size_t size = 0;
  };
  // glibc keeps a list of free blocks for each multiple of 16 bytes up to 1 KiB.
  static constexpr size_t kSmallSizes = 64;
  static constexpr size_t kLargeSizes = 12;  // The powers of two up to 4 MiB.
  static constexpr size_t kBlocksOfASize = 16;

  void TakeFreeBlocks();

  // Not a vector, whose own memory could be the block that is looked for.
  std::array<Block, (kSmallSizes + kLargeSizes) * kBlocksOfASize> were_free_;
  uintptr_t stack_begin_ = 0;
  uintptr_t live_frames_ = 0;  // The stack pointer of exit's caller.
};

}  // namespace hccl
