// Finds out which CPUs the ranks have, and binds threads to them.
#pragma once

#include "job.h"

namespace hccl::perf {

// Returns whether any ranks have too few CPUs between them for each to have its own. Every rank
// calls it, and gets the same answer.
bool RanksShareCpus(const Job& job);

// Gives the calling thread of rank 0 one of the CPUs of its host's ranks, and all their other
// threads the rest. Throws if there is only one.
void ReserveCpuForRankZero(const Job& job);

}  // namespace hccl::perf
