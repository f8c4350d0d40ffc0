// Makes a communicator from some ranks of another, and its spares. The other ranks need not take
// part.
#pragma once

#include "comm/bootstrap.h"

namespace hccl {

// It never returns one that it knows to be broken. If a rank fails while the new one starts, a
// recovery goes on without that rank, and a shrink fails so that it can be repeated.
NewCommunicator Reconfigure(Communicator& parent, Reconfiguration::Way way,
                            std::vector<int32_t> excluded, const Config& config);

// Starts a communicator that was assembled from a membership, and recovers it until it works.
NewCommunicator StartOrRecover(std::unique_ptr<Communicator> communicator);

}  // namespace hccl
