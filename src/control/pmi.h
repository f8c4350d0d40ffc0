// The key-value store of a launcher that speaks version 1 of PMI's wire protocol on PMI_FD or at
// PMI_PORT, as Hydra (of MPICH and Intel MPI) and gforker do.
#pragma once

#include <sys/types.h>

#include <optional>

#include "control/key_value_store.h"

namespace hccl {

// The launcher's process that made the socket PMI_FD, or 0 if it is outside this PID namespace.
// It is nothing if there is no such socket. Asking sends nothing to the launcher.
std::optional<pid_t> ProcessBehindPmiFd();

// The process's one connection to the launcher, which it may share with an MPI library. Hydra ends
// the job if a process that has used it ends without saying so, which this does at exit. After that
// no other program can use PMI_FD. So call this only where nothing else finds the ranks.
StatusOr<KeyValueStore*> ConnectToPmi(bool by_port, std::chrono::milliseconds timeout);

}  // namespace hccl
