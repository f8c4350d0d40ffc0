// Converts the results of the public interface, for the commands that call it.
#pragma once

#include "base/status.h"
#include "hccl/hccl.h"

namespace hccl {

// Returns the calling thread's last error, unless `result` is success.
inline Status StatusOf(hcclResult_t result) {
  return result == hcclSuccess ? OkStatus() : MakeError(result, hcclGetLastError(nullptr));
}

}  // namespace hccl
