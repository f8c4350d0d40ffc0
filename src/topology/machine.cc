#include "topology/machine.h"

#include <hwloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/parse.h"
#include "base/printable.h"

namespace hccl {
namespace {

CpuSet ToCpuSet(hwloc_const_bitmap_t bitmap) {
  CpuSet cpus;
  for (int cpu = hwloc_bitmap_first(bitmap); cpu >= 0 && cpu < std::ssize(cpus);
       cpu = hwloc_bitmap_next(bitmap, cpu)) {
    cpus.set(cpu);
  }
  return cpus;
}

// The part of `cpus` in each object of a type, for the objects that have some, in hwloc's order.
std::vector<CpuSet> Shares(hwloc_topology_t topology, hwloc_obj_type_t type, const CpuSet& cpus) {
  std::vector<CpuSet> shares;
  for (hwloc_obj_t object = hwloc_get_obj_by_type(topology, type, 0); object != nullptr;
       object = object->next_cousin) {
    const CpuSet share = ToCpuSet(object->cpuset) & cpus;
    if (share.any()) shares.push_back(share);
  }
  return shares;
}

// The part of `cpus` in the object of a type that holds the CPU `near`, or all if there is none.
CpuSet ShareAround(hwloc_topology_t topology, hwloc_obj_type_t type, const CpuSet& cpus, int near) {
  for (const CpuSet& share : Shares(topology, type, cpus)) {
    if (static_cast<size_t>(near) < share.size() && share[near]) return share;
  }
  return cpus;
}

// The first CPU of each core that has some of `cpus`.
CpuSet FirstCpusOfCores(hwloc_topology_t topology, const CpuSet& cpus) {
  CpuSet firsts;
  for (hwloc_obj_t core = hwloc_get_obj_by_type(topology, HWLOC_OBJ_CORE, 0); core != nullptr;
       core = core->next_cousin) {
    if ((ToCpuSet(core->cpuset) & cpus).any()) firsts.set(hwloc_bitmap_first(core->cpuset));
  }
  return firsts;
}

int32_t FewestCoresInAPackage(hwloc_topology_t topology, const CpuSet& cores) {
  size_t fewest = cores.count();
  for (const CpuSet& share : Shares(topology, HWLOC_OBJ_PACKAGE, cores)) {
    fewest = std::min(fewest, share.count());
  }
  return static_cast<int32_t>(fewest);
}

uint32_t PrivateCacheBytes(hwloc_topology_t topology, hwloc_obj_t cpu) {
  const hwloc_obj* core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
  uint64_t bytes = 0;
  for (const hwloc_obj* above = core;
       above != nullptr && hwloc_bitmap_isequal(above->cpuset, core->cpuset) != 0;
       above = above->parent) {
    if (hwloc_obj_type_is_dcache(above->type) != 0) {
      bytes = std::max<uint64_t>(bytes, above->attr->cache.size);
    }
  }
  return static_cast<uint32_t>(std::min<uint64_t>(bytes, UINT32_MAX));
}

// Returns the mask of a process, or with 0 of the calling thread. It is empty if it cannot be read.
CpuSet MaskOf(pid_t process) {
  cpu_set_t mask;
  const bool known = sched_getaffinity(process, sizeof(mask), &mask) == 0;
  CpuSet cpus;
  for (size_t cpu = 0; known && cpu < cpus.size(); ++cpu) cpus[cpu] = CPU_ISSET(cpu, &mask);
  return cpus;
}

// A container sees its own cgroup at the root of the hierarchy, in version 2 or version 1.
int32_t CpuQuota() {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int32_t>(std::max<int64_t>(quota / period, 1)) : 0;
}

int16_t IndexAround(hwloc_topology_t topology, hwloc_obj_type_t type, const CpuSet& cpus) {
  for (hwloc_obj_t object = hwloc_get_obj_by_type(topology, type, 0); object != nullptr;
       object = object->next_cousin) {
    if ((ToCpuSet(object->cpuset) & cpus) == cpus) {
      return static_cast<int16_t>(object->logical_index);
    }
  }
  return -1;
}

hwloc_obj_t FindNic(hwloc_topology_t topology, const std::string& name) {
  hwloc_obj_t device = hwloc_get_next_osdev(topology, nullptr);
  while (device != nullptr && (device->name == nullptr || name != device->name)) {
    device = hwloc_get_next_osdev(topology, device);
  }
  return device;
}

// It includes the CPUs that the cgroup forbids, since a rank's GPU may be beside only those.
CpuSet AllCpusOf(const hwloc_obj& object) { return ToCpuSet(object.complete_cpuset); }

// The part of the machine that a device is attached to, or null if that is all of it.
hwloc_obj_t LocalityOf(hwloc_topology_t topology, hwloc_obj_t device) {
  hwloc_obj_t place = hwloc_get_non_io_ancestor_obj(topology, device);
  return place->parent != nullptr ? place : nullptr;
}

int CpuDistance(hwloc_topology_t topology, hwloc_obj_t device, const CpuSet& cpus) {
  hwloc_obj_t place = LocalityOf(topology, device);
  if (place == nullptr) return -1;
  if ((AllCpusOf(*place) & cpus).any()) return 0;
  const hwloc_obj* package = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_PACKAGE, place);
  return package != nullptr && (AllCpusOf(*package) & cpus).any() ? 1 : 2;
}

constexpr int kOneSwitch = 0;
constexpr int kSeveralSwitches = 1;
constexpr int kHostBridge = 2;
constexpr int kBeyondHostBridge = 3;

// Gives nothing for PCI devices with no bridge in common. hwloc shows a switch as a bridge for its
// upstream port, with a bridge below it for each downstream port.
std::optional<int> PciDistance(const hwloc_obj* a, const hwloc_obj* b) {
  constexpr int kBridgesInASwitch = 2;
  int above_a = 1;
  for (const hwloc_obj* bridge = a->parent; bridge->type == HWLOC_OBJ_BRIDGE;
       bridge = bridge->parent, ++above_a) {
    int above_b = 0;
    const hwloc_obj* other = b;
    for (; other != nullptr && other != bridge; other = other->parent) ++above_b;
    if (other == nullptr) continue;
    if (bridge->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST) return kHostBridge;
    return std::max(above_a, above_b) <= kBridgesInASwitch ? kOneSwitch : kSeveralSwitches;
  }
  return std::nullopt;
}

// A PCI device shows by its class, since hwloc knows a GPU by name only through its driver.
std::string DeviceTitle(const hwloc_obj& device) {
  const auto& pci = device.attr->pcidev;
  const int family = pci.class_id >> 8;
  const char* kind = family == 0x02 || pci.class_id == 0x0c06 ? "NIC"
                     : family == 0x03                         ? "GPU"
                     : family == 0x12                         ? "accelerator"
                                                              : nullptr;
  if (kind == nullptr) return "";
  std::string title =
      FormatText("%s %04x:%02x:%02x.%x", kind, pci.domain, pci.bus, pci.dev, pci.func);
  for (hwloc_obj_t name = device.io_first_child; name != nullptr; name = name->next_sibling) {
    if (name->name != nullptr) absl::StrAppend(&title, " ", name->name);
  }
  return title;
}

// Empty for what the outline leaves out.
std::string TitleOf(hwloc_topology_t topology, hwloc_obj_t object) {
  const auto cores = [&] {
    return hwloc_get_nbobjs_inside_cpuset_by_type(topology, object->cpuset, HWLOC_OBJ_CORE);
  };
  switch (object->type) {
    case HWLOC_OBJ_PACKAGE:
      return FormatText("package %d: %s", object->logical_index, Counted(cores(), "core"));
    case HWLOC_OBJ_NUMANODE:
      return FormatText("NUMA node %d: %s", object->logical_index,
                        FormatBytes(object->attr->numanode.local_memory));
    case HWLOC_OBJ_L2CACHE:
    case HWLOC_OBJ_L3CACHE:
      if (object->type == HWLOC_OBJ_L2CACHE && cores() < 2) return "";
      return FormatText("L%d cache %d: %s, %s", object->attr->cache.depth, object->logical_index,
                        FormatBytes(object->attr->cache.size), Counted(cores(), "core"));
    case HWLOC_OBJ_PCI_DEVICE:
      return DeviceTitle(*object);
    case HWLOC_OBJ_OS_DEVICE: {
      const hwloc_obj_osdev_type_t type = object->attr->osdev.type;
      const bool nic = type == HWLOC_OBJ_OSDEV_NETWORK || type == HWLOC_OBJ_OSDEV_OPENFABRICS;
      return nic && object->parent->type != HWLOC_OBJ_PCI_DEVICE && object->name != nullptr
                 ? absl::StrCat("NIC ", object->name)
                 : "";
    }
    default:
      return "";
  }
}

void AddToOutline(hwloc_topology_t topology, hwloc_obj_t object, std::string indent,
                  std::vector<std::string>& lines) {
  if (const std::string title = TitleOf(topology, object); !title.empty()) {
    lines.push_back(indent + title);
    indent += "  ";
  }
  for (hwloc_obj_t child :
       {object->memory_first_child, object->first_child, object->io_first_child}) {
    for (; child != nullptr; child = child->next_sibling) {
      AddToOutline(topology, child, indent, lines);
    }
  }
}

}  // namespace

