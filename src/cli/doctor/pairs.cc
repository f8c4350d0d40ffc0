#include "cli/doctor/pairs.h"

#include <algorithm>
#include <set>

namespace hccl::doctor {
namespace {

using RankPairs = std::vector<std::pair<int, int>>;

std::vector<RankPairs> RingOf(const std::vector<int>& members) {
  const size_t count = members.size();
  std::vector<RankPairs> turns(3);
  for (size_t i = 0; i + 1 < count; ++i) turns[i % 2].emplace_back(members[i], members[i + 1]);
  if (count > 2) turns[1 + count % 2].emplace_back(members.front(), members.back());
  return turns;
}

// Pairs whose indices have the same sum, modulo the count, share no member and run together.
std::vector<RankPairs> AllPairsOf(const std::vector<int>& members) {
  std::vector<RankPairs> turns(members.size());
  for (size_t j = 1; j < members.size(); ++j) {
    for (size_t i = 0; i < j; ++i) {
      turns[(i + j) % members.size()].emplace_back(members[i], members[j]);
    }
  }
  return turns;
}

}  // namespace

std::vector<int> Counterparts(const Facts& a, const Facts& b) {
  std::vector<int> found(a.rails.size(), -1);
  const auto match = [&](const auto& alike) {
    for (size_t i = 0; i < a.rails.size(); ++i) {
      for (int j = 0; j < std::ssize(b.rails) && found[i] < 0; ++j) {
        if (a.rails[i].kind == b.rails[j].kind && alike(a.rails[i], b.rails[j]) &&
            std::count(found.begin(), found.end(), j) == 0) {
          found[i] = j;
        }
      }
    }
  };
  match([](const Rail& x, const Rail& y) { return x.subnet == y.subnet && x.name == y.name; });
  match([](const Rail& x, const Rail& y) { return x.subnet == y.subnet && !x.subnet.empty(); });
  match([](const Rail& x, const Rail& y) { return x.name == y.name; });
  match([](const Rail& /*x*/, const Rail& /*y*/) { return true; });
  return found;
}

std::vector<int> Representatives(std::span<const Facts> ranks) {
  std::set<std::pair<uint64_t, std::string>> seen;
  std::vector<int> firsts;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    std::string names;
    for (const Rail& rail : ranks[rank].rails) names += rail.name + " ";
    if (seen.emplace(ranks[rank].host_key, names).second) firsts.push_back(rank);
  }
  return firsts;
}

std::vector<Round> PlanRounds(std::span<const Facts> ranks, bool all_pairs) {
  std::vector<int> members = Representatives(ranks);
  // On one host, a rail can still be tried against itself.
  if (members.size() == 1 && ranks.size() > 1) members.push_back(1);
  std::vector<Round> rounds;
  for (const RankPairs& turn : all_pairs ? AllPairsOf(members) : RingOf(members)) {
    const size_t first = rounds.size();
    for (const auto& [a, b] : turn) {
      const std::vector<int> counterparts = Counterparts(ranks[a], ranks[b]);
      size_t next = first;
      for (int rail = 0; rail < std::ssize(counterparts); ++rail) {
        const int other = counterparts[rail];
        if (other < 0 || !ranks[a].rails[rail].usable() || !ranks[b].rails[other].usable())
          continue;
        if (next == rounds.size()) rounds.emplace_back();
        rounds[next++].push_back({.a = {a, rail}, .b = {b, other}});
      }
    }
  }
  return rounds;
}

}  // namespace hccl::doctor
