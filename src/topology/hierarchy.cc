#include "topology/hierarchy.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace hccl {
namespace {

// A divisor of `common` for the next level of a tier with `most` members, or 1 if there is none. It
// aims at equal levels: 64 is 8 x 8, and not 16 x 4.
int NextRadix(int common, int most, int widest) {
  const auto levels_for = [&](int radix) {
    int levels = 1;
    for (int64_t reach = radix; reach < most; reach *= radix) ++levels;
    return levels;
  };
  int best = 1;
  for (int radix = 2; radix <= widest; ++radix) {
    if (common % radix != 0) continue;
    if (best == 1 || levels_for(radix) < levels_for(best)) best = radix;
  }
  return best;
}

}  // namespace

Hierarchy::Hierarchy(const std::vector<std::vector<Interval>>& tiers, int widest, int in_host) {
  const int positions = tiers.back()[0].size;
  for (const std::vector<Interval>& groups : tiers) {
    const bool is_in_host = &groups - tiers.data() < in_host;
    std::vector<int> counts;
    int common = 0;
    for (const Interval& group : groups) {
      counts.push_back(GroupOf(levels() - 1, group.end() - 1) - GroupOf(levels() - 1, group.begin) +
                       1);
      common = std::gcd(common, counts.back());
    }
    int most = *std::max_element(counts.begin(), counts.end());
    while (most > widest && !is_in_host) {
      const int radix = NextRadix(common, most, widest);
      if (radix == 1) break;
      AddLevel(std::vector(std::reduce(counts.begin(), counts.end()) / radix, radix), positions);
      for (int& count : counts) count /= radix;
      common /= radix;
      most /= radix;
    }
    if (most > 1) AddLevel(counts, positions);
    if (is_in_host) levels_in_host_ = levels();
  }
}

void Hierarchy::AddLevel(const std::vector<int>& counts, int positions) {
  Level level;
  for (const int count : counts) {
    level.members.push_back({level.members.empty() ? 0 : level.members.back().end(), count});
  }
  for (int position = 0, group = 0; position < positions; ++position) {
    if (!level.members[group].Has(GroupOf(levels() - 1, position))) ++group;
    level.group_of.push_back(group);
  }
  levels_.push_back(std::move(level));
}

Interval Hierarchy::PositionsIn(int level, int group) const {
  int first = group;
  int last = group;
  for (; level >= 0; --level) {
    first = Members(level)[first].begin;
    last = Members(level)[last].end() - 1;
  }
  return {first, last - first + 1};
}

int Hierarchy::MostMembers(int level) const {
  int most = 0;
  for (const Interval& members : Members(level)) most = std::max(most, members.size);
  return most;
}

}  // namespace hccl
