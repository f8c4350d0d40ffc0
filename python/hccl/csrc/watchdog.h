// Looks for the failures that no call would report: that of work on a GPU, for which the host does
// not wait, and calls that stay queued behind a callback, which the library has not yet seen. It
// also runs abort hooks, acts on Ctrl-C, and has work ended for which nobody waits.
#pragma once

#include "groups.h"

namespace hccl::pytorch {

class Watchdog {
 public:
  void Tick(const std::vector<Group>& groups);

 private:
  struct Stall {
    uint64_t progress;
    Clock::time_point since;
  };

  // By the id of the group's sequencer.
  std::map<Position, Stall> stalls_;
};

}  // namespace hccl::pytorch
