// Creates one communicator, on the caller's thread or in the background.
#pragma once

#include <functional>
#include <vector>

#include "nccl/communicator.h"

namespace hccl::nccl {

struct StartUp {
  // Calls hccl. The config is null if `made` is.
  std::function<Status(hcclComm_t*, hcclConfig_t*)> make;
  // It is null except for a split or a shrink.
  std::shared_ptr<Communicator> parent;
  // It is null on a rank that gets no communicator from a split.
  std::shared_ptr<Communicator> made;
  // It points to the caller's variable that received `handle`.
  ncclComm_t* place;
  ncclComm_t handle;
};

// Runs the start-ups concurrently, except that those of one parent run in order. If one is
// non-blocking, it returns InProgress at once.
Status Launch(std::vector<StartUp> start_ups);
// Takes back the handle of a start-up that has failed, or will not run.
void Withdraw(const StartUp& start_up);

// Runs `body` on a thread that nobody joins.
Status RunInBackground(std::function<void()> body);

}  // namespace hccl::nccl
