#include "affinity.h"

#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <stdexcept>
#include <vector>

namespace hccl::perf {

namespace {

std::vector<cpu_set_t> CpuMasks(const Comm& comm) {
  cpu_set_t mine = {};
  sched_getaffinity(0, sizeof mine, &mine);
  return AllGatherValue(comm, mine);
}

}  // namespace

// Each rank counts the ranks of its host that are confined to its own CPUs.
bool RanksShareCpus(const Job& job) {
  const std::vector<cpu_set_t> masks = CpuMasks(job.world());
  const int me = job.world().rank();
  int confined = 0;
  for (int rank = 0; rank < job.world().size(); ++rank) {
    cpu_set_t both;
    CPU_OR(&both, &masks[me], &masks[rank]);
    if (job.processes()[rank].host == job.processes()[me].host && CPU_EQUAL(&both, &masks[me])) {
      ++confined;
    }
  }
  return job.Total(confined > CPU_COUNT(&masks[me]) ? 1 : 0) > 0;
}

void ReserveCpuForRankZero(const Job& job) {
  const std::vector<cpu_set_t> masks = CpuMasks(job.comm());
  const auto beside_zero = [&](int rank) {
    return job.processes()[rank].host == job.processes()[0].host;
  };
  cpu_set_t others = masks[0];
  for (int rank = 1; rank < job.ranks(); ++rank) {
    if (beside_zero(rank)) CPU_OR(&others, &others, &masks[rank]);
  }
  if (CPU_COUNT(&others) < 2) {
    throw std::runtime_error("this measure needs two CPUs on the host of rank 0, but has one");
  }
  if (!beside_zero(job.rank())) return;

  int first = 0;
  while (CPU_ISSET(first, &masks[0]) == 0) ++first;
  cpu_set_t reserved;
  CPU_ZERO(&reserved);
  CPU_SET(first, &reserved);
  CPU_CLR(first, &others);
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const pid_t thread = std::stoi(task.path().filename());
    const bool computes = job.rank() == 0 && thread == gettid();
    sched_setaffinity(thread, sizeof others, computes ? &reserved : &others);
  }
}

}  // namespace hccl::perf
