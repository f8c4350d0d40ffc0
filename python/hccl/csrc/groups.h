// The groups of this process, for the watchdog and for the interpreter's exit.
#pragma once

#include "gpu_queue.h"
#include "sequencer.h"

namespace hccl::pytorch {

// The parts of a Backend. Pending work keeps them after the Backend has gone.
struct Group {
  std::shared_ptr<Communicator> communicator;
  std::shared_ptr<Completer> completer;
  std::shared_ptr<Sequencer> sequencer;
  // This one may be null.
  std::shared_ptr<GpuQueue> gpu;
};

// Keeps none of the parts alive. The thread `hccl-watchdog` runs while any group lives.
void AddGroup(const Group& group);
std::vector<Group> LiveGroups();
// It also runs while one of these exists.
struct KeepWatchdog {
  KeepWatchdog();
  KeepWatchdog(const KeepWatchdog&) = delete;
  ~KeepWatchdog();
};
// Failing a group's calls runs their callbacks, which must not hold up the watchdog.
void AbortInBackground(const Group& group, std::string reason, hcclResult_t cause);
// Returns null if the group has gone.
std::shared_ptr<Sequencer> FindSequencer(Position id);

}  // namespace hccl::pytorch