StatusOr<Machine> Machine::Load(const char* synthetic, bool devices) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return SystemError("hwloc cannot start");
  Machine machine;
  machine.topology_ = {topology, hwloc_topology_destroy};
  // The x86 component would move the caller's thread from CPU to CPU, and the flag that forbids
  // this is not in hwloc 2.4. The others would start a GPU's driver or call an X server, and a
  // process that has started CUDA cannot use it in a forked child.
  for (const char* component : {"x86", "cuda", "nvml", "rsmi", "levelzero", "opencl", "gl"}) {
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  if (devices) hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if ((synthetic != nullptr && hwloc_topology_set_synthetic(topology, synthetic) != 0) ||
      hwloc_topology_load(topology) != 0) {
    return SystemError("hwloc cannot read the machine's topology");
  }
  return machine;
}

StatusOr<Machine> Machine::LoadThisHost(bool devices) {
  StatusOr<Machine> machine = Load(nullptr, devices);
  if (machine.ok()) return machine;
  std::string variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("HWLOC_")) absl::StrAppend(&variables, " ", *entry);
  }
  static std::atomic<bool> warned{false};
  if (!warned.exchange(true)) {
    Log(LogLevel::kWarn, "hwloc cannot read the machine's topology%s%s, so placement ignores it",
        variables.empty() ? "" : " with", Printable(variables));
  }
  // A description that the program gives takes precedence over hwloc's variables.
  return Load("pu:1");
}

