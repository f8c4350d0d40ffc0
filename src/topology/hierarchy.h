// Ranks as a tree of groups, in the terms that hierarchical algorithms need.
#pragma once

#include <vector>

namespace hccl {

// Consecutive numbers.
struct Interval {
  int begin = 0;
  int size = 0;

  int end() const { return begin + size; }
  bool Has(int number) const { return number >= begin && number < end(); }
};

// Level 0 joins positions into groups, each further level joins the groups before it, and the last
// has one group. Groups are numbered in order within their level. Level -1 stands for the
// positions.
class Hierarchy {
 public:
  Hierarchy() = default;
  // From the positions of each tier's groups. A tier that joins nothing gets no level. One whose
  // groups have more than `widest` members gets several, as far as they all divide evenly. The
  // first `in_host` tiers are a host and its parts, and are never cut.
  Hierarchy(const std::vector<std::vector<Interval>>& tiers, int widest, int in_host = 0);

  int levels() const { return static_cast<int>(levels_.size()); }
  // How many levels came from the `in_host` tiers.
  int levels_in_host() const { return levels_in_host_; }
  int GroupOf(int level, int position) const {
    return level < 0 ? position : levels_[level].group_of[position];
  }
  // By group: its members, which are groups of the level before.
  const std::vector<Interval>& Members(int level) const { return levels_[level].members; }
  Interval MembersAround(int level, int position) const {
    return Members(level)[GroupOf(level, position)];
  }
  int MostMembers(int level) const;
  Interval PositionsIn(int level, int group) const;

 private:
  struct Level {
    std::vector<Interval> members;
    std::vector<int> group_of;
  };

  void AddLevel(const std::vector<int>& counts, int positions);

  std::vector<Level> levels_;
  int levels_in_host_ = 0;
};

}  // namespace hccl
