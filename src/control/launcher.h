// Reads from the environment what a launcher says about this process's job.
#pragma once

#include "base/settings.h"
#include "control/rendezvous_id.h"

namespace hccl {

struct LaunchedJob {
  int rank = 0;
  int ranks = 1;
  bool opens = false;  // Whether this process is the one that opens the rendezvous.
  RendezvousId rendezvous_id;
};

// With no sign of a launcher, the job is this process. It may be collective over the job.
// `round` counts the process's earlier calls, so that each has a token of its own.
StatusOr<LaunchedJob> JobFromEnvironment(const Settings& settings, uint32_t round);

// Only the rank and the number of ranks, or two zeros if no launcher gives them.
std::pair<int, int> PlaceInJob();

// How many of the job's ranks run on this host, or 0 if no launcher says.
int JobRanksOnThisHost();

}  // namespace hccl
