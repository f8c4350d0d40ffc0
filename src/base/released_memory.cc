#include "base/released_memory.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <cerrno>

namespace hccl {
namespace {

// 0 if exit is not among this thread's callers.
uintptr_t StackPointerOfExitsCaller() {
  struct Search {
    uintptr_t exit;
    bool in_caller = false;
    uintptr_t found = 0;
  };
  // Not &exit, which may be a stub in the program.
  Search search = {reinterpret_cast<uintptr_t>(dlsym(RTLD_NEXT, "exit"))};
  const auto visit = [](_Unwind_Context* frame, void* argument) {
    Search& state = *static_cast<Search*>(argument);
    if (state.in_caller) {
      state.found = _Unwind_GetCFA(frame);
      return _URC_END_OF_STACK;
    }
    state.in_caller = _Unwind_GetRegionStart(frame) == state.exit;
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.found;
}

}  // namespace

// No allocator says which blocks are free, but each hands out those that were freed last before it
// asks the system for more. So this takes blocks of many sizes, and whatever lies in one was free.
// Their pages are not touched. The large ones go first, so that small ones do not cut them up.
void ReleasedMemory::TakeFreeBlocks() {
  for (size_t i = 0; i < were_free_.size(); ++i) {
    const size_t step = kSmallSizes + kLargeSizes - i / kBlocksOfASize;
    const size_t size = step <= kSmallSizes ? 16 * step : 16 * kSmallSizes << (step - kSmallSizes);
    were_free_[i].begin.reset(std::malloc(size));
    if (were_free_[i].begin == nullptr) {
      // Under a limit on memory, the rest of the exit needs what is left more than this does.
      if (i > 0) were_free_[i - 1] = {};
      return;
    }
    were_free_[i].size = malloc_usable_size(were_free_[i].begin.get());
  }
}

ReleasedMemory::ReleasedMemory() {
  TakeFreeBlocks();
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return;
  void* begin = nullptr;
  size_t size = 0;
  pthread_attr_getstack(&attributes, &begin, &size);
  pthread_attr_destroy(&attributes);
  stack_begin_ = reinterpret_cast<uintptr_t>(begin);
  // A signal handler or a fiber may have called exit from another stack.
  const uintptr_t caller = StackPointerOfExitsCaller();
  if (caller - stack_begin_ < size) live_frames_ = caller;
}

bool ReleasedMemory::Has(const void* address) const {
  const auto place = reinterpret_cast<uintptr_t>(address);
  if (place >= stack_begin_ && place < live_frames_) return true;
  const auto holds_it = [&](const Block& block) {
    return place - reinterpret_cast<uintptr_t>(block.begin.get()) < block.size;
  };
  if (std::ranges::any_of(were_free_, holds_it)) return true;
  void* page = const_cast<char*>(static_cast<const char*>(address)) - place % getpagesize();
  unsigned char resident = 0;
  return mincore(page, 1, &resident) != 0 && errno == ENOMEM;
}

}  // namespace hccl
