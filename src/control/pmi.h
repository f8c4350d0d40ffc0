// The key-value store of a launcher that speaks version 1 of PMI's wire protocol on PMI_FD or at
// PMI_PORT, as Hydra (of MPICH and Intel MPI) and gforker do.
#pragma once

#include "control/key_value_store.h"

namespace hccl {

// The process's one connection to the launcher, which it may share with an MPI library. Hydra ends
// the job if a process that has used it ends without saying so, which this does at exit. After that
// no other program can use PMI_FD. So call this only where nothing else finds the ranks.
StatusOr<KeyValueStore*> ConnectToPmi(bool by_port, std::chrono::milliseconds timeout);

}  // namespace hccl
