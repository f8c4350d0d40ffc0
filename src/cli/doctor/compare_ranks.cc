// Finds what differs between ranks, and reports the minority.
#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/parse.h"
#include "cli/doctor/diagnose.h"
#include "cli/doctor/pairs.h"

namespace hccl::doctor {
namespace {

using absl::StrCat;
using absl::StrFormat;

const std::set<std::string> kMustAgree = {"HCCL_ALGO", "HCCL_REPRODUCIBLE", "HCCL_SPARES"};
// These settings may differ between hosts. The rail checks and the test allreduce show whether they
// are compatible.
const std::set<std::string> kMayDiffer = {"HCCL_SOCKET_IFNAME", "HCCL_IB_HCA",  "HCCL_IB_GID_INDEX",
                                          "HCCL_TIER_NICS",     "HCCL_COMM_ID", "HCCL_TRACE",
                                          "HCCL_RECORDER",      "HCCL_DEBUG"};

// Gives the same text for "On" and "1", for "10min" and "600s", and for "One_Shot" and "oneshot".
std::string Meaning(const std::string& text) {
  const StatusOr<bool> flag = ParseBool(text);
  const std::string plain = flag.ok() ? StrCat(*flag ? 1 : 0)
                                      : absl::StrReplaceAll(absl::AsciiStrToLower(text),
                                                            {{" ", ""}, {"-", ""}, {"_", ""}});
  const auto duration = ParseDuration(plain);
  return duration.ok() ? StrCat(duration->count(), "ms") : plain;
}

std::string FormatBits(int64_t bytes_per_second) {
  return StrFormat("%g Gb/s", static_cast<double>(bytes_per_second) * 8 / 1e9);
}

// The ranks that have each value.
template <typename Value>
using RanksByValue = std::map<Value, Ranks>;

// Returns the value that most ranks have. In a tie, the highest value wins.
template <typename Value>
Value Commonest(const RanksByValue<Value>& groups) {
  return std::max_element(
             groups.rbegin(), groups.rend(),
             [](const auto& a, const auto& b) { return a.second.size() < b.second.size(); })
      ->first;
}

class Comparison {
 public:
  Comparison(const Observations& observations, FindingSet& found)
      : observations_(observations), ranks_(observations.ranks), found_(found) {}

  void Run() {
    CompareSettings();
    CompareVersions();
    CompareRailCounts();
    CompareRails();
  }

 private:
  // Calls `report(ranks, theirs, usual, others)` for all but the largest group.
  template <typename Value, typename Report>
  void ForMinorities(const RanksByValue<Value>& groups, const Report& report) {
    if (groups.size() < 2) return;
    const Value usual = Commonest(groups);
    for (const auto& [value, ranks] : groups) {
      if (value != usual) report(ranks, value, usual, NameRanks(observations_, groups.at(usual)));
    }
  }

  std::set<std::string> KeysOf(std::map<std::string, std::string> Facts::*field) const {
    std::set<std::string> keys;
    for (const Facts& facts : ranks_) {
      for (const auto& [key, value] : facts.*field) keys.insert(key);
    }
    return keys;
  }

  void CompareSettings() {
    for (const std::string& name : KeysOf(&Facts::settings)) {
      if (kMayDiffer.contains(name)) continue;
      RanksByValue<std::string> groups;
      std::map<std::string, std::string> as_typed;
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        const std::string text = ValueIn(ranks_[rank].settings, name);
        groups[Meaning(text)].push_back(rank);
        as_typed.emplace(Meaning(text), text.empty() ? "not set" : StrCat("\"", text, "\""));
      }
      std::string variable = name;
      for (const Facts& facts : ranks_) {
        if (facts.inherited_from.contains(name)) variable = facts.VariableOf(name);
      }
      ForMinorities(groups, [&](const Ranks& ranks, const std::string& theirs,
                                const std::string& usual, const std::string& others) {
        found_.Add(
            ranks, kMustAgree.contains(name), "setting",
            StrFormat("%s is %s, but %s on %s", variable, as_typed[theirs], as_typed[usual],
                      others),
            "set it alike on all ranks; mpirun passes it to other hosts only with -x " + variable);
      });
    }
  }

  void CompareVersions() {
    for (const std::string& name : KeysOf(&Facts::versions)) {
      RanksByValue<std::string> groups;
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        const std::string version = ValueIn(ranks_[rank].versions, name);
        groups[version.empty() ? "missing" : version].push_back(rank);
      }
      ForMinorities(groups, [&](const Ranks& ranks, const std::string& theirs,
                                const std::string& usual, const std::string& others) {
        found_.Add(ranks, name == "hccl", "version",
                   StrFormat("%s is %s, but %s on %s", name, theirs, usual, others),
                   StrFormat("install the same %s on all hosts", name));
      });
    }
  }

