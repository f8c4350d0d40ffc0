#include "base/released_memory.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unwind.h>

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

ReleasedMemory::ReleasedMemory() {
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
  void* page = const_cast<char*>(static_cast<const char*>(address)) - place % getpagesize();
  unsigned char resident = 0;
  return mincore(page, 1, &resident) != 0 && errno == ENOMEM;
}

}  // namespace hccl
