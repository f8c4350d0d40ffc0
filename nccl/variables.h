// The variables that only the drop-in follows. Those of NCCL's are read as NCCL 2.28 reads them.
#pragma once

#include <cstdint>
#include <optional>

namespace hccl::nccl {

// NCCL_DEBUG chooses one of these levels. Each includes the one before.
enum class Verbosity : uint8_t { kNone, kVersion, kErrors };
Verbosity ChosenVerbosity();

// Returns NCCL_COMM_BLOCKING, which overrides a config.
std::optional<bool> ChosenBlocking();
// Returns false if NCCL_LOCAL_REGISTER=0 forbids registering buffers.
bool MayRegisterBuffers();
// Says once that NCCL_COMM_ID is not followed, if it is set.
void WarnOfCommId();

// Returns the timeout for an hcclConfig_t. NCCL waits for ever, and leaves it to the program to
// give up on a late rank. So this is the longest that hccl accepts, unless HCCL_TIMEOUT is set.
int64_t TimeoutMs();
// At exit no program is left to give up, so hccl's own timeout applies.
int64_t TimeoutMsAtExit();

}  // namespace hccl::nccl
