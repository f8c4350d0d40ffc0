// Fits a description to the ranks of a job, or discovers their tiers.
#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/hash_map.h"
#include "topology/description.h"

namespace hccl {
namespace {

using Locations = std::span<const Location>;

template <typename... Args>
Status Misfit(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return Error(hcclInvalidUsage, format, args...);
}

// Gives each rank a label for its key. Labels are numbered in order of first appearance.
template <typename Key>
std::vector<int> Labels(Locations locations, const Key& key) {
  HashMap<uint64_t, int> label_of;
  std::vector<int> labels;
  for (const Location& location : locations) {
    labels.push_back(label_of.try_emplace(key(location), label_of.size()).first->second);
  }
  return labels;
}

Tier Hosts(const TierSpec& spec, Locations locations) {
  Tier tier = {spec, Labels(locations, [](const Location& location) { return location.host; })};
  for (size_t rank = 0; rank < locations.size(); ++rank) {
    if (tier.label_of[rank] == std::ssize(tier.names)) {
      tier.names.emplace_back(locations[rank].host_name.data());
    }
  }
  return tier;
}

// Host by host, and in hwloc's order within a host.
std::vector<int> OrderOnHosts(Locations locations) {
  const std::vector<int> host_of = Hosts({}, locations).label_of;
  std::vector<int> order(locations.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return std::pair(host_of[a], locations[a].affinity.position) <
           std::pair(host_of[b], locations[b].affinity.position);
  });
  return order;
}

Fabric PlaceInTiers(std::vector<Tier> tiers, Locations locations) {
  std::vector<Locality> localities;
  for (const Location& location : locations) {
    localities.push_back({location.affinity.package, location.affinity.cache});
  }
  return {std::move(tiers), OrderOnHosts(locations), std::move(localities)};
}

// Slurm gives no figures. A switch is assumed to have half as many links up as it has hosts below.
int AssumedUplinks(const Tier& members, const Tier& hosts) {
  HashMap<int, HashSet<int>> below;
  size_t most = 0;
  for (size_t rank = 0; rank < hosts.label_of.size(); ++rank) {
    auto& set = below[members.label_of[rank]];
    set.insert(hosts.label_of[rank]);
    most = std::max(most, set.size());
  }
  return std::clamp(static_cast<int>(most / 2), 1, kMaxLinkCount);
}

Fabric Discover(Locations locations) {
  std::vector<Tier> tiers = {Hosts(HostTier(), locations)};
  const auto add = [&](const std::string& name, std::vector<int> labels) {
    const LinkSpec link = {.count = AssumedUplinks(tiers.back(), tiers[0]),
                           .origin = Origin::kUnknown};
    tiers.push_back({{name, link}, std::move(labels)});
  };
  for (int depth = kMaxSwitches - 1; depth >= 0; --depth) {
    const auto key = [&](const Location& location) { return location.switches[depth]; };
    if (std::none_of(locations.begin(), locations.end(), key)) continue;
    add(absl::StrCat("switch", tiers.size()), Labels(locations, key));
  }
  add("network", std::vector<int>(locations.size()));
  return PlaceInTiers(std::move(tiers), locations);
}

// The number by which the description knows each rank.
StatusOr<std::vector<int>> NumbersInDescription(const Description& description,
                                                Locations locations) {
  const int ranks = static_cast<int>(locations.size());
  const int job_ranks = locations[0].job_ranks;
  std::vector<int> numbers;
  HashSet<int> seen;
  for (const Location& location : locations) {
    if (location.job_ranks == job_ranks && location.job_rank < job_ranks &&
        seen.insert(location.job_rank).second) {
      numbers.push_back(location.job_rank);
    }
  }
  const bool from_one_job = std::ssize(numbers) == ranks;
  if (from_one_job && (description.ranks == 0 || description.ranks == job_ranks)) return numbers;
  if (description.ranks != 0 && description.ranks != ranks) {
    return Misfit("it has %d ranks, but the job has %d", description.ranks,
                  from_one_job ? job_ranks : ranks);
  }
  numbers.resize(ranks);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// A host's name matches with or without its domain.
std::optional<int> Find(const GroupByMember& members, absl::string_view member, bool is_host) {
  const std::string name = absl::AsciiStrToLower(member);
  auto found = members.find(name);
  if (is_host && found == members.end()) {
    const size_t dot = name.find('.');
    if (dot != std::string::npos) {
      found = members.find(name.substr(0, dot));
    } else {
      const auto longer = members.lower_bound(name + ".");
      const auto matches = [&](auto at) {
        return at != members.end() && at->first.starts_with(name + ".");
      };
      // A short name that exists in several domains is ambiguous, so it matches nothing.
      if (matches(longer) && !matches(std::next(longer))) found = longer;
    }
  }
  return found == members.end() ? std::nullopt : std::optional(found->second);
}

// Builds the tier that `rule` describes. Its members are the groups of `inner`.
StatusOr<Tier> Apply(const TierRule& rule, const Tier& inner) {
  Tier tier = {rule, {}, rule.names};
  for (size_t rank = 0; rank < inner.label_of.size(); ++rank) {
    const int member = inner.label_of[rank];
    if (rule.group_of.empty()) {
      tier.label_of.push_back(rule.size > 0 ? member / rule.size : 0);
      continue;
    }
    const std::string name = inner.names.empty() ? absl::StrCat(member) : inner.names[member];
    const std::optional<int> group = Find(rule.group_of, name, inner.is_host);
    if (!group) {
      return Misfit("rank %d is in %s \"%s\", which is not listed under \"%s\"", rank, inner.name,
                    name, rule.name);
    }
    tier.label_of.push_back(*group);
  }
  return tier;
}

StatusOr<Fabric> PlaceInGrid(const Description& description, const Tier& members) {
  TierRule rule = description.tiers[0];
  rule.size = 1;
  HCCL_ASSIGN_OR_RETURN(Tier nodes, Apply(rule, members));
  std::vector<int> rank_at(description.grid->nodes(), -1);
  for (int rank = 0; rank < std::ssize(nodes.label_of); ++rank) {
    const int other = std::exchange(rank_at[nodes.label_of[rank]], rank);
    if (other >= 0) {
      return Misfit("rank %d and rank %d are both on host \"%s\", but a node of a %s has one rank",
                    other, rank, members.names[members.label_of[rank]], rule.name);
    }
  }
  return Fabric(*description.grid, rule.link, std::move(nodes.label_of));
}

StatusOr<Fabric> Fit(const Description& description, Locations locations) {
  Tier ranks = {{"number"}};
  HCCL_ASSIGN_OR_RETURN(ranks.label_of, NumbersInDescription(description, locations));
  if (description.grid) {
    return PlaceInGrid(description, description.names_hosts ? Hosts(HostTier(), locations) : ranks);
  }
  std::vector<Tier> tiers;
  for (const TierRule& rule : description.tiers) {
    HCCL_ASSIGN_OR_RETURN(Tier tier, rule.is_host
                                         ? Hosts(rule, locations)
                                         : Apply(rule, tiers.empty() ? ranks : tiers.back()));
    tiers.push_back(std::move(tier));
  }
  const std::vector<int>& last = tiers.back().label_of;
  const auto apart = std::find_if(last.begin(), last.end(), [&](int of) { return of != last[0]; });
  if (apart != last.end()) {
    return Misfit(
        "nothing joins rank 0 to rank %d, which is in another \"%s\"; add a tier around it",
        apart - last.begin(), tiers.back().name);
  }
  return PlaceInTiers(std::move(tiers), locations);
}

// Returns the hosts that the description names, in the order of their groups.
std::vector<std::string> NamedHosts(const Description& description) {
  const std::vector<TierRule>& tiers = description.tiers;
  const bool in_tiers = tiers.size() > 1 && tiers[0].is_host;
  if (!in_tiers && !description.names_hosts) return {};
  const GroupByMember& group_of = tiers[in_tiers ? 1 : 0].group_of;
  std::vector<std::string> hosts;
  for (const auto& [host, group] : group_of) hosts.push_back(host);
  std::stable_sort(hosts.begin(), hosts.end(), [&](const std::string& a, const std::string& b) {
    return std::pair(group_of.at(a), a.size()) < std::pair(group_of.at(b), b.size());
  });
  return hosts;
}

}  // namespace

StatusOr<Fabric> Place(const Description& description, Locations locations) {
  if (description.name.empty()) return Discover(locations);
  StatusOr<Fabric> fabric = Fit(description, locations);
  if (!fabric.ok()) return WithContext(fabric.status(), description.name);
  return fabric;
}

StatusOr<std::vector<Location>> SyntheticLocations(const Description& description, int ranks,
                                                   int ranks_per_host) {
  const std::vector<std::string> hosts = NamedHosts(description);
  const auto named = static_cast<int64_t>(hosts.size());
  if (ranks == 0) ranks = description.ranks != 0 ? description.ranks : description.usual_ranks;
  if (ranks == 0)
    ranks = std::min<int64_t>(named * std::max(ranks_per_host, 1), kMaxDescribedRanks);
  if (ranks == 0) {
    return Error(hcclInvalidArgument, "%s does not say how many ranks there are; give --ranks",
                 description.name);
  }
  if (ranks_per_host == 0) ranks_per_host = named == 0 ? 1 : (ranks - 1) / named + 1;
  if (named != 0 && ranks > named * ranks_per_host) {
    return Error(hcclInvalidArgument, "%s names %d hosts, too few for %d ranks at %d each",
                 description.name, named, ranks, ranks_per_host);
  }
  std::vector<Location> locations(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const int host = rank / ranks_per_host;
    locations[rank].host = host;
    locations[rank].SetHostName(named == 0 ? absl::StrCat(host) : hosts[host]);
  }
  return locations;
}

}  // namespace hccl
