// The network between a communicator's ranks: tiers of switches, or a torus or mesh.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "topology/box.h"
#include "topology/hierarchy.h"
#include "topology/host_levels.h"

namespace hccl {

inline constexpr int kMaxTiers = 12;

// Where the figures of a link come from. Unknown ones are later taken from the transport.
enum class Origin : uint8_t { kUnknown, kDescribed, kMeasured };

struct LinkSpec {
  int64_t bandwidth = 0;   // Bytes a second, each way, on each of `count` links.
  int64_t latency_ps = 0;  // What a tier, or one hop of a torus, adds to a message's way.
  int64_t message_ps = 0;  // What each message over it costs its sender, and its receiver.
  int count = 1;
  Origin origin = Origin::kDescribed;
  // It stands for shared memory: a rank writes on its link up, and its peers read on theirs down.
  bool is_memory = false;
};

// A tier joins its members into groups. The first tier's members are ranks, and each other's are
// the groups of the tier before it.
struct TierSpec {
  std::string name;
  LinkSpec link;
  // Each rank has links of its own to this tier, which bypass the tiers inside. Otherwise each
  // member has, and its ranks reach them through the tier before.
  bool per_rank = false;
  bool is_host = false;  // Its groups are the hosts that were discovered.
};

struct Tier : TierSpec {
  std::vector<int> label_of;       // By rank: the same number for those in a group.
  std::vector<std::string> names;  // By label, or empty.
};

class Fabric {
 public:
  // The last tier must have one group. Within a group of the first, ranks keep their `order`. If
  // that tier is the hosts, `localities` may say where in them each rank is.
  Fabric(std::vector<Tier> tiers, std::vector<int> order, std::vector<Locality> localities = {});
  // It has one tier, which holds the links between neighbours.
  Fabric(const Grid& grid, const LinkSpec& link, std::vector<int> node_of);
  // One switch, with the ranks in this order.
  static Fabric Flat(std::span<const int> order, const LinkSpec& link = {});

  // Returns the fabric of a sub-communicator, whose rank i is ranks[i] here.
  Fabric Part(std::span<const int> ranks) const;

  int ranks() const { return static_cast<int>(order_.size()); }
  // All ranks, ordered so that neighbours are close: group by group, or along a snake through a
  // torus. A rank's position is its index in this order.
  const std::vector<int>& order() const { return order_; }
  int PositionOf(int rank) const { return position_of_[rank]; }

  const std::vector<Tier>& tiers() const { return tiers_; }
  LinkSpec& link(int tier) { return tiers_[tier].link; }
  // Whether any link beyond a host was described or measured.
  bool HasKnownNetwork() const;
  // Whether a route to `tier` starts on its links, and leaves out the tiers inside. Shared memory
  // is no part of the way out of a host.
  bool StartsRoutes(int tier) const { return tiers_[tier].per_rank || tiers_[tier - 1].is_host; }
  // The positions of the group in `tier` that holds `position`. In tier -1, each rank is a group.
  Interval GroupAround(int tier, int position) const;
  // The positions of each group.
  std::vector<Interval> Groups(int tier) const;
  // "rack r7", or "rank 3" in tier -1.
  std::string NameOfGroupAround(int tier, int position) const;
  // The levels inside the hosts, from the innermost out. They are not tiers, and have no links.
  const std::vector<HostLevel>& host_levels() const { return host_levels_; }
  // The tree of groups, without the tiers that add no grouping.
  const Hierarchy& hierarchy() const { return hierarchy_; }
  // The same, with the hosts' levels, and with wide tiers cut into several levels.
  const Hierarchy& narrow_hierarchy() const { return narrow_hierarchy_; }

  const std::optional<Grid>& grid() const { return grid_; }
  int NodeOf(int rank) const { return node_of_[rank]; }
  // The ranks along the grid's axes if they fill a box in it, and otherwise one ring.
  const Box& box() const { return box_; }

 private:
  void Index();

  std::vector<Tier> tiers_;
  std::optional<Grid> grid_;
  std::vector<int> node_of_;
  std::vector<int> order_;
  std::vector<int> position_of_;
  std::vector<Locality> localities_;  // By rank, or empty.
  std::vector<HostLevel> host_levels_;
  std::vector<std::vector<Interval>> group_around_;  // By tier and position.
  Hierarchy hierarchy_;
  Hierarchy narrow_hierarchy_;
  Box box_;
};

}  // namespace hccl
