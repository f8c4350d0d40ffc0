// Finds what is wrong in a rank's own settings, limits and rails.
#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/name_filter.h"
#include "base/parse.h"
#include "cli/doctor/diagnose.h"

namespace hccl::doctor {
namespace {

using absl::StrCat;
using absl::StrFormat;

// Below this, not even one communicator's own buffers are sure to fit.
constexpr int64_t kLeastMemlock = 64 << 20;
constexpr int64_t kOwnDescriptors = 32;
constexpr int64_t kSpareDescriptors = 256;
constexpr const char* kGidRemedy =
    "give its interface an IP address, and unset HCCL_IB_GID_INDEX and NCCL_IB_GID_INDEX";

const char* FilterOf(TransportKind kind) {
  return kind == TransportKind::kVerbs ? "HCCL_IB_HCA" : "HCCL_SOCKET_IFNAME";
}

void CheckSettings(const Facts& facts, int rank, FindingSet& found) {
  for (const std::string& message : facts.bad_settings) {
    found.Add({rank}, kError, "setting", message,
              "correct or unset it; hccl info lists the settings");
  }
  for (const std::string& name : facts.unknown_variables) {
    found.Add({rank}, kWarning, "setting", name + " is set, but is no setting of hccl's",
              "check its spelling against hccl info");
  }
}

// A misspelt name leaves its rail out on all hosts alike, so no comparison shows it.
void CheckNames(const std::vector<Facts>& all, TransportKind kind, FindingSet& found) {
  const char* variable = FilterOf(kind);
  std::set<std::string> names;
  if (kind == TransportKind::kTcp) names.insert("lo");
  for (const Facts& facts : all) {
    for (const Rail& rail : facts.rails) {
      if (rail.kind == kind) names.insert(rail.name);
    }
  }
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const std::string text = ValueIn(all[rank].settings, variable);
    absl::string_view filter = absl::StripAsciiWhitespace(text);
    if (absl::StartsWith(filter, "^") || all[rank].CountRails(kind) == 0) continue;
    const char* exact = absl::ConsumePrefix(&filter, "=") ? "=" : "";
    for (const absl::string_view item :
         absl::StrSplit(filter, absl::ByAnyChar(", "), absl::SkipWhitespace())) {
      const auto fits = [&](const std::string& name) {
        const std::pair<std::string, std::string> fields = absl::StrSplit(name, ':');
        int port = 0;
        return kind == TransportKind::kVerbs && absl::SimpleAtoi(fields.second, &port)
                   ? FilterAdmits(StrCat(exact, item), fields.first, port)
                   : FilterAdmits(StrCat(exact, item), name);
      };
      if (std::any_of(names.begin(), names.end(), fits)) continue;
      found.Add({rank}, kWarning, "device",
                StrFormat("%s names %s, which no host has", all[rank].VariableOf(variable), item),
                StrCat("check its spelling against ",
                       kind == TransportKind::kVerbs ? "ibv_devinfo" : "ip link"));
    }
  }
}

void CheckLimits(const std::vector<Facts>& all, int rank, FindingSet& found) {
  const Facts& facts = all[rank];
  const int64_t ports = facts.CountRails(TransportKind::kVerbs);
  if (ports > 0 && facts.memlock != kUnlimited) {
    found.Add({rank}, facts.memlock < kLeastMemlock, "memlock",
              StrCat("the memlock limit is ", FormatBytes(facts.memlock), ", and RDMA pins memory"),
              "ulimit -l unlimited; for Slurm, LimitMEMLOCK=infinity for slurmd and "
              "PropagateResourceLimitsExcept=MEMLOCK; for a container, --ulimit memlock=-1");
  }
  const int64_t sockets = std::max<int64_t>(
      1, ports > 0 ? 0 : facts.CountRails(TransportKind::kTcp) * facts.socket_streams);
  const int64_t needed = kOwnDescriptors + sockets * (std::ssize(all) - 1);
  if (facts.descriptors < needed + kSpareDescriptors) {
    found.Add(
        {rank}, facts.descriptors < needed, "descriptors",
        StrFormat("the limit is %d descriptors, and a communicator that links all ranks takes "
                  "about %d",
                  facts.descriptors, needed),
        StrFormat("ulimit -n %d, or more", std::max<int64_t>(4096, 4 * needed)));
  }
}

// Many hosts have a port that was never cabled. It is an error only if it is wanted by name, or
// works on another host, or leaves none of its kind.
bool IsNeeded(const Rail& rail, const Facts& facts, const std::vector<Facts>& all) {
  if (ValueIn(facts.settings, FilterOf(rail.kind)).starts_with("=") ||
      std::none_of(facts.rails.begin(), facts.rails.end(),
                   [&](const Rail& each) { return each.kind == rail.kind && each.usable(); })) {
    return true;
  }
  return std::any_of(all.begin(), all.end(), [&](const Facts& other) {
    return std::any_of(other.rails.begin(), other.rails.end(),
                       [&](const Rail& each) { return each.name == rail.name && each.usable(); });
  });
}

void CheckRail(const std::vector<Facts>& all, int rank, const Rail& rail, FindingSet& found) {
  const std::string leave_out = all[rank].VariableOf(FilterOf(rail.kind));
  const bool needed = !rail.usable() && IsNeeded(rail, all[rank], all);
  if (!rail.up) {
    found.Add({rank}, needed, "port", rail.name + " is down",
              StrFormat("check its cable and switch port, and %s; or leave it out of %s",
                        rail.interface.empty() ? "that a subnet manager runs"
                                               : StrCat("run ip link set ", rail.interface, " up"),
                        leave_out));
  } else if (absl::StrContains(rail.fault, "GID")) {
    found.Add({rank}, needed, "gid", StrCat(rail.name, " ", rail.fault), kGidRemedy);
  } else if (!rail.fault.empty()) {
    found.Add({rank}, needed, "port", StrCat(rail.name, " ", rail.fault),
              StrCat(rail.rdma() ? "check its driver and access to /dev/infiniband"
                                 : "give it an IP address",
                     "; or leave it out of ", leave_out));
  }
  if (!rail.usable() || rail.roce_version == 0) return;
  if (rail.roce_version == 1) {
    found.Add(
        {rank}, kWarning, "gid", rail.name + " uses a RoCE v1 GID, which no router passes",
        "unset HCCL_IB_GID_INDEX and NCCL_IB_GID_INDEX; the right index differs between ports");
  } else if (rail.link_local()) {
    found.Add({rank}, kWarning, "gid", rail.name + " uses a link-local GID, which no router passes",
              kGidRemedy);
  }
  if (rail.mtu < rail.largest_mtu) {
    found.Add(
        {rank}, kWarning, "mtu",
        StrFormat("%s has an RDMA MTU of %d, but could have %d", rail.name, rail.mtu,
                  rail.largest_mtu),
        StrFormat("ip link set %s mtu 4200, or more, once the switches allow it", rail.interface));
  }
}

}  // namespace

void CheckRanks(const Observations& observations, FindingSet& found) {
  const std::vector<Facts>& all = observations.ranks;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    CheckSettings(all[rank], rank, found);
    CheckLimits(all, rank, found);
    for (const Rail& rail : all[rank].rails) CheckRail(all, rank, rail, found);
  }
  CheckNames(all, TransportKind::kVerbs, found);
  CheckNames(all, TransportKind::kTcp, found);
}

}  // namespace hccl::doctor
