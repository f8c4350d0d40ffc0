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

// Counts the leading bytes that are equal, within the network part. The last byte of IPv4 and the
// last half of IPv6 number hosts, so equality there means nothing.
int CommonPrefix(const IpAddress& a, const IpAddress& b) {
  const bool ipv4 = a[0] == 0 && a[10] == 0xff && a[11] == 0xff;
  return static_cast<int>(std::mismatch(a.begin(), a.begin() + (ipv4 ? 15 : 8), b.begin()).first -
                          a.begin());
}

// A pair with a lower result is more likely to be wired together.
auto PairingCost(Pair pair, std::span<const Rail> own, std::span<const Rail> peer) {
  const Rail& a = own[pair.own];
  const Rail& b = peer[pair.peer];
  return std::tuple(-CommonPrefix(a.address, b.address), a.name != b.name,
                    std::abs(pair.own - pair.peer));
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
  std::vector<int> distances(nics.size(), -1);
  int least = std::numeric_limits<int>::max();
  for (const int index : choice.nics) {
    if (plan.distance && choice.nics.size() > 1)
      distances[index] = plan.distance(nics[index].device);
    if (distances[index] >= 0) least = std::min(least, distances[index]);
  }
  std::stable_sort(choice.nics.begin(), choice.nics.end(), [&](int a, int b) {
    return std::max(distances[a], least) < std::max(distances[b], least);
  });
  choice.nics.resize(std::min(choice.nics.size(), kMostRails));
  for (const int index : choice.nics) {
    const Nic& nic = nics[index];
    Rail& rail = choice.rails.emplace_back(Rail{.address = nic.address,
                                                .megabits = static_cast<uint32_t>(nic.megabits),
                                                .network = nic.network,
                                                .far = distances[index] > least});
    NameOf(nic).copy(rail.name.data(), rail.name.size() - 1);
  }
  return choice;
}

std::vector<Pair> MatchRails(std::span<const Rail> own, std::span<const Rail> peer) {
  std::vector<Pair> possible = PossiblePairs(own, peer);
  const auto far_ends = [&](Pair pair) { return own[pair.own].far + peer[pair.peer].far; };
  int fewest = std::numeric_limits<int>::max();
  for (const Pair pair : possible) fewest = std::min(fewest, far_ends(pair));
  std::erase_if(possible, [&](Pair pair) { return far_ends(pair) > fewest; });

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
  std::stable_sort(backups.begin(), backups.end(),
                   [&](Pair x, Pair y) { return change(x) < change(y); });
  return backups;
}

}  // namespace hccl::rails
