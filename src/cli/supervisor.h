// Starts a job's processes and sees that they all end together.
#pragma once

#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace hccl {

// Forks `ranks` processes, each of which calls `become` with its rank. `become` calls exec, or else
// returns the process's exit status.
//
// The last `spares` of them succeed if they have nothing to do, so one of the others must too.
// Returns 0 if at most `tolerated` fail, and otherwise the status of the next to fail (128 plus the
// number, for a signal). If this process is told to stop, it ends the job and then dies of that
// signal. A rank is killed only if the job fails. No descendant of a rank outlives the job, even if
// this process is killed.
StatusOr<int> Supervise(int ranks, int spares, int tolerated,
                        absl::FunctionRef<int(int rank)> become);

}  // namespace hccl
