#include "control/job_hosts.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace hccl {
namespace {

constexpr char kMpirunUri[] = "OMPI_MCA_orte_hnp_uri";

std::string SlurmHostAtEnd(absl::string_view list, bool last) {
  std::string host;
  while (!list.empty()) {
    if (absl::ConsumePrefix(&list, ",")) {
      if (!last) break;
      host.clear();
    } else if (absl::ConsumePrefix(&list, "[")) {
      const absl::string_view inside = list.substr(0, list.find(']'));
      const std::vector<std::string> numbers = absl::StrSplit(inside, absl::ByAnyChar(",-"));
      host += last ? numbers.back() : numbers.front();
      list.remove_prefix(std::min(inside.size() + 1, list.size()));
    } else {
      host += list[0];
      list.remove_prefix(1);
    }
  }
  return host;
}

void AppendAddressesOf(const std::string& host, int family, std::vector<Address>& all) {
  const StatusOr<std::vector<Address>> found = Address::OfHost(host, family);
  if (found.ok()) all.insert(all.end(), found->begin(), found->end());
}

}  // namespace

std::string FirstSlurmHost(absl::string_view list) { return SlurmHostAtEnd(list, false); }
std::string LastSlurmHost(absl::string_view list) { return SlurmHostAtEnd(list, true); }

// Slurm's library has no stable ABI, so its command is asked.
std::optional<std::string> AddressOfSlurmNode(const std::string& node) {
  const auto harmless = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_.", c);
  };
  if (!EnvironmentValue("SLURM_JOB_ID") || !std::ranges::all_of(node, harmless))
    return std::nullopt;
  // The name has no character that a shell would act on.
  FILE* command = popen(("scontrol show node -- " + node + " 2>/dev/null").c_str(), "re");
  if (command == nullptr) return std::nullopt;
  std::array<char, 4096> text{};
  const size_t length = std::fread(text.data(), 1, text.size(), command);
  pclose(command);
  for (absl::string_view field :
       absl::StrSplit(absl::string_view(text.data(), length), absl::ByAnyChar(" \n"))) {
    if (absl::ConsumePrefix(&field, "NodeAddr=")) return std::string(field);
  }
  return std::nullopt;
}

// "1828519936.0;tcp://10.0.0.1,172.17.0.1:50281;tcp6://[fd00::1]:50282".
std::vector<Address> AddressesOfMpirun(int family) {
  const std::string uri = EnvironmentValue(kMpirunUri).value_or("");
  std::vector<Address> addresses;
  for (absl::string_view part : absl::StrSplit(uri, ';')) {
    if (!absl::ConsumePrefix(&part, "tcp://") && !absl::ConsumePrefix(&part, "tcp6://")) continue;
    for (const absl::string_view host : absl::StrSplit(part.substr(0, part.rfind(':')),
                                                       absl::ByAnyChar(",[]"), absl::SkipEmpty())) {
      AppendAddressesOf(std::string(host), family, addresses);
    }
  }
  return addresses;
}

// On its own host, mpirun is the daemon. The name of a process comes before its addresses.
bool RunsBesideMpirun() {
  const auto name_in = [](const char* variable) {
    const std::string uri = EnvironmentValue(variable).value_or("");
    return uri.substr(0, uri.find(';'));
  };
  return name_in(kMpirunUri) == name_in("OMPI_MCA_orte_local_daemon_uri");
}

std::vector<Address> AddressesOnJobNetwork(int family) {
  std::vector<std::string> hosts;
  if (const auto master = EnvironmentValue("MASTER_ADDR")) hosts.push_back(*master);
  if (const auto nodes = EnvironmentValue("SLURM_STEP_NODELIST")) {
    hosts.insert(hosts.end(), {FirstSlurmHost(*nodes), LastSlurmHost(*nodes)});
  }
  std::vector<Address> addresses;
  for (const std::string& host : hosts) AppendAddressesOf(host, family, addresses);
  return addresses;
}

}  // namespace hccl