const StatusOr<Machine>& Machine::Local() {
  static const auto* const local = new StatusOr<Machine>(LoadThisHost(/*devices=*/false));
  return *local;
}

StatusOr<Machine> Machine::WithDevices() { return LoadThisHost(/*devices=*/true); }

const StatusOr<Machine>& Machine::LocalWithDevices() {
  static const auto* const local = new StatusOr<Machine>(WithDevices());
  return *local;
}

int Machine::DistanceTo(const std::string& nic, const CpuSet& cpus, const std::string& gpu,
                        bool by_pci) const {
  hwloc_topology_t topology = topology_.get();
  hwloc_obj_t device = FindNic(topology, nic);
  if (device == nullptr) return -1;
  hwloc_obj_t from = gpu.empty() ? nullptr : hwloc_get_pcidev_by_busidstring(topology, gpu.c_str());
  if (from != nullptr && device->parent->type == HWLOC_OBJ_PCI_DEVICE) {
    if (const std::optional<int> distance = PciDistance(from, device->parent)) {
      return by_pci ? *distance : kBeyondHostBridge;
    }
  }
  const hwloc_obj* around_gpu = from != nullptr ? LocalityOf(topology, from) : nullptr;
  const int distance =
      CpuDistance(topology, device, around_gpu != nullptr ? AllCpusOf(*around_gpu) : cpus);
  if (from == nullptr) return distance;
  // A NIC on the PCI bus is known not to share a bridge with the GPU, even if its node is unknown.
  if (distance < 0 && device->parent->type != HWLOC_OBJ_PCI_DEVICE) return -1;
  return kBeyondHostBridge + std::max(distance, 0);
}

std::vector<std::string> Machine::Outline() const {
  std::vector<std::string> lines;
  AddToOutline(topology_.get(), hwloc_get_root_obj(topology_.get()), "", lines);
  return lines;
}

