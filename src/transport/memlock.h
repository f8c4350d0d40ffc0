// The limit on pinned memory, which is the usual reason why a NIC cannot be given any.
#pragma once

#include <cstdint>
#include <optional>

#include "base/status.h"

namespace hccl {

// Empty if there is no limit.
std::optional<uint64_t> MemlockLimit();

// Takes the error of a call that pins memory. Where the limit may be the cause, it adds the limit
// and the remedy.
Status WithMemlockAdvice(Status error, int error_number);

}  // namespace hccl
