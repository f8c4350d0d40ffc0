#include "topology/topology.h"

#include <gtest/gtest.h>

#include "support/ranks.h"
#include "topology/pci_machine.h"
#include "topology/scratch_file.h"
#include "topology/synthetic_machine.h"

namespace hccl {
namespace {

CpuSet Cpus(std::initializer_list<int> numbers) {
  CpuSet cpus;
  for (const int number : numbers) cpus.set(number);
  return cpus;
}

// Numbered as firmware often does: packages alternate, and second threads come last.
// Package 0 has the cores {0, 4} and {2, 6}, and package 1 has {1, 5} and {3, 7}.
Machine TwoPackages() {
  return test::SyntheticMachine(
      "package:2 l3:1(size=8388608) core:2 pu:2(indexes=0,4,2,6,1,5,3,7)");
}

TEST(Machine, ReadsItsLastCache) {
  EXPECT_EQ(TwoPackages().LastCacheBytes(), 8 << 20);
  EXPECT_EQ(test::SyntheticMachine("core:2 pu:1").LastCacheBytes(), 0);
}

TEST(Machine, GroupsOnlyTheGivenCpusWhetherItKnowsThemOrNot) {
  EXPECT_EQ(TwoPackages().CoresOf({1, 2, 6, 9}), (std::vector<std::vector<int>>{{2, 6}, {1}, {9}}));
}

TEST(Machine, DoesWithoutAFileThatHwlocCannotRead) {
  const test::ScratchFile file(R"(<?xml version="1.0" encoding="UTF-8"?>
<topology version="99.0"><object type="Machine"/></topology>)");
  setenv("HWLOC_XMLFILE", file.path().c_str(), 1);
  testing::internal::CaptureStderr();
  const StatusOr<Machine> machine = Machine::WithDevices();
  const std::string log = testing::internal::GetCapturedStderr();
  unsetenv("HWLOC_XMLFILE");
  ASSERT_TRUE(machine.ok()) << machine.status();
  EXPECT_NE(log.find("HWLOC_XMLFILE=" + file.path()), std::string::npos) << log;
  EXPECT_EQ(machine->EngineCpus(Cpus({1, 3}), true, 0, 1), Cpus({1, 3}));
}

TEST(Machine, MeasuresHowFarANicIs) {
  const auto sets = [](int cpus, int nodes) {
    return absl::StrFormat(
        R"(cpuset="%#x" complete_cpuset="%#x" nodeset="%#x" complete_nodeset="%#x")", cpus, cpus,
        nodes, nodes);
  };
  const auto nic = [](const char* name) {
    return absl::StrFormat(R"(<object type="OSDev" name="%s" osdev_type="3"/>)", name);
  };
  const auto node = [&](int index, const char* name) {
    return absl::StrFormat(
        R"(<object type="Group" %1$s><object type="NUMANode" os_index="%2$d" %1$s/>
                              <object type="PU" os_index="%2$d" %1$s/>%3$s</object>)",
        sets(1 << index, 1 << index), index, nic(name));
  };
  const test::ScratchFile file(absl::StrFormat(
      R"(<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0"><object type="Machine" %s><object type="Package" %s>%s%s</object>
<object type="Package" %s>%s%s</object>%s</object></topology>)",
      sets(15, 15), sets(3, 3), node(0, "a"), node(1, "b"), sets(12, 12), node(2, "c"),
      node(3, "d"), nic("virtual")));
  setenv("HWLOC_XMLFILE", file.path().c_str(), 1);
  const Machine machine = Machine::WithDevices().value();
  unsetenv("HWLOC_XMLFILE");
  const auto distances = [&](const CpuSet& cpus) {
    std::vector<int> each;
    for (const char* name : {"a", "b", "c", "d", "virtual", "absent"}) {
      each.push_back(machine.DistanceTo(name, cpus));
    }
    return each;
  };
  EXPECT_EQ(distances(Cpus({1})), (std::vector{1, 0, 2, 2, -1, -1}));
  EXPECT_EQ(distances(Cpus({0, 3})), (std::vector{0, 1, 1, 0, -1, -1}));
}

std::vector<int> DistancesFrom(const char* gpu, const CpuSet& cpus, int allowed_cpus = 7) {
  const test::ScratchFile file(test::PciMachineXml(allowed_cpus));
  setenv("HWLOC_XMLFILE", file.path().c_str(), 1);
  const Machine machine = Machine::WithDevices().value();
  unsetenv("HWLOC_XMLFILE");
  std::vector<int> distances;
  for (const char* nic :
       {"switch", "switches", "bridge", "node", "package", "beyond", "nowhere", "virtual"}) {
    distances.push_back(machine.DistanceTo(nic, cpus, gpu));
  }
  return distances;
}

