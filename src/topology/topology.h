// Where a communicator's ranks sit: in their hosts, and in the network between them.
#pragma once

#include <cstdint>
#include <vector>

#include "topology/fabric.h"
#include "topology/location.h"

namespace hccl {

class Topology {
 public:
  // One location for each rank.
  Topology(std::vector<Location> locations, Fabric fabric);
  // With the fabric that discovery finds.
  explicit Topology(const std::vector<Location>& locations);

  const Fabric& fabric() const { return fabric_; }
  // The ranks group by group, and in hwloc's order within a host.
  const std::vector<int>& order() const { return fabric_.order(); }
  const Location& LocationOf(int rank) const { return locations_[rank]; }
  bool one_host() const { return hosts_.size() == 1; }
  bool SameHost(int a, int b) const { return host_of_[a] == host_of_[b]; }
  const Affinity& AffinityOf(int rank) const { return locations_[rank].affinity; }
  // The place of the rank's process among its job's on its host. It is the rank's place among this
  // communicator's ranks there if the launcher does not say, or gives two of those the same.
  int LocalRankOf(int rank) const;

  // Whether the host of `rank` has a CPU for each of `threads` threads of each of its ranks.
  // It counts the union of their CPUs, since launchers pin each rank to a core of its own.
  bool HasCpusFor(int rank, int threads) const;
  // Whether some host has more ranks than CPUs.
  bool crowded() const;
  // Whether no other rank of the job may run on the cores of `rank`.
  bool HasCpusToItself(int rank) const { return RanksOnCoresOf(rank) == 1; }
  // The physical cores that `rank` can count on besides those of its own threads, which may be
  // none. They are in one package, and remain its own even if all ranks that may run there do.
  // Ranks that are threads of one process have none, since they would all get the same engines.
  int SpareCores(int rank) const;
  // The ranks that are bound inside the same last-level cache as `rank`, or 1 if it is not bound
  // so.
  int RanksInCacheOf(int rank) const;

 private:
  struct Host {
    std::vector<int> ranks;
    CpuSet cpus;
  };

  // These count `rank` itself, and also the job's ranks that are not in this communicator.
  int RanksOnHostOf(int rank) const;
  int RanksOnCoresOf(int rank) const;

  std::vector<Location> locations_;
  std::vector<Host> hosts_;
  std::vector<int> host_of_;
  Fabric fabric_;
};

}  // namespace hccl
