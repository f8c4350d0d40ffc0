// Finds the rails that are slow or broken, and the end that is at fault.
#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "cli/doctor/diagnose.h"

namespace hccl::doctor {
namespace {

using absl::StrCat;
using absl::StrFormat;

// Healthy rails differ too, with the load on their hosts and switches.
constexpr double kSlowShare = 0.5;

// `where` starts the remedy.
Finding FindingFor(const Measurement& bad, bool rdma, double floor, const Ranks& ranks,
                   const std::string& subject, const std::string& where) {
  const auto finding = [&](const char* check, const std::string& problem, const char* remedy) {
    return Finding{kError, check, ranks, StrCat(subject, " ", problem), where + remedy};
  };
  switch (bad.outcome) {
    case Measurement::Outcome::kWorks:
      return finding("slow",
                     StrFormat("is slow: %s, where at least %s is due",
                               FormatBandwidth(bad.bandwidth), FormatBandwidth(floor)),
                     rdma ? "check error and pause counters (ethtool -S), PFC and ECN for "
                            "HCCL_IB_TC, the PCIe link (lspci -vv) and the cable"
                          : "check error counters (ip -s link), rate limits (tc qdisc), other "
                            "traffic and the cable");
    case Measurement::Outcome::kUnreachable:
      return finding("broken", "is broken: " + bad.error,
                     rdma ? "check the cable, the VLAN, routes between the GIDs, and that UDP port "
                            "4791 is allowed"
                          : "check the cable, the VLAN, routes and the firewall; HCCL_PORT_RANGE "
                            "keeps to the ports that it allows");
    case Measurement::Outcome::kLosesLargeMessages:
      return finding(
          "mtu", "carries small messages but not large ones: " + bad.error,
          "raise the MTU of the switch ports to the hosts'; ping -M do -s SIZE finds it");
    case Measurement::Outcome::kCorrupts:
      break;
  }
  return finding("corrupt", "delivers wrong bytes",
                 "take it out of service; try HCCL_IB_PCI_RELAXED_ORDERING=0, and test the NIC "
                 "and the host's memory");
}

}  // namespace

// An end that has a good measurement with any peer is healthy. If one end of a bad measurement is
// healthy, the other is at fault. Otherwise the path between them is reported.
std::vector<Finding> CheckMeasurements(const Observations& observations, double min_bandwidth) {
  const auto name = [&](End end) {
    return StrCat(observations.RailAt(end).name, " of ", NameRanks(observations, {end.rank}));
  };
  const std::vector<Measurement>& all = observations.measurements;
  const std::vector<double> floors = SlowBelow(observations, min_bandwidth);
  std::set<End> reachable;
  std::set<End> fast;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i].works()) continue;
    reachable.insert({all[i].a, all[i].b});
    if (all[i].bandwidth >= floors[i]) fast.insert({all[i].a, all[i].b});
  }
  std::vector<Finding> findings;
  std::set<std::pair<End, Measurement::Outcome>> blamed;
  for (size_t i = 0; i < all.size(); ++i) {
    const Measurement& each = all[i];
    if (each.works() && each.bandwidth >= floors[i]) continue;
    const bool rdma = observations.RailAt(each.a).rdma();
    const std::set<End>& healthy = each.works() ? fast : reachable;
    const bool a_healthy = healthy.contains(each.a);
    if (a_healthy == healthy.contains(each.b)) {
      findings.push_back(
          FindingFor(each, rdma, floors[i], {each.a.rank, each.b.rank},
                     StrCat("the path between ", name(each.a), " and ", name(each.b)),
                     a_healthy ? "both work with others, so look at the switches between them: "
                               : "at both ends and between them, "));
    } else if (const End end = a_healthy ? each.b : each.a;
               blamed.emplace(end, each.outcome).second) {
      findings.push_back(FindingFor(each, rdma, floors[i], {end.rank}, name(end), ""));
    }
  }
  return findings;
}

std::vector<double> SlowBelow(const Observations& observations, double min_bandwidth) {
  // Measurements are alike if they have one transport and rated speed, and all leave their hosts or
  // none does.
  const auto kind_of = [&](const Measurement& each) {
    const Rail& rail = observations.RailAt(each.a);
    return std::tuple(
        rail.kind, std::min(rail.speed, observations.RailAt(each.b).speed),
        observations.ranks[each.a.rank].host_key == observations.ranks[each.b.rank].host_key);
  };
  std::map<std::tuple<TransportKind, int64_t, bool>, double> best;
  bool has_rdma = false;
  for (const Measurement& each : observations.measurements) {
    best[kind_of(each)] = std::max(best[kind_of(each)], each.bandwidth);
    has_rdma |= observations.RailAt(each.a).rdma();
  }
  std::vector<double> floors;
  for (const Measurement& each : observations.measurements) {
    // Where there is RDMA, TCP carries only the start-up.
    const bool carries_data = !has_rdma || observations.RailAt(each.a).rdma();
    floors.push_back(min_bandwidth > 0 && carries_data ? min_bandwidth
                                                       : kSlowShare * best[kind_of(each)]);
  }
  return floors;
}

}  // namespace hccl::doctor
