// What every entry point shares: the way from hccl's errors to NCCL's.
#pragma once

#include <exception>

#include "base/status.h"
#include "nccl/functions.h"

namespace hccl::nccl {

// What a call of hccl's has just given this thread, with its sentence.
Status Outcome(hcclResult_t result);
// For a call that goes on in the background.
Status InProgress();
Status Required(const void* pointer, const char* name);

// Keeps the sentence for ncclGetLastError. It prints it if it is about a peer, or NCCL_DEBUG asks.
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
