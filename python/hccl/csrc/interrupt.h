// Ctrl-C in a call that waits.
//
// Python runs a signal's handler only once its main thread is back from native code, and a
// collective cannot be cancelled. So a handler in front of Python's notes SIGINT, and the watchdog
// aborts the group for which the main thread still waits half a second later. The call then ends,
// and Python raises KeyboardInterrupt. A program's own handler may mean to finish the step and save
// a checkpoint, so with one nothing is aborted.
//
// Python does not say whether it has handled a signal. So the handler also marks an unused signal
// as received, whose Python handler then runs with SIGINT's, and reports back.
#pragma once

#include <vector>

namespace hccl::pytorch {

class Communicator;
struct Group;

// `raises` takes the GIL, and says whether Python's handler is the one that raises
// KeyboardInterrupt. Python's handler of the signal `marker` calls NoteSignalsHandled.
void WatchInterrupts(bool (*raises)(), int marker);
void NoteSignalsHandled();
// The watchdog calls this at each tick.
void HandleInterrupts(const std::vector<Group>& groups);

// Marks that this thread may block in a call of the group.
class Waiting {
 public:
  explicit Waiting(const Communicator* communicator);
  Waiting(const Waiting&) = delete;
  ~Waiting();

  // For a start-up, whose group is not yet among the others. It serves as hcclConfig_t's abortFlag,
  // and is null on other threads than the main one.
  const int* abort_flag() const;

 private:
  bool is_outermost_on_main_ = false;
};

}  // namespace hccl::pytorch
