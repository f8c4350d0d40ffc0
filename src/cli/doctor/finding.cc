#include "cli/doctor/finding.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "topology/name_list.h"

namespace hccl::doctor {

void FindingSet::Add(const Ranks& ranks, bool error, const char* check, const std::string& problem,
                     const std::string& remedy) {
  Ranks& blamed = ranks_of_[{error, check, problem, remedy}];
  blamed.insert(blamed.end(), ranks.begin(), ranks.end());
}

std::vector<Finding> FindingSet::AsFindings(const Observations& observations) const {
  std::vector<Finding> findings;
  for (auto [key, ranks] : ranks_of_) {
    const auto& [error, check, problem, remedy] = key;
    std::sort(ranks.begin(), ranks.end());
    findings.push_back(
        {error, check, ranks, NameRanks(observations, ranks) + ": " + problem, remedy});
  }
  return findings;
}

std::string NameRanks(const Observations& observations, const Ranks& ranks) {
  constexpr size_t kMostHostsNamed = 8;
  if (ranks.size() > 1 && ranks.size() == observations.ranks.size()) return "all ranks";
  std::vector<std::string> hosts;
  std::map<std::string, Ranks> by_host;
  for (const int rank : ranks) {
    const std::string& host = observations.ranks[rank].host;
    if (!by_host.contains(host)) hosts.push_back(host);
    by_host[host].push_back(rank);
  }
  const size_t unnamed = hosts.size() - std::min(hosts.size(), kMostHostsNamed);
  hosts.resize(hosts.size() - unnamed);
  for (std::string& host : hosts) {
    const Ranks& own = by_host[host];
    host = absl::StrFormat("%s (rank%s %s)", host, own.size() > 1 ? "s" : "", AbbreviateRanks(own));
  }
  return absl::StrJoin(hosts, ", ") + (unnamed > 0 ? absl::StrFormat(" and %d more", unnamed) : "");
}

}  // namespace hccl::doctor