TEST(Machine, MeasuresFromAGpuWhereverTheRankRuns) {
  const std::vector from_first = {0, 1, 2, 3, 4, 5, 3, -1};
  EXPECT_EQ(DistancesFrom("0000:01:00.0", Cpus({0, 1, 2})), from_first);
  EXPECT_EQ(DistancesFrom("0000:01:00.0", Cpus({2}), /*allowed_cpus=*/4), from_first);
  EXPECT_EQ(DistancesFrom("0000:02:00.0", Cpus({0})), (std::vector{5, 5, 5, 5, 5, 3, 3, -1}));
}

TEST(Machine, MeasuresFromTheCpusIfTheGpusPlaceIsUnknown) {
  EXPECT_EQ(DistancesFrom("0000:03:00.0", Cpus({1})), (std::vector{4, 4, 4, 4, 3, 5, 3, -1}));
  for (const char* gpu : {"", "0000:EE:00.0", "no address"}) {
    EXPECT_EQ(DistancesFrom(gpu, Cpus({1})), (std::vector{1, 1, 1, 1, 0, 2, -1, -1})) << gpu;
  }
}

TEST(Machine, ReadsTheLargestCacheThatACoreHasToItself) {
  const auto bytes = [](const char* description) {
    return test::SyntheticMachine(description).AffinityOf(Cpus({1})).core_cache_bytes;
  };
  EXPECT_EQ(bytes("l3:1(size=8388608) l2:2(size=524288) l1d:1(size=32768) core:1 pu:2"), 512 << 10);
  EXPECT_EQ(bytes("l2:1(size=2097152) l1d:4(size=32768) core:1 pu:1"), 32 << 10);
  EXPECT_EQ(bytes("core:2 pu:1"), 0);
}

CpuSet Range(int first, int count) { return ~(~CpuSet() << count) << first; }

// Core i has the CPUs 2i and 2i + 1. A cache has 4 cores, and a package 8.
Machine SixteenCores() { return test::SyntheticMachine("package:2 l3:2 core:4 pu:2"); }

TEST(Machine, GivesEachEngineACoreAndTheNearestFirst) {
  const Machine machine = SixteenCores();
  const CpuSet mine = Range(12, 20);
  int index = 0;
  for (const int core : {11, 10, 9, 15, 14, 13, 12, 7, 6}) {
    EXPECT_EQ(machine.EngineCpus(mine, /*to_itself=*/true, index++, /*near=*/19),
              Range(2 * core, 2));
  }
  EXPECT_EQ(machine.EngineCpus(mine, true, index, 19), mine);
  EXPECT_EQ(machine.EngineCpus(Cpus({0, 2}), true, 0, 0), Cpus({2}));
  EXPECT_EQ(machine.EngineCpus(Cpus({5}), true, 0, 5), Cpus({5}));
}

TEST(Machine, KeepsEnginesOnSharedCpusInTheCallersPackage) {
  const Machine machine = TwoPackages();
  const CpuSet mine = Cpus({0, 1, 2, 3});
  EXPECT_EQ(machine.EngineCpus(mine, /*to_itself=*/false, 0, /*near=*/3), Cpus({1, 3}));
  EXPECT_EQ(machine.EngineCpus(mine, false, 1, 3), mine);
  for (const int unknown : {-1, 7, 5000})
    EXPECT_EQ(machine.EngineCpus(mine, false, 0, unknown), mine);
}

// The spare cores of ranks with these masks, on one host.
std::vector<int> Spare(const std::vector<CpuSet>& masks, int job_ranks_on_host = 0,
                       int parent_cores = 16, int quota = 0) {
  const Machine machine = SixteenCores();
  std::vector<Location> locations;
  for (const CpuSet& mask : masks) {
    locations.push_back({1, machine.AffinityOf(mask)});
    locations.back().affinity.cpu_quota = quota;
    locations.back().affinity.parent_cores = parent_cores;
    locations.back().job_ranks_on_host = job_ranks_on_host;
  }
  const Topology topology(locations);
  std::vector<int> spare(masks.size());
  for (int rank = 0; rank < std::ssize(masks); ++rank) spare[rank] = topology.SpareCores(rank);
  return spare;
}

TEST(SpareCores, AreWholeCoresOfOnePackage) {
  EXPECT_EQ(Spare({Range(0, 2), Range(2, 6), Range(16, 16)}), (std::vector{0, 2, 7}));
  EXPECT_EQ(Spare({Range(0, 32)}), std::vector{7});
  EXPECT_EQ(Spare({Range(10, 22)}), std::vector{2});
  EXPECT_EQ(Spare({CpuSet()}), std::vector{0});
}

TEST(SpareCores, AreDividedAmongRanksThatOverlap) {
  EXPECT_EQ(Spare({Range(0, 32), Range(0, 32)}), (std::vector{3, 3}));
  EXPECT_EQ(Spare({Range(0, 16), Range(0, 16), Range(16, 16)}), (std::vector{3, 3, 7}));
  EXPECT_EQ(Spare({Cpus({0, 2, 4, 6}), Cpus({1, 3, 5, 7})}), (std::vector{1, 1}));
  EXPECT_EQ(Spare(std::vector(3, Range(0, 4))), (std::vector{0, 0, 0}));
}

