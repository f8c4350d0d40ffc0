// The ways to make a communicator at a rendezvous. If one rank cannot start, all fail with its
// cause.
#pragma once

#include "comm/bootstrap.h"
#include "control/rendezvous_id.h"

namespace hccl {

// Opens a rendezvous in this process, on the interface that the settings choose.
StatusOr<RendezvousId> NewRendezvous();

NewCommunicator JoinRendezvous(const RendezvousId& rendezvous_id, int rank, int ranks,
                               const Config& config);
// Returns null in a spare that was never needed.
NewCommunicator JoinJobFromEnvironment();

// Collective over `parent`. A negative color gives null.
NewCommunicator Split(Communicator& parent, int color, int key, const Config& config);
// Collective over `parent`, whose ranks keep their numbers. Those that have no rendezvous learn it.
NewCommunicator Grow(Communicator& parent, const std::optional<RendezvousId>& rendezvous_id,
                     int ranks, const Config& config);

}  // namespace hccl
