// The packages and shared caches that divide a host's ranks into groups.
#pragma once

#include <span>
#include <vector>

#include "topology/hierarchy.h"

namespace hccl {

inline constexpr int kUnbound = -1;

// hwloc's indices of the objects that hold all of a rank's CPUs.
struct Locality {
  int package = kUnbound;
  int cache = kUnbound;
};

struct HostLevel {
  const char* name;
  // A byte from another group takes its reader this many times as long as one from its own.
  int read_cost;
  // By rank. It is kUnbound for all ranks of a host, or of a package, if any of them is unbound.
  std::vector<int> label_of;
  std::vector<Interval> groups;  // Of positions.
};

// Returns the levels from the innermost out, without those that keep no ranks apart, or none
// together. `localities` is by rank, and `order` must be hwloc's within each of the `hosts`.
std::vector<HostLevel> FindHostLevels(std::span<const Locality> localities,
                                      std::span<const int> order,
                                      const std::vector<Interval>& hosts);

}  // namespace hccl
