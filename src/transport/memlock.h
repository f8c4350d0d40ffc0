// The limit on pinned memory, which is the usual reason why a NIC cannot be given any.
#pragma once

#include "base/status.h"

namespace hccl {

// Returns the limit in bytes, or SIZE_MAX if there is none or the process has CAP_IPC_LOCK.
size_t MemlockLimit();

// Takes the error of a call that pins memory. Where the limit may be the cause, it adds the limit
// and the remedy.
Status WithMemlockAdvice(Status error, int error_number);

}  // namespace hccl