  void CompareRailCounts() {
    RanksByValue<int64_t> ports;
    RanksByValue<int64_t> interfaces;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      ports[ranks_[rank].CountRails(TransportKind::kVerbs)].push_back(rank);
      interfaces[ranks_[rank].CountRails(TransportKind::kTcp)].push_back(rank);
    }
    for (const int rank : ports[0]) {
      if (ranks_[rank].no_rdma.empty() || (ports.size() == 1 && !ranks_[rank].wants_rdma)) continue;
      found_.Add({rank}, kError, "device", "there is no RDMA port: " + ranks_[rank].no_rdma,
                 "load the NIC's driver, install ibverbs-providers and check HCCL_IB_HCA; give a "
                 "container /dev/infiniband");
    }
    ports.erase(0);
    const auto compare = [&](const RanksByValue<int64_t>& groups, const char* what,
                             const char* remedy) {
      ForMinorities(groups, [&](const Ranks& ranks, int64_t theirs, int64_t usual,
                                const std::string& others) {
        found_.Add(ranks, theirs < usual, "device",
                   StrFormat("the number of %s is %d, but %d on %s", what, theirs, usual, others),
                   remedy);
      });
    };
    compare(ports, "RDMA ports", "look for the NIC in lspci and dmesg, and compare HCCL_IB_HCA");
    compare(interfaces, "interfaces", "compare ip link and HCCL_SOCKET_IFNAME between the hosts");
  }

  // Compares each rail with its counterparts on the other ranks.
  void CompareRails() {
    const Facts& fullest = *std::max_element(
        ranks_.begin(), ranks_.end(),
        [](const Facts& a, const Facts& b) { return a.rails.size() < b.rails.size(); });
    std::vector<std::map<int, const Rail*>> groups(fullest.rails.size());
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const std::vector<int> counterparts = Counterparts(fullest, ranks_[rank]);
      for (size_t i = 0; i < counterparts.size(); ++i) {
        if (counterparts[i] < 0 || !ranks_[rank].rails[counterparts[i]].usable()) continue;
        groups[i][rank] = &ranks_[rank].rails[counterparts[i]];
      }
    }
    for (const auto& group : groups) CompareCounterparts(group);
  }

  void CompareCounterparts(const std::map<int, const Rail*>& group) {
    // Calls `report(rank, rail, usual, others)` where `read` gives something other than for most.
    const auto compare = [&](const auto& read, const auto& report) {
      using Value = decltype(read(Rail()));
      RanksByValue<Value> groups;
      for (const auto& [rank, rail] : group) {
        if (const Value value = read(*rail); value != Value()) groups[value].push_back(rank);
      }
      ForMinorities(groups, [&](const Ranks& ranks, const Value& /*theirs*/, const Value& usual,
                                const std::string& others) {
        for (const int rank : ranks) report(rank, *group.at(rank), usual, others);
      });
    };
    compare([](const Rail& rail) { return rail.mtu; },
            [&](int rank, const Rail& rail, int usual, const std::string& others) {
              found_.Add(
                  {rank}, kError, "mtu",
                  StrFormat("%s has an MTU of %d, but it is %d on %s", rail.name, rail.mtu, usual,
                            others),
                  rail.interface.empty()
                      ? "set one MTU in the subnet manager"
                      : StrFormat("use one MTU on all hosts and switches: ip link set %s mtu N",
                                  rail.interface));
            });
    compare([](const Rail& rail) { return rail.speed; },
            [&](int rank, const Rail& rail, int64_t usual, const std::string& others) {
              found_.Add(
                  {rank}, rail.speed < usual, "speed",
                  StrFormat("%s runs at %s, but at %s on %s", rail.name, FormatBits(rail.speed),
                            FormatBits(usual), others),
                  "reseat or replace the slower one's cable, and check its switch port's speed");
            });
    compare([](const Rail& rail) { return rail.firmware; },
            [&](int rank, const Rail& rail, const std::string& usual, const std::string& others) {
              found_.Add({rank}, kWarning, "version",
                         StrFormat("%s has firmware %s, but it is %s on %s", rail.name,
                                   rail.firmware, usual, others),
                         "install the same firmware on all hosts");
            });
    const auto addressing = [](const Rail& rail) -> std::string {
      if (!rail.rdma()) return "";
      if (rail.roce_version == 0) return "InfiniBand";
      // It sorts below the others, so in a tie it is the one that is blamed.
      if (rail.link_local()) return StrFormat("RoCE v%d and a link-local GID", rail.roce_version);
      return StrFormat("RoCE v%d over %s", rail.roce_version,
                       absl::StrContains(rail.address, ":") ? "IPv6" : "IPv4");
    };
    compare(addressing,
            [&](int rank, const Rail& rail, const std::string& usual, const std::string& others) {
              found_.Add({rank}, kError, "gid",
                         StrFormat("%s uses %s, but it is %s on %s", rail.name, addressing(rail),
                                   usual, others),
                         "give all the same kind of address, and unset HCCL_IB_GID_INDEX and "
                         "NCCL_IB_GID_INDEX");
            });
  }

  const Observations& observations_;
  const std::vector<Facts>& ranks_;
  FindingSet& found_;
};

}  // namespace

void CompareRanks(const Observations& observations, FindingSet& found) {
  Comparison(observations, found).Run();
}

}  // namespace hccl::doctor
