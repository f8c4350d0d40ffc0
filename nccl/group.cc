#include "nccl/group.h"

#include <utility>

#include "base/process.h"

namespace hccl::nccl {

Status Group::Start() {
  if (depth_ == 0) HCCL_RETURN_IF_ERROR(Outcome(hcclGroupStart()));
  ++depth_;
  return OkStatus();
}

Status Group::End() {
  if (depth_ == 0) return Error(hcclInvalidUsage, "there is no ncclGroupStart to end");
  if (--depth_ > 0) return OkStatus();
  Status status = std::exchange(error_, {});
  std::vector<StartUp> start_ups = std::exchange(start_ups_, {});
  status.Update(Outcome(hcclGroupEnd()));
  if (status.ok()) return Launch(std::move(start_ups));
  for (const StartUp& each : start_ups) Withdraw(each);
  return status;
}

Status Group::Add(StartUp start_up) {
  if (!open()) return Launch({std::move(start_up)});
  start_ups_.push_back(std::move(start_up));
  return OkStatus();
}

void Group::Fail(const Status& error) {
  if (!open()) return;
  error_.Update(error);
  // hccl drops a group in which it has refused a call.
  hcclBarrier(nullptr, nullptr);
}

Group& ThisThreadsGroup() { return PerThread<Group>(); }

}  // namespace hccl::nccl

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclGroupStart() {
  return Enter(__func__, [] { return ThisThreadsGroup().Start(); });
}
HCCL_NCCL_ALIAS(ncclGroupStart);

ncclResult_t ncclGroupEnd() {
  return Enter(__func__, [] { return ThisThreadsGroup().End(); });
}
HCCL_NCCL_ALIAS(ncclGroupEnd);
