// Binds threads to CPUs, for the measurements of overlap and isolation.
#pragma once

#include "job.h"

namespace hccl::perf {

// Gives the calling thread of rank 0 one of the CPUs of its host's ranks, and all their other
// threads the rest. Throws if there is only one.
void ReserveCpuForRankZero(const Job& job);

}  // namespace hccl::perf
