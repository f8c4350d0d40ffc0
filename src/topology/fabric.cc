#include "topology/fabric.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace hccl {
namespace {

// The most peers that a level of the narrow hierarchy gives a rank, where it can be cut evenly. One
// plan entry can reduce that many operands.
constexpr int kWidestLevel = 16;

Tier OneGroup(const char* name, const LinkSpec& link, size_t ranks) {
  return {{name, link, /*per_rank=*/true}, std::vector<int>(ranks)};
}

// Returns 0 to `ranks` - 1, sorted by their keys.
template <typename Key>
std::vector<int> SortedBy(size_t ranks, const Key& key) {
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) { return key(a) < key(b); });
  return order;
}

}  // namespace

Fabric::Fabric(std::vector<Tier> tiers, std::vector<int> order, std::vector<Locality> localities)
    : tiers_(std::move(tiers)), order_(std::move(order)), localities_(std::move(localities)) {
  tiers_[0].per_rank = true;
  for (const Tier& tier : tiers_) {
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int a, int b) { return tier.label_of[a] < tier.label_of[b]; });
  }
  box_ = Box::Ring(order_);
  Index();
}

Fabric::Fabric(const Grid& grid, const LinkSpec& link, std::vector<int> node_of)
    : tiers_{OneGroup(grid.wraps ? "torus" : "mesh", link, node_of.size())},
      grid_(grid),
      node_of_(std::move(node_of)),
      order_(SortedBy(node_of_.size(), [&](int rank) { return grid.AlongSnake(node_of_[rank]); })) {
  std::optional<Box> box = Box::Within(grid, node_of_);
  box_ = box ? *std::move(box) : Box::Ring(order_);
  Index();
}

Fabric Fabric::Flat(std::span<const int> order, const LinkSpec& link) {
  return {{OneGroup("network", link, order.size())}, {order.begin(), order.end()}};
}

void Fabric::Index() {
  position_of_.resize(order_.size());
  for (int position = 0; position < ranks(); ++position) position_of_[order_[position]] = position;

  // A group also ends wherever one around it does.
  std::vector<bool> starts(order_.size());
  group_around_.resize(tiers_.size());
  for (size_t tier = tiers_.size(); tier-- > 0;) {
    const std::vector<int>& label_of = tiers_[tier].label_of;
    std::vector<Interval>& around = group_around_[tier];
    for (int end = 1; end <= ranks(); ++end) {
      if (end < ranks()) {
        starts[end] = starts[end] || label_of[order_[end]] != label_of[order_[end - 1]];
        if (!starts[end]) continue;
      }
      const int begin = static_cast<int>(around.size());
      around.resize(end, {begin, end - begin});
    }
  }
  std::vector<std::vector<Interval>> groups;
  groups.reserve(tiers_.size());
  for (int tier = 0; tier < std::ssize(tiers_); ++tier) groups.push_back(Groups(tier));
  hierarchy_ = Hierarchy(groups, ranks());
  if (tiers_[0].is_host && !localities_.empty()) {
    host_levels_ = FindHostLevels(localities_, order_, groups[0]);
  }
  const int inside = static_cast<int>(host_levels_.size());
  for (int i = 0; i < inside; ++i) groups.insert(groups.begin() + i, host_levels_[i].groups);
  narrow_hierarchy_ = Hierarchy(groups, kWidestLevel, inside > 0 ? inside + 1 : 0);
}

Fabric Fabric::Part(std::span<const int> ranks) const {
  const auto pick = [&]<typename T>(const std::vector<T>& by_rank) {
    std::vector<T> picked;
    if (by_rank.empty()) return picked;
    picked.reserve(ranks.size());
    for (const int rank : ranks) picked.push_back(by_rank[rank]);
    return picked;
  };
  if (grid_) return {*grid_, tiers_[0].link, pick(node_of_)};
  std::vector<Tier> tiers;
  tiers.reserve(tiers_.size());
  for (const Tier& tier : tiers_) tiers.push_back({tier, pick(tier.label_of), tier.names});
  return {std::move(tiers), SortedBy(ranks.size(), [&](int i) { return PositionOf(ranks[i]); }),
          pick(localities_)};
}

bool Fabric::HasKnownNetwork() const {
  return std::any_of(tiers_.begin(), tiers_.end(), [](const Tier& tier) {
    return !tier.is_host && tier.link.origin != Origin::kUnknown;
  });
}

Interval Fabric::GroupAround(int tier, int position) const {
  return tier < 0 ? Interval{position, 1} : group_around_[tier][position];
}

std::vector<Interval> Fabric::Groups(int tier) const {
  std::vector<Interval> groups;
  for (int position = 0; position < ranks(); position = groups.back().end()) {
    groups.push_back(GroupAround(tier, position));
  }
  return groups;
}

std::string Fabric::NameOfGroupAround(int tier, int position) const {
  if (tier < 0) return absl::StrCat("rank ", order_[position]);
  const Tier& whole = tiers_[tier];
  const int label = whole.label_of[order_[position]];
  if (!whole.names.empty()) return absl::StrCat(whole.name, " ", whole.names[label]);
  return tier + 1 == std::ssize(tiers_) ? whole.name : absl::StrCat(whole.name, " ", label);
}

}  // namespace hccl
