// The shm provider keeps a file in /dev/shm for each endpoint, which a process that is killed
// leaves behind. So hccl names those files, locks each while it is in use, and removes the others.
#pragma once

#include <string>

#include "base/fd.h"

namespace hccl::ofi {

std::string NewShmAddress();
// The file of the endpoint at `address` is in use for as long as the result is open.
Fd LockShmFile(const std::string& address);
void RemoveAbandonedShmFiles();

}  // namespace hccl::ofi
