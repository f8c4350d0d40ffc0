// The entry points that hccl does not support. Each returns an error that says what to do instead.
#include "nccl/group.h"

namespace hccl::nccl {
namespace {

Status Lacking(const char* what, const char* remedy) {
  return Error(hcclInvalidUsage, "this libnccl does not support %s; %s", what, remedy);
}

Status NoWindows() {
  return Lacking("windows", "collectives need none, and ncclCommRegister works");
}
Status NoDeviceApi() {
  return Lacking("NCCL's device API", "use NVIDIA's library for such kernels");
}

}  // namespace
}  // namespace hccl::nccl

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclCommRevoke(ncclComm_t /*comm*/, int /*flags*/) {
  return Enter(__func__, [] {
    return Lacking("revoking", "call ncclCommShrink with NCCL_SHRINK_ABORT, or ncclCommAbort");
  });
}
HCCL_NCCL_ALIAS(ncclCommRevoke);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* /*info*/) {
  return Enter(__func__, [] {
    // As in NCCL, the group ends and its calls do not run.
    Status refusal =
        Lacking("estimates of a group's time", "`hccl sim` predicts that of a collective");
    ThisThreadsGroup().Fail(refusal);
    ThisThreadsGroup().End().IgnoreError();
    return refusal;
  });
}
HCCL_NCCL_ALIAS(ncclGroupSimulateEnd);

ncclResult_t ncclCommWindowRegister(ncclComm_t /*comm*/, void* /*buffer*/, size_t /*size*/,
                                    ncclWindow_t* window, int /*flags*/) {
  if (window != nullptr) *window = nullptr;
  return EnterInGroup(__func__, NoWindows);
}
HCCL_NCCL_ALIAS(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t /*comm*/, ncclWindow_t window) {
  return window == nullptr ? ncclSuccess : Enter(__func__, NoWindows);
}
HCCL_NCCL_ALIAS(ncclCommWindowDeregister);

ncclResult_t ncclDevCommCreate(ncclComm_t /*comm*/, const ncclDevCommRequirements_t* /*needs*/,
                               ncclDevComm_t* /*made*/) {
  return EnterInGroup(__func__, NoDeviceApi);
}
HCCL_NCCL_ALIAS(ncclDevCommCreate);

ncclResult_t ncclDevCommDestroy(ncclComm_t /*comm*/, const ncclDevComm_t* /*made*/) {
  return Enter(__func__, NoDeviceApi);
}
HCCL_NCCL_ALIAS(ncclDevCommDestroy);

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t /*comm*/, ncclTeam_t /*team*/,
                                             int /*barriers*/, ncclGinBarrierHandle_t* /*handle*/,
                                             ncclDevResourceRequirements_t* /*needs*/) {
  return Enter(__func__, NoDeviceApi);
}
HCCL_NCCL_ALIAS(ncclGinBarrierCreateRequirement);

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t /*team*/, int /*barriers*/,
                                             ncclLsaBarrierHandle_t* /*handle*/,
                                             ncclDevResourceRequirements_t* /*needs*/) {
  return Enter(__func__, NoDeviceApi);
}
HCCL_NCCL_ALIAS(ncclLsaBarrierCreateRequirement);

ncclResult_t ncclLLA2ACreateRequirement(int /*blocks*/, int /*slots*/,
                                        ncclLLA2AHandle_t* /*handle*/,
                                        ncclDevResourceRequirements_t* /*needs*/) {
  return Enter(__func__, NoDeviceApi);
}
HCCL_NCCL_ALIAS(ncclLLA2ACreateRequirement);
