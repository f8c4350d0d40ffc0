// The code that all entry points share, which turns hccl's errors into NCCL's.
#pragma once

#include <exception>

#include "base/status.h"
#include "nccl/functions.h"

namespace hccl::nccl {

// Returns the result of this thread's last hccl call, with its error message.
Status Outcome(hcclResult_t result);
// Returns the status of a call that continues in the background.
Status InProgress();
Status Required(const void* pointer, const char* name);

// Stores the error message for ncclGetLastError. It also prints the message if that is about a
// peer, or if NCCL_DEBUG asks.
ncclResult_t Report(const char* function, const Status& status);
// If NCCL_DEBUG asks, says once which library this is.
void Announce();

template <typename Body>
Status Guarded(const Body& body) {
  try {
    return body();
  } catch (const std::exception& exception) {
    return MakeError(hcclSystemError, exception.what());
  }
}

// Runs an entry point's body. No exception crosses into C.
template <typename Body>
ncclResult_t Enter(const char* function, const Body& body) noexcept {
  const Status status = Guarded(body);
  return status.ok() ? ncclSuccess : Report(function, status);
}

}  // namespace hccl::nccl
