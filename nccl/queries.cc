// The entry points that ask about a communicator.
#include "nccl/communicator.h"

namespace hccl::nccl {
namespace {

Status PlaceOf(ncclComm_t comm, int Communicator::Place::*field, int* value) {
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
  HCCL_RETURN_IF_ERROR(Required(value, "the place for the result"));
  HCCL_ASSIGN_OR_RETURN(const Communicator::Place place, communicator->place());
  *value = place.*field;
  return OkStatus();
}

// The team functions cannot return an error, so a bad communicator gives an empty team.
ncclTeam_t World(const char* function, ncclComm_t comm) {
  ncclTeam_t team = {0, 0, 1};
  Enter(function, [&] {
    HCCL_RETURN_IF_ERROR(PlaceOf(comm, &Communicator::Place::rank, &team.rank));
    return PlaceOf(comm, &Communicator::Place::ranks, &team.nRanks);
  });
  return team;
}

}  // namespace
}  // namespace hccl::nccl

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const char* const function = __func__;
  return Enter(function, [&] {
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_RETURN_IF_ERROR(Required(error, "the place for the result"));
    *error = Report(function, communicator->State());
    return OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclCommGetAsyncError);

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return Enter(__func__, [&] { return PlaceOf(comm, &Communicator::Place::ranks, count); });
}
HCCL_NCCL_ALIAS(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return Enter(__func__, [&] { return PlaceOf(comm, &Communicator::Place::rank, rank); });
}
HCCL_NCCL_ALIAS(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return Enter(__func__, [&] {
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_RETURN_IF_ERROR(Required(device, "the place for the result"));
    *device = communicator->gpu().ordinal;
    return OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclCommCuDevice);

ncclTeam_t ncclTeamWorld(ncclComm_t comm) { return World(__func__, comm); }
HCCL_NCCL_ALIAS(ncclTeamWorld);

// An LSA team holds the ranks whose memory a kernel can load from and store to, which here is only
// its own. The rail team has one rank of each LSA team, and so is the world.
ncclTeam_t ncclTeamLsa(ncclComm_t comm) { return {World(__func__, comm).nRanks > 0 ? 1 : 0, 0, 1}; }
HCCL_NCCL_ALIAS(ncclTeamLsa);

ncclTeam_t ncclTeamRail(ncclComm_t comm) { return World(__func__, comm); }
HCCL_NCCL_ALIAS(ncclTeamRail);

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) {
  return World(__func__, comm).rank + team.stride * (rank - team.rank);
}
HCCL_NCCL_ALIAS(ncclTeamRankToWorld);

int ncclTeamRankToLsa(ncclComm_t /*comm*/, ncclTeam_t team, int rank) {
  return team.stride * (rank - team.rank);
}
HCCL_NCCL_ALIAS(ncclTeamRankToLsa);

// A slot of NCCL's holds 8 bytes.
int ncclLLA2ACalcSlots(int elements, int element_size) { return (element_size + 7) / 8 * elements; }
HCCL_NCCL_ALIAS(ncclLLA2ACalcSlots);
