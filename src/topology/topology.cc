#include "topology/topology.h"

#include <algorithm>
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

bool Topology::HasCpusToItself(int rank) const {
  const std::vector<int>& neighbours = hosts_[host_of_[rank]].ranks;
  return std::none_of(neighbours.begin(), neighbours.end(), [&](int other) {
    return other != rank && (AffinityOf(other).cpus & AffinityOf(rank).cpus).any();
  });
}

}  // namespace hccl
