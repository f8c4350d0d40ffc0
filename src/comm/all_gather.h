// A blocking allgather of one plain value, for the library's own set-up.
#pragma once

#include <vector>

#include "comm/communicator.h"
#include "scheduler/stream.h"

namespace hccl {

template <typename T>
StatusOr<std::vector<T>> AllGather(Communicator& communicator, const T& mine) {
  std::vector<T> all(communicator.ranks());
  StreamRequest request = {.submitter = &communicator.submitter()};
  Collective call = {.count = sizeof(T), .kind = Kind::kAllGather, .type = DataType::kUint8};
  HCCL_RETURN_IF_ERROR(communicator.FillCall(call, &mine, all.data(), request.launch));
  HCCL_RETURN_IF_ERROR(communicator.FindPlan(request.launch));
  HCCL_RETURN_IF_ERROR(Stream().RunBlocking(request));
  return all;
}

}  // namespace hccl
