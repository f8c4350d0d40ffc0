#include "cli/doctor/report.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/parse.h"
#include "base/printable.h"
#include "cli/doctor/pairs.h"

namespace hccl::doctor {
namespace {

using Json = nlohmann::ordered_json;

// Raise it when a field is removed or changes its meaning.
constexpr int kReportVersion = 1;
constexpr std::array kOutcomeNames = {"works", "unreachable", "loses large messages", "corrupts"};

const char* NameOf(Measurement::Outcome outcome) {
  return kOutcomeNames[static_cast<size_t>(outcome)];
}

std::string DescribeRail(const Rail& rail) {
  if (!rail.usable()) return rail.up ? rail.fault : "is down";
  std::string text = !rail.rdma() ? rail.address
                     : rail.roce_version == 0
                         ? "InfiniBand"
                         : absl::StrFormat("RoCE v%d on %s, GID %d (%s)", rail.roce_version,
                                           rail.interface, rail.gid_index, rail.address);
  absl::StrAppend(&text, ", MTU ", rail.mtu);
  if (rail.speed > 0) absl::StrAppend(&text, ", ", static_cast<double>(rail.speed) * 8e-9, " Gb/s");
  return text;
}

Json RankAsJson(const Facts& facts) {
  const auto limit = [](int64_t value) { return value == kUnlimited ? Json() : Json(value); };
  Json rails = Json::array();
  for (const Rail& rail : facts.rails) {
    rails.push_back({{"name", rail.name},
                     {"transport", Name(rail.kind)},
                     {"usable", rail.usable()},
                     {"interface", rail.interface},
                     {"address", rail.address},
                     {"gid_index", rail.gid_index},
                     {"mtu", rail.mtu},
                     {"bytes_per_second", rail.speed},
                     {"firmware", rail.firmware}});
  }
  return {{"host", facts.host},
          {"memlock", limit(facts.memlock)},
          {"descriptors", limit(facts.descriptors)},
          {"versions", facts.versions},
          {"settings", facts.settings},
          {"rails", rails}};
}

}  // namespace

std::string ReportAsText(const Observations& observations, const std::vector<Finding>& findings) {
  std::string text;
  const auto line = [&](const std::string& words) { text += Printable(words) + "\n"; };
  for (const int rank : Representatives(observations.ranks)) {
    const Facts& facts = observations.ranks[rank];
    line(absl::StrFormat(
        "%s: %s; memlock %s; %s descriptors", NameRanks(observations, {rank}),
        absl::StrJoin(facts.versions, ", ", absl::PairFormatter(" ")),
        facts.memlock == kUnlimited ? "unlimited" : FormatBytes(facts.memlock),
        facts.descriptors == kUnlimited ? "unlimited" : absl::StrCat(facts.descriptors)));
    if (!facts.no_rdma.empty()) line(absl::StrFormat("  %-6s %s", "verbs", facts.no_rdma));
    if (!facts.ofi_provider.empty()) line(absl::StrFormat("  %-6s %s", "ofi", facts.ofi_provider));
    for (const Rail& rail : facts.rails) {
      line(absl::StrFormat("  %-6s %-14s %s", Name(rail.kind), rail.name, DescribeRail(rail)));
    }
  }
  if (observations.connected && observations.ranks.size() == 1) {
    line("");
    line("To measure rails, start this under a launcher, with a rank on each host.");
  }
  const auto name = [&](End end) {
    return absl::StrFormat("%s[%d] %s", observations.ranks[end.rank].host, end.rank,
                           observations.RailAt(end).name);
  };
  if (!observations.measurements.empty()) {
    line("");
    line(absl::StrFormat("%-28s %-28s %12s %10s", "between", "and", "bandwidth", "latency"));
  }
  for (const Measurement& each : observations.measurements) {
    line(absl::StrFormat("%-28s %-28s %s", name(each.a), name(each.b),
                         !each.works()
                             ? NameOf(each.outcome)
                             : absl::StrFormat("%12s %10s", FormatBandwidth(each.bandwidth),
                                               FormatLatency(each.latency_ps))));
  }
  size_t errors = 0;
  for (const Finding& finding : findings) {
    errors += finding.error ? 1 : 0;
    line("");
    line(absl::StrFormat("%s [%s] %s", finding.severity(), finding.check, finding.problem));
    line("  remedy: " + finding.remedy);
  }
  line("");
  line(absl::StrFormat("%s, %s: %s, %s", Counted(observations.ranks.size(), "rank"),
                       Counted(observations.measurements.size(), "measurement"),
                       Counted(errors, "error"), Counted(findings.size() - errors, "warning")));
  return text;
}

std::string ReportAsJson(const Observations& observations, const std::vector<Finding>& findings) {
  Json report = {{"version", kReportVersion}};
  for (const char* list : {"ranks", "measurements", "findings"}) report[list] = Json::array();
  for (const Facts& facts : observations.ranks) report["ranks"].push_back(RankAsJson(facts));
  for (const Measurement& each : observations.measurements) {
    report["measurements"].push_back({{"ranks", {each.a.rank, each.b.rank}},
                                      {"rails", Json::array({observations.RailAt(each.a).name,
                                                             observations.RailAt(each.b).name})},
                                      {"outcome", NameOf(each.outcome)},
                                      {"bytes_per_second", std::llround(each.bandwidth)},
                                      {"latency_us", std::round(each.latency_ps / 1e3) / 1e3},
                                      {"error", each.error}});
  }
  for (const Finding& each : findings) {
    report["findings"].push_back({{"severity", each.severity()},
                                  {"check", each.check},
                                  {"ranks", each.ranks},
                                  {"problem", each.problem},
                                  {"remedy", each.remedy}});
  }
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace hccl::doctor
