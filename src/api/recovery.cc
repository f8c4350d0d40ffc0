#include "comm/recovery.h"

#include <algorithm>

#include "api/start_up.h"
#include "cuda/entry.h"

namespace hccl {
namespace {

Status StartReconfiguration(hcclComm_t comm, Reconfiguration::Way way,
                            const std::vector<int32_t>& excluded, hcclComm_t* newcomm,
                            const hcclConfig_t* config) {
  const auto parent = std::make_shared<Communicators::Pin>();
  HCCL_RETURN_IF_ERROR(Use(comm, *parent));
  HCCL_ASSIGN_OR_RETURN(const Config chosen, ConfigOf(config, (*parent)->ConfigToInherit()));
  return StartUp(newcomm, ValueOf(comm), [=] {
    NewCommunicator next = Reconfigure(**parent, way, excluded, chosen);
    cuda::MarkErrorRead(**parent);
    return next;
  });
}

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclCommGetFailedRanks(hcclComm_t comm, int* ranks, int* count) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(NotNull(count, "count"));
    if (*count < 0)
      return Error(hcclInvalidArgument, "*count is %d, but is the room in ranks", *count);
    if (*count > 0) HCCL_RETURN_IF_ERROR(NotNull(ranks, "ranks"));
    std::vector<int32_t> failed;
    communicator->session().Run([&](Member& member) { failed = member.failed(); });
    std::copy_n(failed.begin(), std::min<size_t>(failed.size(), *count), ranks);
    *count = static_cast<int>(failed.size());
    return OkStatus();
  });
}

hcclResult_t hcclCommShrink(hcclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            hcclComm_t* newcomm, hcclConfig_t* config, int shrinkFlags) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Clear(newcomm));
    if (shrinkFlags != HCCL_SHRINK_DEFAULT && shrinkFlags != HCCL_SHRINK_ABORT) {
      return Error(hcclInvalidArgument,
                   "the flags are %d, but must be HCCL_SHRINK_DEFAULT or HCCL_SHRINK_ABORT",
                   shrinkFlags);
    }
    if (excludeRanksCount < 0 || excludeRanksCount > kMaxRanks) {
      return Error(hcclInvalidArgument, "%d ranks cannot be excluded", excludeRanksCount);
    }
    if (excludeRanksCount > 0) HCCL_RETURN_IF_ERROR(NotNull(excludeRanksList, "excludeRanksList"));
    return StartReconfiguration(
        comm,
        shrinkFlags == HCCL_SHRINK_ABORT ? Reconfiguration::Way::kShrinkBroken
                                         : Reconfiguration::Way::kShrink,
        {excludeRanksList, excludeRanksList + excludeRanksCount}, newcomm, config);
  });
}

hcclResult_t hcclCommRecover(hcclComm_t comm, hcclComm_t* newcomm, hcclConfig_t* config) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Clear(newcomm));
    return StartReconfiguration(comm, Reconfiguration::Way::kRecover, {}, newcomm, config);
  });
}

hcclResult_t hcclCommGrow(hcclComm_t comm, int nRanks, const hcclUniqueId* uniqueId, int rank,
                          hcclComm_t* newcomm, hcclConfig_t* config) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Clear(newcomm));
    if (comm == nullptr) {
      HCCL_RETURN_IF_ERROR(NotNull(uniqueId, "a newcomer's uniqueId"));
      return InitRank(newcomm, nRanks, *uniqueId, rank, config);
    }
    const auto parent = std::make_shared<Communicators::Pin>();
    HCCL_RETURN_IF_ERROR(Use(comm, *parent));
    if (rank != -1 && rank != (*parent)->rank()) {
      return Error(hcclInvalidArgument, "rank %d keeps its number, so it must pass -1, not %d",
                   (*parent)->rank(), rank);
    }
    std::optional<RendezvousId> rendezvous_id;
    if (uniqueId != nullptr) {
      HCCL_ASSIGN_OR_RETURN(rendezvous_id, RendezvousIdIn(*uniqueId));
    }
    HCCL_ASSIGN_OR_RETURN(const Config chosen, ConfigOf(config, (*parent)->ConfigToInherit()));
    return StartUp(newcomm, ValueOf(comm),
                   [=] { return Grow(**parent, rendezvous_id, nRanks, chosen); });
  });
}
