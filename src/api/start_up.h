// What the entry points that make communicators share.
#pragma once

#include <functional>

#include "api/group.h"
#include "comm/startup.h"

namespace hccl {

inline constexpr std::chrono::hours kLongestTimeout{8760};

StatusOr<Config> ConfigOf(const hcclConfig_t* given, const Config& otherwise);
hcclUniqueId UniqueIdOf(const RendezvousId& rendezvous_id);
StatusOr<RendezvousId> RendezvousIdIn(const hcclUniqueId& id);

// Checks the pointer that is to receive a new communicator, and stores null there.
Status Clear(hcclComm_t* comm);
// Runs a start-up now, or at the end of the group, and stores its handle. For `sequence`, see
// CallGroup::Add.
Status StartUp(hcclComm_t* comm, uint64_t sequence, std::function<NewCommunicator()> make);
Status InitRank(hcclComm_t* comm, int ranks, const hcclUniqueId& id, int rank,
                const hcclConfig_t* given_config);

}  // namespace hccl
