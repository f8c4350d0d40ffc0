// How a group's pending work ends, when the group is destroyed or the interpreter exits.
#pragma once

#include "groups.h"

namespace hccl::pytorch {

// Peers may need the pending collectives and sends, so it waits for them, up to the timeout.
void ShutDown(const Group& group);

// Stops the completers' threads before the interpreter ends. After that, Python kills a thread that
// asks for the GIL, which aborts the process.
//
// Python does not always know its exit status yet. So this waits only for work that needs the
// interpreter or a thread of ours, and only unless `failing`. The rest keeps its memory, and is
// left to the library's exit handler, which is told the status.
void PrepareToExit(bool failing);

// A thread of ours holds one while it may take the GIL, and the exit waits for it. It is false once
// the interpreter is ending, and the thread must then leave Python alone.
class InterpreterUse {
 public:
  InterpreterUse();
  InterpreterUse(const InterpreterUse&) = delete;
  ~InterpreterUse();

  explicit operator bool() const { return is_allowed_; }

 private:
  bool is_allowed_;
};

}  // namespace hccl::pytorch
