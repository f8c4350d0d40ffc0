#include "topology/host_levels.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hccl {
namespace {

struct LevelKind {
  const char* name;
  int Locality::*index;
  int read_cost;
  bool serves_many_hosts;
};

// From the outermost in. The costs are assumed: each step away from the reader doubles them. Across
// hosts, each block from the network would wait its turn at every cache, which costs more than it
// saves.
constexpr std::array kLevelKinds = {LevelKind{"package", &Locality::package, 4, true},
                                    LevelKind{"cache", &Locality::cache, 2, false}};

HostLevel Divide(const std::vector<Interval>& outer, const LevelKind& kind,
                 std::span<const Locality> localities, std::span<const int> order) {
  HostLevel level = {kind.name, kind.read_cost, std::vector<int>(order.size(), kUnbound)};
  const auto index_of = [&](int rank) { return localities[rank].*kind.index; };
  for (const Interval& group : outer) {
    if (std::ranges::count(order.subspan(group.begin, group.size), kUnbound, index_of) > 0) {
      level.groups.push_back(group);
      continue;
    }
    for (int position = group.begin; position < group.end(); ++position) {
      const int label = level.label_of[order[position]] = index_of(order[position]);
      if (position == group.begin || label != index_of(order[position - 1])) {
        level.groups.push_back({position, 0});
      }
      ++level.groups.back().size;
    }
  }
  return level;
}

}  // namespace

std::vector<HostLevel> FindHostLevels(std::span<const Locality> localities,
                                      std::span<const int> order,
                                      const std::vector<Interval>& hosts) {
  std::vector<HostLevel> levels;
  for (const LevelKind& kind : kLevelKinds) {
    if (hosts.size() > 1 && !kind.serves_many_hosts) continue;
    const std::vector<Interval>& outer = levels.empty() ? hosts : levels.front().groups;
    HostLevel level = Divide(outer, kind, localities, order);
    if (level.groups.size() > outer.size() && level.groups.size() < order.size()) {
      levels.insert(levels.begin(), std::move(level));
    }
  }
  return levels;
}

}  // namespace hccl
