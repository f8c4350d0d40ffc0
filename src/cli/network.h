// What a job would agree on at start-up, worked out without the job.
#pragma once

#include "cli/commands.h"
#include "compiler/profile.h"
#include "topology/description.h"

namespace hccl {

struct Network {
  Description description;
  Profile profile;
};

// Unless the topology has hosts, the ranks are on one for shared memory, and otherwise on one each.
// HCCL_ALGO counts only with `obey_hccl_algo`.
StatusOr<Network> SyntheticNetwork(const NetworkOptions& options, bool obey_hccl_algo = false);

}  // namespace hccl
