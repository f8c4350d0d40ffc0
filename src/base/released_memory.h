// Recognises, from an exit handler, memory that the program has already given up.
#pragma once

#include <cstdint>

namespace hccl {

class ReleasedMemory {
 public:
  // On the thread that has called exit.
  ReleasedMemory();

  // True for the stack frames of functions that have returned, such as main, and for pages that are
  // no longer mapped. Freed memory that the allocator has kept cannot be told from live memory.
  bool Has(const void* address) const;

 private:
  uintptr_t stack_begin_ = 0;
  uintptr_t live_frames_ = 0;  // The stack pointer of exit's caller.
};

}  // namespace hccl
