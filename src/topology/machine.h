// This host's processors, as hwloc sees them.
#pragma once

#include <bitset>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"

struct hwloc_topology;

namespace hccl {

// By the operating system's CPU numbers. CPUs beyond these are ignored.
using CpuSet = std::bitset<1024>;

// Where on its host a rank may run.
struct Affinity {
  CpuSet cpus;
  // The index of the first CPU in hwloc's order, in which neighbours share the most cache.
  int32_t position = 0;
  int32_t cpu_quota = 0;  // The cgroup's limit in whole CPUs, or 0 for none.
  // hwloc's logical index of the object that holds all of the CPUs, or -1 if there is none.
  int16_t package = -1;
  int16_t numa_node = -1;
  int16_t cache = -1;  // The last-level cache.
  // The physical cores that the CPUs are on. Each is named by its first CPU, in `cpus` or not.
  CpuSet cores;
  // The fewest of those cores in one package, among the packages that have some.
  int32_t cores_in_package = 0;
  // The cores that the parent process or this one may run on. A launcher that binds its ranks
  // divides these among them.
  int32_t parent_cores = 0;
  uint32_t core_cache_bytes = 0;  // The largest cache that is private to a core, or 0 if unknown.
};

class Machine {
 public:
  // Loaded once. If hwloc fails, as on an HWLOC_XMLFILE that it cannot read, the machine has no
  // known structure, and a warning says so.
  static const StatusOr<Machine>& Local();

  // These also discover the NICs and GPUs, which takes longer.
  static StatusOr<Machine> WithDevices();
  static const StatusOr<Machine>& LocalWithDevices();

  // Packages, NUMA nodes, shared caches, NICs and GPUs, a line each, indented as they nest.
  std::vector<std::string> Outline() const;

  Affinity AffinityOf(const CpuSet& cpus) const;

  // How far the interface or RDMA device of this name is from `cpus`: 0 in their NUMA node, 1 in
  // their package, and 2 beyond. It is -1 for one that hwloc cannot place.
  //
  // If `gpu` is the PCI address of a device that hwloc knows, the distance is from that instead: 0
  // through one PCI switch, 1 through several, 2 through their host bridge, 3 in its NUMA node, 4
  // in its package, and 5 beyond. `cpus` then stand in only for a NUMA node that is unknown.
  // Unless `by_pci` is set, the first four all count as 3.
  int DistanceTo(const std::string& nic, const CpuSet& cpus, const std::string& gpu = "",
                 bool by_pci = true) const;

  // `cpus` by core, in hwloc's order. One that hwloc does not know counts as a core of its own.
  std::vector<std::vector<int>> CoresOf(const std::vector<int>& cpus) const;

  // The size of one of the outermost caches, or 0 if none is known.
  uint64_t LastCacheBytes() const;

  // The CPUs for engine `index` of a rank whose thread runs on the CPU `near`, always among the
  // rank's own. A rank that has its cores `to_itself` keeps one for that thread, and gives each
  // engine another, the nearest first. Otherwise the system places the engines, inside the package
  // of `near` while that has cores for them.
  CpuSet EngineCpus(const CpuSet& cpus, bool to_itself, int index, int near) const;

 private:
  static StatusOr<Machine> Load(const char* synthetic, bool devices = false);
  static StatusOr<Machine> LoadThisHost(bool devices);

  std::shared_ptr<hwloc_topology> topology_;
};

// The calling thread's affinity on the local machine.
StatusOr<Affinity> LocalAffinity();

// If the system refuses, the thread stays where it may run now.
void BindThisThread(const CpuSet& cpus);

}  // namespace hccl
