#include "topology/topology.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "topology/description.h"

namespace hccl {

Topology::Topology(const std::vector<Location>& locations)
    : Topology(locations, *Place({}, locations)) {}

Topology::Topology(std::vector<Location> locations, Fabric fabric)
    : locations_(std::move(locations)), fabric_(std::move(fabric)) {
  std::unordered_map<uint64_t, int> index_of;
  for (int rank = 0; rank < std::ssize(locations_); ++rank) {
    const auto [entry, is_new] = index_of.try_emplace(locations_[rank].host, hosts_.size());
    if (is_new) hosts_.emplace_back();
    host_of_.push_back(entry->second);
    hosts_[entry->second].ranks.push_back(rank);
    hosts_[entry->second].cpus |= AffinityOf(rank).cpus;
  }
}

// Threads of one process have the same number, and so do processes that one task has spawned.
int Topology::LocalRankOf(int rank) const {
  const std::vector<int>& neighbours = hosts_[host_of_[rank]].ranks;
  std::set<int> given;
  for (const int each : neighbours) given.insert(locations_[each].job_local_rank);
  if (given.size() == neighbours.size() && !given.contains(-1)) {
    return locations_[rank].job_local_rank;
  }
  return static_cast<int>(std::ranges::count_if(neighbours, [&](int each) { return each < rank; }));
}

bool Topology::HasCpusFor(int rank, int threads) const {
  const Host& host = hosts_[host_of_[rank]];
  const size_t quota = AffinityOf(rank).cpu_quota;
  const size_t needed = host.ranks.size() * threads;
  return needed <= host.cpus.count() && (quota == 0 || needed <= quota);
}

bool Topology::crowded() const {
  return std::any_of(hosts_.begin(), hosts_.end(),
                     [&](const Host& host) { return !HasCpusFor(host.ranks[0], 1); });
}

int Topology::SpareCores(int rank) const {
  const Location& location = locations_[rank];
  const auto is_in_its_process = [&](int other) {
    return other != rank && location.process != 0 && locations_[other].process == location.process;
  };
  if (std::ranges::any_of(hosts_[host_of_[rank]].ranks, is_in_its_process)) return 0;
  const Affinity& affinity = AffinityOf(rank);
  int cores = affinity.cores_in_package / RanksOnCoresOf(rank);
  if (affinity.cpu_quota > 0) cores = std::min(cores, affinity.cpu_quota / RanksOnHostOf(rank));
  return std::max(cores - location.compute_threads, 0);
}

int Topology::RanksInCacheOf(int rank) const {
  const int cache = AffinityOf(rank).cache;
  const auto is_in_it = [&](int other) { return AffinityOf(other).cache == cache; };
  return cache < 0
             ? 1
             : static_cast<int>(std::ranges::count_if(hosts_[host_of_[rank]].ranks, is_in_it));
}

int Topology::RanksOnHostOf(int rank) const {
  return std::max(static_cast<int>(hosts_[host_of_[rank]].ranks.size()),
                  locations_[rank].job_ranks_on_host);
}

int Topology::RanksOnCoresOf(int rank) const {
  const Affinity& mine = AffinityOf(rank);
  const std::vector<int>& members = hosts_[host_of_[rank]].ranks;
  const auto overlapping = static_cast<int>(std::ranges::count_if(members, [&](int other) {
    const Affinity& theirs = AffinityOf(other);
    return other == rank || (theirs.cpus & mine.cpus).any() || (theirs.cores & mine.cores).any();
  }));
  const int on_host = RanksOnHostOf(rank);
  const int absent = on_host - static_cast<int>(members.size());
  // The masks of the absent ranks are unknown. If the others overlap this one, so may all of those.
  if (absent == 0 || overlapping > 1 || mine.parent_cores <= 0) return overlapping + absent;
  // Otherwise the launcher is taken to have spread its ranks evenly over its own cores.
  const int64_t wanted = on_host * static_cast<int64_t>(mine.cores.count());
  return static_cast<int>(
      std::clamp<int64_t>((wanted + mine.parent_cores - 1) / mine.parent_cores, 1, 1 + absent));
}

}  // namespace hccl
