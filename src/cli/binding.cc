#include "cli/binding.h"

#include <sched.h>

#include <algorithm>

#include "topology/machine.h"

namespace hccl {
namespace {

// The kernel is asked, because hwloc reports all CPUs once it has read a topology from a file.
StatusOr<Cpus> AllowedCpus() {
  constexpr int kMostCpus = 1 << 16;
  std::vector<cpu_set_t> mask(kMostCpus / CPU_SETSIZE);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, mask.data()) != 0) {
    return SystemError("finding this host's cores (--bind none does without)");
  }
  Cpus cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, bytes, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace

StatusOr<std::vector<Cpus>> AssignCpus(Binding binding, int ranks) {
  std::vector<Cpus> assigned(ranks);
  if (binding == Binding::kNone) return assigned;
  HCCL_ASSIGN_OR_RETURN(const Cpus allowed, AllowedCpus());
  HCCL_RETURN_IF_ERROR(Machine::Local().status());
  const std::vector<Cpus> cores = Machine::Local()->CoresOf(allowed);

  const size_t share = binding == Binding::kAuto ? cores.size() / ranks : 1;
  for (size_t i = 0; i < share * ranks; ++i) {
    const Cpus& core = cores[i % cores.size()];
    Cpus& cpus = assigned[i / share];
    cpus.insert(cpus.end(), core.begin(), core.end());
  }
  return assigned;
}

Status BindTo(const Cpus& cpus) {
  if (cpus.empty()) return OkStatus();
  std::vector<cpu_set_t> mask(*std::max_element(cpus.begin(), cpus.end()) / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());
  return sched_setaffinity(0, bytes, mask.data()) == 0 ? OkStatus()
                                                       : SystemError("binding to a core");
}

}  // namespace hccl
