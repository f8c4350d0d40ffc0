#include "cli/doctor/report.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/parse.h"
#include "base/printable.h"
#include "cli/doctor/pairs.h"
#include "topology/json_file.h"

namespace hccl::doctor {
namespace {

// Raised when a field goes or changes its meaning.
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

template <typename Items, typename Write>
std::string JsonList(const Items& items, const char* separator, const Write& write) {
  return absl::StrJoin(items, separator,
                       [&](std::string* out, const auto& item) { *out += write(item); });
}

std::string JsonMap(const std::map<std::string, std::string>& map) {
  return JsonList(map, ", ", [](const auto& entry) {
    return absl::StrCat(JsonString(entry.first), ": ", JsonString(entry.second));
  });
}

std::string JsonLimit(int64_t limit) { return limit == kUnlimited ? "null" : absl::StrCat(limit); }

std::string JsonRail(const Rail& rail) {
  return absl::StrFormat(
      R"({"name": %s, "transport": "%s", "usable": %s, "interface": %s, "address": %s, )"
      R"("gid_index": %d, "mtu": %d, "bytes_per_second": %d, "firmware": %s})",
      JsonString(rail.name), Name(rail.kind), rail.usable() ? "true" : "false",
      JsonString(rail.interface), JsonString(rail.address), rail.gid_index, rail.mtu, rail.speed,
      JsonString(rail.firmware));
}

std::string JsonRank(const Facts& facts) {
  return absl::StrFormat(
      R"({"host": %s, "memlock": %s, "descriptors": %s, "versions": {%s}, "settings": {%s}, )"
      R"("rails": [%s]})",
      JsonString(facts.host), JsonLimit(facts.memlock), JsonLimit(facts.descriptors),
      JsonMap(facts.versions), JsonMap(facts.settings), JsonList(facts.rails, ", ", JsonRail));
}

std::string JsonFinding(const Finding& finding) {
  return absl::StrFormat(
      R"({"severity": "%s", "check": "%s", "ranks": [%s], "problem": %s, "remedy": %s})",
      finding.error ? "error" : "warning", finding.check, absl::StrJoin(finding.ranks, ", "),
      JsonString(finding.problem), JsonString(finding.remedy));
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
        facts.descriptors == kUnlimited ? "unlimited" : JsonLimit(facts.descriptors)));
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
    const Facts& facts = observations.ranks[end.rank];
    return absl::StrFormat("%s[%d] %s", facts.host, end.rank, facts.rails[end.rail].name);
  };
  if (!observations.measurements.empty()) {
    line("");
    line(absl::StrFormat("%-28s %-28s %12s %10s", "between", "and", "bandwidth", "latency"));
  }
  for (const Measurement& each : observations.measurements) {
    line(absl::StrFormat("%-28s %-28s %s", name(each.a), name(each.b),
                         each.outcome != Measurement::Outcome::kWorks
                             ? NameOf(each.outcome)
                             : absl::StrFormat("%12s %10s", FormatBandwidth(each.bandwidth),
                                               FormatLatency(each.latency_ps))));
  }
  size_t errors = 0;
  for (const Finding& finding : findings) {
    errors += finding.error ? 1 : 0;
    line("");
    line(absl::StrFormat("%s [%s] %s", finding.error ? "error" : "warning", finding.check,
                         finding.problem));
    line("  remedy: " + finding.remedy);
  }
  line("");
  line(absl::StrFormat("%s, %s: %s, %s", Counted(observations.ranks.size(), "rank"),
                       Counted(observations.measurements.size(), "measurement"),
                       Counted(errors, "error"), Counted(findings.size() - errors, "warning")));
  return text;
}

std::string ReportAsJson(const Observations& observations, const std::vector<Finding>& findings) {
  const auto measurement = [&](const Measurement& each) {
    const auto rail = [&](End end) {
      return JsonString(observations.ranks[end.rank].rails[end.rail].name);
    };
    return absl::StrFormat(
        R"({"ranks": [%d, %d], "rails": [%s, %s], "outcome": "%s", "bytes_per_second": %.0f, )"
        R"("latency_us": %.3f, "error": %s})",
        each.a.rank, each.b.rank, rail(each.a), rail(each.b), NameOf(each.outcome), each.bandwidth,
        each.latency_ps / 1e6, JsonString(each.error));
  };
  return absl::StrFormat(
      "{\"version\": %d,\n \"ranks\": [%s],\n \"measurements\": [%s],\n \"findings\": [%s]}\n",
      kReportVersion, JsonList(observations.ranks, ",\n  ", JsonRank),
      JsonList(observations.measurements, ",\n  ", measurement),
      JsonList(findings, ",\n  ", JsonFinding));
}

}  // namespace hccl::doctor
