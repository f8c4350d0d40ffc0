// How many engines a rank runs, and how many of them share a call.
#pragma once

#include <cstdint>

#include "base/settings.h"
#include "topology/topology.h"

namespace hccl {

// A rank runs an engine on each core that it has to spare, within these bounds. The cores are known
// only once the ranks have met.
struct EngineBounds {
  int32_t least = 1;
  int32_t most = 1;

  int Count(const Topology& topology, int rank) const;
};

// `ranks` is the size of the communicator. `inherited` is the count of the communicator that it
// comes from, which knows of the host's other ranks, or 0.
EngineBounds BoundsOfEngines(const Settings& settings, int ranks, bool offers_rdma, int inherited);

}  // namespace hccl
