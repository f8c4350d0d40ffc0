// Runs calls that have no stream. They start in line if the caller can take the worker, and are
// queued only if they have to wait.
#pragma once

#include <span>

#include "comm/device_stream.h"

namespace hccl {

Status RunBlocking(Submitter& submitter, Launch& launch);
// The calls of a group run side by side. All of them must be for `submitter`.
Status RunBlocking(Submitter& submitter, std::span<StreamRequest> requests);

}  // namespace hccl
