// What becomes of the communicators that a program has not destroyed when it exits.
#pragma once

#include <cstdlib>

namespace hccl {

// With status 0, it first finishes the pending work that peers need. Only the first call counts.
void LeaveAtExit(int status);

// Exit handlers run in reverse order, so LeaveAtExit runs before the destructors of the static
// objects that exist at the first call. Communicators and streams each have a first call.
template <typename Kind>
void RegisterExitHandler() {
  [[maybe_unused]] static const int registered =
      on_exit([](int status, void* /*argument*/) { LeaveAtExit(status); }, nullptr);
}

}  // namespace hccl
