#include "transport/rails/rail.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "absl/strings/str_join.h"
#include "base/name_filter.h"

namespace hccl::rails {
namespace {

std::string NameOf(const Nic& nic) {
  return nic.port ? FormatText("%s:%d", nic.device, *nic.port) : nic.device;
}

// The last byte of IPv4 and the last half of IPv6 number hosts.
int NetworkBytes(const IpAddress& address) { return IsIpv4(address) ? 15 : 8; }

// Counts the leading bytes that are equal, within the network part.
int CommonPrefix(const IpAddress& a, const IpAddress& b) {
  return static_cast<int>(std::mismatch(a.begin(), a.begin() + NetworkBytes(a), b.begin()).first -
                          a.begin());
}

// A pair with a lower result is more likely to be wired together.
auto PairingCost(Pair pair, std::span<const Rail> own, std::span<const Rail> peer) {
  const Rail& a = own[pair.own];
  const Rail& b = peer[pair.peer];
  return std::tuple(-CommonPrefix(a.address, b.address), a.name != b.name,
                    std::abs(pair.own - pair.peer));
}

// A pair's slow ends, and then its far ones. Lower is better.
using Grade = std::pair<int, int>;
constexpr Grade kBothNear = {0, 0};
constexpr Grade kOneFar = {0, 1};
constexpr Grade kOneSlow = {1, 0};

Grade GradeOf(const Rail& a, const Rail& b) {
  const auto ends = [&](Standing standing) {
    return static_cast<int>(std::ranges::count(std::array{a.standing, b.standing}, standing));
  };
  return {ends(Standing::kSlow), ends(Standing::kFar)};
}

std::vector<Pair> PossiblePairs(std::span<const Rail> own, std::span<const Rail> peer) {
  std::vector<Pair> pairs;
  for (size_t a = 0; a < own.size(); ++a) {
    for (size_t b = 0; b < peer.size(); ++b) {
      if (own[a].network != peer[b].network) continue;
      pairs.push_back({static_cast<uint8_t>(a), static_cast<uint8_t>(b)});
    }
  }
  std::stable_sort(pairs.begin(), pairs.end(), [&](Pair x, Pair y) {
    return PairingCost(x, own, peer) < PairingCost(y, own, peer);
  });
  return pairs;
}

}  // namespace

StatusOr<Choice> ChooseRails(std::span<const Nic> nics, const RailPlan& plan, int peer) {
  const std::string named = plan.nics_for ? plan.nics_for(peer) : "";
  Choice choice;
  for (size_t i = 0; i < nics.size(); ++i) {
    if (named.empty() ? !nics[i].only_for_tiers
                      : FilterAdmits("=" + named, nics[i].device, nics[i].port)) {
      choice.nics.push_back(static_cast<int>(i));
    }
  }
  if (choice.nics.empty() && !named.empty()) {
    return Error(
        hcclInvalidArgument, "HCCL_TIER_NICS asks for %s, but this rank can use only %s", named,
        absl::StrJoin(nics, ", ", [](std::string* text, const Nic& nic) { *text += NameOf(nic); }));
  }
  const std::vector<int> allowed = choice.nics;
  const auto is_slow = [&](int index) {
    const Nic& nic = nics[index];
    const auto displaces_it = [&](int other) {
      return nics[other].megabits > nic.megabits && nics[other].precedence >= nic.precedence;
    };
    return named.empty() && nic.only_if_fastest && nic.megabits > 0 &&
           std::ranges::any_of(allowed, displaces_it);
  };
  std::vector<int> distances(nics.size(), -1);
  int least = std::numeric_limits<int>::max();
  for (const int index : choice.nics) {
    if (plan.distance && choice.nics.size() > 1)
      distances[index] = plan.distance(nics[index].device);
    if (distances[index] >= 0 && !is_slow(index)) least = std::min(least, distances[index]);
  }
  std::ranges::stable_sort(choice.nics, {}, [&](int index) {
    return std::pair(is_slow(index), std::max(distances[index], least));
  });
  choice.nics.resize(std::min(choice.nics.size(), kMostRails));
  for (const int index : choice.nics) {
    const Nic& nic = nics[index];
    const Standing by_distance = distances[index] > least ? Standing::kFar : Standing::kNear;
    Rail& rail =
        choice.rails.emplace_back(Rail{.address = nic.address,
                                       .megabits = static_cast<uint32_t>(nic.megabits),
                                       .network = nic.network,
                                       .standing = is_slow(index) ? Standing::kSlow : by_distance});
    NameOf(nic).copy(rail.name.data(), rail.name.size() - 1);
  }
  return choice;
}

std::vector<Pair> MatchRails(std::span<const Rail> own, std::span<const Rail> peer) {
  std::vector<Pair> possible = PossiblePairs(own, peer);
  const auto grade = [&](Pair pair) { return GradeOf(own[pair.own], peer[pair.peer]); };
  const auto shares_subnet = [&](Pair pair) {
    const IpAddress& address = own[pair.own].address;
    return CommonPrefix(address, peer[pair.peer].address) == NetworkBytes(address);
  };
  const auto has_on_a_subnet = [&](Grade wanted) {
    return std::ranges::any_of(
        possible, [&](Pair pair) { return grade(pair) == wanted && shares_subnet(pair); });
  };
  // Where each rail is a subnet, the ends' best NICs may have no route to each other.
  const Grade second_best = has_on_a_subnet(kOneFar) ? kOneFar : kOneSlow;
  if (!has_on_a_subnet(kBothNear) && has_on_a_subnet(second_best)) {
    std::erase_if(possible,
                  [&](Pair pair) { return grade(pair) != second_best || !shares_subnet(pair); });
  } else if (!possible.empty()) {
    const Grade best = grade(std::ranges::min(possible, {}, grade));
    std::erase_if(possible, [&](Pair pair) { return grade(pair) != best; });
  }

  std::array<int, kMostRails> own_uses{};
  std::array<int, kMostRails> peer_uses{};
  const auto uses = [&](Pair pair) { return own_uses[pair.own] + peer_uses[pair.peer]; };
  std::vector<Pair> matched;
  while (!possible.empty()) {
    const Pair best = *std::min_element(possible.begin(), possible.end(),
                                        [&](Pair x, Pair y) { return uses(x) < uses(y); });
    matched.push_back(best);
    ++own_uses[best.own];
    ++peer_uses[best.peer];
    std::erase_if(possible,
                  [&](Pair pair) { return own_uses[pair.own] > 0 && peer_uses[pair.peer] > 0; });
  }
  return matched;
}

std::vector<Pair> BackupsFor(Pair pair, std::span<const Rail> own, std::span<const Rail> peer,
                             bool any) {
  std::vector<Pair> backups = PossiblePairs(own, peer);
  // Each pair prefers to keep its local rail. Otherwise two could pick the same and leave one idle.
  const auto change = [&](Pair other) {
    return other.own == pair.own ? 0 : other.peer == pair.peer ? 1 : 2;
  };
  std::erase_if(backups, [&](Pair other) { return other == pair || (!any && change(other) == 2); });
  std::ranges::stable_sort(backups, {}, [&](Pair other) {
    return std::pair(GradeOf(own[other.own], peer[other.peer]).first, change(other));
  });
  // A silent try takes seconds. So a pair that avoids both rails, which works whichever of them has
  // failed, must not wait for all the others.
  const auto disjoint = std::ranges::find(backups, 2, change);
  if (disjoint != backups.end() && disjoint != backups.begin()) {
    std::rotate(backups.begin() + 1, disjoint, disjoint + 1);
  }
  return backups;
}

}  // namespace hccl::rails
