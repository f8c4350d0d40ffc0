#include "topology/routes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace hccl {
namespace {

std::string NameOfNode(const Grid& grid, int node) {
  std::vector<int> coordinates(grid.axes());
  for (int axis = 0; axis < grid.axes(); ++axis) coordinates[axis] = grid.CoordinateOf(node, axis);
  return absl::StrCat("(", absl::StrJoin(coordinates, ","), ")");
}

int Neighbour(const Grid& grid, int node, int axis, bool backwards) {
  const int extent = grid.extents[axis];
  const int at = grid.CoordinateOf(node, axis);
  return node + ((at + (backwards ? extent - 1 : 1)) % extent - at) * grid.StrideOf(axis);
}

}  // namespace

Routes::Routes(const Fabric& fabric)
    : fabric_(fabric),
      classes_(fabric.grid() ? fabric.grid()->axes() : static_cast<int>(fabric.tiers().size())),
      rates_(Number(fabric.grid() ? fabric.grid()->nodes() : fabric.ranks(), 0, false)) {
  fabric.grid() ? AddGridLinks() : AddTierLinks();
}

Interval Routes::Sharers(int tier, int position) const {
  return fabric_.GroupAround(fabric_.tiers()[tier].per_rank ? -1 : tier - 1, position);
}

int Routes::PlaceOf(int tier, int position) const {
  const Interval sharers = Sharers(tier, position);
  return sharers.begin + (position - sharers.begin) % fabric_.tiers()[tier].link.count;
}

void Routes::AddTierLinks() {
  for (int tier = 0; tier < classes_; ++tier) {
    const LinkSpec& link = fabric_.tiers()[tier].link;
    for (int position = 0; position < fabric_.ranks(); ++position) {
      const int bundles = std::min(link.count, Sharers(tier, position).size);
      for (const bool down : {false, true}) {
        rates_[Number(PlaceOf(tier, position), tier, down)] = link.bandwidth * link.count / bundles;
      }
    }
  }
}

// In a ring of two, both ports lead to the same neighbour, and count as one link of twice the rate.
void Routes::AddGridLinks() {
  const Grid& grid = *fabric_.grid();
  const int64_t rate = fabric_.tiers()[0].link.bandwidth * fabric_.tiers()[0].link.count;
  for (int node = 0; node < grid.nodes(); ++node) {
    for (int axis = 0; axis < classes_; ++axis) {
      const int extent = grid.extents[axis];
      const int at = grid.CoordinateOf(node, axis);
      if (grid.wraps && extent == 2) {
        rates_[Number(node, axis, false)] = 2 * rate;
      } else if (extent > 1) {
        if (grid.wraps || at + 1 < extent) rates_[Number(node, axis, false)] = rate;
        if (grid.wraps || at > 0) rates_[Number(node, axis, true)] = rate;
      }
    }
  }
}

std::string Routes::NameOfClass(int link_class) const {
  return fabric_.grid() ? std::string(1, "xyz"[link_class]) : fabric_.tiers()[link_class].name;
}

int64_t Routes::LatencyOf(int link) const {
  if (fabric_.grid()) return fabric_.tiers()[0].link.latency_ps;
  return (fabric_.tiers()[ClassOf(link)].link.latency_ps + link % 2) / 2;
}

std::string Routes::NameOf(int link) const {
  const int place = link / 2 / classes_;
  const int tier = ClassOf(link);
  const bool backwards = link % 2 == 1;
  if (const std::optional<Grid>& grid = fabric_.grid()) {
    return absl::StrCat(NameOfNode(*grid, place), " -> ",
                        NameOfNode(*grid, Neighbour(*grid, place, tier, backwards)));
  }
  const Tier& spec = fabric_.tiers()[tier];
  std::string inner = fabric_.NameOfGroupAround(spec.per_rank ? -1 : tier - 1, place);
  std::string outer = fabric_.NameOfGroupAround(tier, place);
  if (backwards) std::swap(inner, outer);
  std::string name = absl::StrCat(inner, " -> ", outer);
  if (!spec.per_rank && spec.link.count > 1) {
    absl::StrAppend(&name, ", link ", place - Sharers(tier, place).begin);
  }
  return name;
}

Path Routes::Between(int from, int to) const {
  if (from == to) return {};
  return fabric_.grid() ? ThroughGrid(fabric_.NodeOf(from), fabric_.NodeOf(to))
                        : ThroughTiers(fabric_.PositionOf(from), fabric_.PositionOf(to));
}

Path Routes::ThroughTiers(int from, int to) const {
  int top = 0;
  while (!fabric_.GroupAround(top, from).Has(to)) ++top;
  int first = top;
  while (!fabric_.StartsRoutes(first)) --first;
  Path route;
  for (int tier = first; tier <= top; ++tier) {
    const LinkSpec& link = fabric_.tiers()[tier].link;
    route.links.push_back(Number(PlaceOf(tier, from), tier, false));
    route.latency_ps += link.latency_ps;
    route.message_ps = std::max(route.message_ps, link.message_ps);
  }
  for (int tier = top; tier >= first; --tier) {
    route.links.push_back(Number(PlaceOf(tier, to), tier, true));
  }
  route.is_memory = top == 0 && fabric_.tiers()[0].link.is_memory;
  if (!route.is_memory) return route;
  for (const HostLevel& level : fabric_.host_levels()) {
    if (level.label_of[fabric_.order()[from]] != level.label_of[fabric_.order()[to]]) {
      route.read_cost = level.read_cost;
    }
  }
  return route;
}

// Where both ways are as long, odd coordinates go backwards, which loads the two alike.
Path Routes::ThroughGrid(int from, int to) const {
  const Grid& grid = *fabric_.grid();
  Path route;
  for (int axis = 0; axis < classes_; ++axis) {
    const int extent = grid.extents[axis];
    const int stride = grid.StrideOf(axis);
    int at = from / stride % extent;
    const int goal = to / stride % extent;
    const int ahead = (goal - at + extent) % extent;
    const bool backwards = grid.wraps ? extent > 2 && 2 * ahead + at % 2 > extent : goal < at;
    for (const int line = from - at * stride; at != goal; from = line + at * stride) {
      route.links.push_back(Number(from, axis, backwards));
      at = backwards ? (at == 0 ? extent : at) - 1 : (at + 1 == extent ? 0 : at + 1);
    }
  }
  route.latency_ps = std::ssize(route.links) * fabric_.tiers()[0].link.latency_ps;
  route.message_ps = fabric_.tiers()[0].link.message_ps;
  return route;
}

int64_t Routes::RateOutOf(int tier, int position) const {
  int64_t rate = 0;
  const auto add = [&](int link) { rate = std::min(rate + rates_[link], int64_t{1} << 62); };
  if (fabric_.grid()) {
    const int first = Number(fabric_.NodeOf(fabric_.order()[position]), 0, false);
    for (int link = first; link < first + 2 * classes_; ++link) add(link);
    return rate;
  }
  // Each tier on which routes start begins a separate network. A network counts only if it connects
  // the group to some other rank.
  const Interval group = fabric_.GroupAround(tier, position);
  for (int exit = tier + 1, last = 0; exit < classes_; exit = last + 1) {
    for (last = exit; last + 1 < classes_ && !fabric_.StartsRoutes(last + 1);) ++last;
    if (fabric_.GroupAround(last, position).size == fabric_.GroupAround(exit - 1, position).size) {
      continue;
    }
    // A lone rank may have all of a link that it shares.
    const int first = PlaceOf(exit, group.begin);
    for (int place = first; place < first + group.size; ++place) add(Number(place, exit, false));
  }
  return rate;
}

}  // namespace hccl