TEST(SpareCores, StayWithinTheQuota) {
  EXPECT_EQ(Spare({Range(0, 16), Range(16, 16)}, 0, 16, /*quota=*/5), (std::vector{1, 1}));
  EXPECT_EQ(Spare({Range(0, 8)}, /*job_ranks_on_host=*/4, 16, /*quota=*/8), std::vector{1});
}

TEST(SpareCores, LeaveRoomForTheThreadsThatOpenMpIsToldOf) {
  for (const auto& [threads, spare] : std::vector<std::pair<const char*, int>>{
           {"", 7}, {"1", 7}, {" 6 ", 2}, {"3,2", 5}, {"15", 0}, {"0", 7}, {"many", 7}}) {
    const test::ScopedEnvironment environment(test::Variables{{"OMP_NUM_THREADS", threads}});
    Location location = LocalLocation(1).value();
    location.affinity = SixteenCores().AffinityOf(Range(0, 16));
    EXPECT_EQ(Topology({location}).SpareCores(0), spare) << threads;
  }
}

TEST(SpareCores, AreNoneForRanksThatAreThreadsOfOneProcess) {
  std::vector locations(3, LocalLocation(1).value());
  for (Location& each : locations) {
    each.affinity = SixteenCores().AffinityOf(Range(0, 16));
    each.compute_threads = 1;
  }
  ++locations[2].process;
  const Topology topology(locations);
  EXPECT_EQ(topology.SpareCores(0), 0);
  EXPECT_EQ(topology.SpareCores(1), 0);
  EXPECT_EQ(topology.SpareCores(2), 1);
}

TEST(SpareCores, LeaveRoomForTheRestOfTheJob) {
  // Four ranks are unbound, bound to packages, and bound to four cores each.
  EXPECT_EQ(Spare({Range(0, 32)}, 4), std::vector{1});
  EXPECT_EQ(Spare({Range(0, 16)}, 4), std::vector{3});
  EXPECT_EQ(Spare({Range(0, 8)}, 4), std::vector{3});
  // The launcher itself has only those four cores.
  EXPECT_EQ(Spare({Range(0, 8)}, 4, /*parent_cores=*/4), std::vector{0});
  // Another rank shows that they are not divided.
  EXPECT_EQ(Spare({Range(0, 8), Range(0, 8)}, 4), (std::vector{0, 0}));
}

TEST(Topology, CountsTheRanksOfOneHostThatAreBoundInsideACache) {
  const auto in = [](uint64_t host, int16_t cache) { return Location{host, {.cache = cache}}; };
  const Topology topology({in(1, 0), in(1, 0), in(1, 1), in(2, 0), in(1, -1), in(1, -1)});
  EXPECT_EQ(topology.RanksInCacheOf(0), 2);
  for (const int rank : {2, 3, 4}) EXPECT_EQ(topology.RanksInCacheOf(rank), 1) << rank;
}

TEST(Topology, OrdersRanksByHostAndThenByPackage) {
  const Machine machine = TwoPackages();
  const auto on = [&](uint64_t host, int cpu) {
    return Location{host, machine.AffinityOf(Cpus({cpu}))};
  };
  const Topology topology({on(9, 0), on(5, 3), on(9, 1), on(5, 3), on(9, 2), on(9, 4)});
  EXPECT_EQ(topology.order(), (std::vector{0, 5, 4, 2, 1, 3}));
  EXPECT_FALSE(topology.one_host());
  EXPECT_TRUE(topology.SameHost(1, 3));
  EXPECT_FALSE(topology.SameHost(0, 1));
  EXPECT_TRUE(topology.HasCpusToItself(2));
  EXPECT_FALSE(topology.HasCpusToItself(0));  // Rank 5 has the other thread of its core.
  EXPECT_FALSE(topology.HasCpusToItself(1));
  EXPECT_TRUE(topology.HasCpusFor(0, 1));
  EXPECT_TRUE(topology.crowded());
}

TEST(Topology, CountsTheUnionOfAHostsCpusUpToItsQuota) {
  const Topology pinned({{1, {Cpus({0, 1})}}, {1, {Cpus({2, 3})}}});
  EXPECT_TRUE(pinned.one_host());
  EXPECT_TRUE(pinned.HasCpusFor(0, 2));
  EXPECT_FALSE(pinned.HasCpusFor(0, 3));
  EXPECT_FALSE(pinned.crowded());

  const Location limited = {1, {.cpus = Cpus({0, 1, 2, 3}), .cpu_quota = 1}};
  EXPECT_TRUE(Topology({limited, limited}).crowded());
}

}  // namespace
}  // namespace hccl