Affinity Machine::AffinityOf(const CpuSet& cpus) const {
  for (hwloc_obj_t cpu = hwloc_get_obj_by_type(topology_.get(), HWLOC_OBJ_PU, 0); cpu != nullptr;
       cpu = cpu->next_cousin) {
    if (cpu->os_index < cpus.size() && cpus[cpu->os_index]) {
      const CpuSet cores = FirstCpusOfCores(topology_.get(), cpus);
      return {.cpus = cpus,
              .position = static_cast<int32_t>(cpu->logical_index),
              .package = IndexAround(topology_.get(), HWLOC_OBJ_PACKAGE, cpus),
              .numa_node = IndexAround(topology_.get(), HWLOC_OBJ_NUMANODE, cpus),
              .cache = IndexAround(topology_.get(), HWLOC_OBJ_L3CACHE, cpus),
              .cores = cores,
              .cores_in_package = FewestCoresInAPackage(topology_.get(), cores),
              .core_cache_bytes = PrivateCacheBytes(topology_.get(), cpu)};
    }
  }
  return {cpus};
}

std::vector<std::vector<int>> Machine::CoresOf(const std::vector<int>& cpus) const {
  std::set<int> left(cpus.begin(), cpus.end());
  std::vector<std::vector<int>> cores;
  for (hwloc_obj_t core = hwloc_get_obj_by_type(topology_.get(), HWLOC_OBJ_CORE, 0);
       core != nullptr; core = core->next_cousin) {
    std::vector<int> share;
    for (int cpu = hwloc_bitmap_first(core->cpuset); cpu >= 0;
         cpu = hwloc_bitmap_next(core->cpuset, cpu)) {
      if (left.erase(cpu) > 0) share.push_back(cpu);
    }
    if (!share.empty()) cores.push_back(std::move(share));
  }
  for (const int cpu : left) cores.push_back({cpu});
  return cores;
}

uint64_t Machine::LastCacheBytes() const {
  for (const hwloc_obj_type_t level : {HWLOC_OBJ_L3CACHE, HWLOC_OBJ_L2CACHE}) {
    const hwloc_obj* cache = hwloc_get_obj_by_type(topology_.get(), level, 0);
    if (cache != nullptr) return cache->attr->cache.size;
  }
  return 0;
}

CpuSet Machine::EngineCpus(const CpuSet& cpus, bool to_itself, int index, int near) const {
  const auto around = [&](hwloc_obj_type_t type) {
    return ShareAround(topology_.get(), type, cpus, near);
  };
  const CpuSet package = around(HWLOC_OBJ_PACKAGE);
  const CpuSet node = package & around(HWLOC_OBJ_NUMANODE);
  const CpuSet cache = node & around(HWLOC_OBJ_L3CACHE);
  // The order does not depend on which core of the cache the thread is on, since it moves.
  std::vector<CpuSet> cores;
  for (const CpuSet& ring : {cache, node & ~cache, package & ~node, cpus & ~package}) {
    const std::vector<CpuSet> in_ring = Shares(topology_.get(), HWLOC_OBJ_CORE, ring);
    // The first core stays with the application.
    const bool keep_one = ring == cache && !in_ring.empty();
    cores.insert(cores.end(), in_ring.rbegin(), in_ring.rend() - (keep_one ? 1 : 0));
  }
  if (index >= std::ssize(cores)) return cpus;
  if (to_itself) return cores[index];
  return (cores[index] & package).any() ? package : cpus;
}

StatusOr<Affinity> LocalAffinity() {
  const StatusOr<Machine>& machine = Machine::Local();
  if (!machine.ok()) return machine.status();
  Affinity affinity = machine->AffinityOf(MaskOf(0));
  affinity.parent_cores =
      static_cast<int32_t>(machine->AffinityOf(affinity.cpus | MaskOf(getppid())).cores.count());
  affinity.cpu_quota = CpuQuota();
  return affinity;
}

void BindThisThread(const CpuSet& cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    if (cpus[cpu]) CPU_SET(cpu, &mask);
  }
  sched_setaffinity(0, sizeof(mask), &mask);
}

}  // namespace hccl
