// A blocking allgather of one plain value, for the library's own set-up.
#pragma once

#include <vector>

#include "comm/blocking_call.h"
#include "comm/communicator.h"

namespace hccl {

template <typename T>
StatusOr<std::vector<T>> AllGather(Communicator& communicator, const T& mine) {
  std::vector<T> all(communicator.ranks());
  Launch launch;
  Collective call = {.count = sizeof(T), .kind = Kind::kAllGather, .type = DataType::kUint8};
  HCCL_RETURN_IF_ERROR(communicator.FillLaunch(call, &mine, all.data(), launch));
  HCCL_RETURN_IF_ERROR(RunBlocking(communicator.submitter(), launch));
  return all;
}

}  // namespace hccl
