#include "cli/sim_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/parse.h"
#include "base/printable.h"
#include "topology/json_file.h"

namespace hccl {
namespace {

// Raised when a field goes or changes its meaning.
constexpr int kSimFormatVersion = 1;

constexpr std::array kMethodTexts = {"every frame of the compiled plans",
                                     "the compiled plans, extrapolated from two shorter runs",
                                     "the cost model, and not the plans"};

double Percent(double part, double whole) { return whole > 0 ? 100 * part / whole : 100; }
const char* MethodName(const Forecast& forecast) {
  return kMethodNames[static_cast<size_t>(forecast.method)];
}
bool IsSingle(const SimReport& report) {
  return report.rows.size() == 1 && report.rows[0].forecasts.size() == 1;
}

// The rest of these are for a row with a wire format.
double GainOf(const SimRow& row, const Forecast& forecast) {
  return forecast.time_ps > 0 ? row.exact->time_ps / forecast.time_ps : 1;
}

int64_t CastsOf(const SimReport& report, const SimRow& row, const Forecast& forecast) {
  return report.network.profile.links->CostOf(*forecast.algorithm, row.call).casts.most;
}

std::string WhenItStopsPaying(const SimReport& report, const SimRow& row,
                              const Forecast& forecast) {
  const Routes& routes = report.network.profile.links->routes();
  const std::optional<double> rate = BreakEvenRate(row.call, forecast, *row.exact, routes);
  if (!rate) return "already, since it takes no bytes off the exact call's busiest link";
  const int link = row.exact->load.busiest_link;
  return absl::StrFormat("from %s on %s, which has %s", FormatBandwidth(*rate), routes.NameOf(link),
                         FormatBandwidth(static_cast<double>(routes.RateOf(link))));
}

std::string CodecAssumption(const SimReport& report) {
  return absl::StrFormat("if a rank encodes or decodes %s of float32 (--codec-speed)",
                         FormatBandwidth(static_cast<double>(report.codec_speed)));
}

std::string WireFieldsOf(const SimReport& report, const SimRow& row, const Forecast& forecast) {
  const Routes& routes = report.network.profile.links->routes();
  const std::optional<double> rate = BreakEvenRate(row.call, forecast, *row.exact, routes);
  return absl::StrFormat(
      R"(, "wire": "%s", "wire_tier": %s, "casts": %d, "exact_time_us": %.9g, "gain": %.6g, )"
      R"("codec_us": %.9g, "codec_gbps": %.6g, "break_even_gbps": %s)",
      Name(row.call.options.wire),
      JsonString(routes.fabric().tiers()[row.call.options.wire_tier].name),
      CastsOf(report, row, forecast), row.exact->time_ps / 1e6, GainOf(row, forecast),
      forecast.codec_ps / 1e6, static_cast<double>(report.codec_speed) / 1e9,
      rate ? absl::StrFormat("%.6g", *rate / 1e9) : "null");
}

std::string InFull(const SimReport& report, const SimRow& row, const Forecast& forecast) {
  const Routes& routes = report.network.profile.links->routes();
  std::string text;
  const auto line = [&](absl::string_view name, absl::string_view value) {
    absl::StrAppendFormat(&text, "%-14s %s\n", Printable(name), Printable(value));
  };
  line("size", FormatBytes(row.bytes));
  line("algorithm", absl::StrCat(forecast.algorithm->name, " (the library ",
                                 forecast.algorithm == row.chosen ? "chooses it" : "chooses ",
                                 forecast.algorithm == row.chosen ? "" : row.chosen->name, ")"));
  line("method", kMethodTexts[static_cast<size_t>(forecast.method)]);
  line("time", FormatLatency(forecast.time_ps));
  line("bus bandwidth", FormatBandwidth(report.BusBandwidth(row, forecast.time_ps) * 1e9));
  line("links' bound",
       absl::StrFormat("%s, of which this reaches %.1f%%", FormatLatency(row.bound_ps),
                       Percent(row.bound_ps, forecast.time_ps)));
  const Load& load = forecast.load;
  if (load.busiest_link >= 0) {
    line("busiest link",
         absl::StrFormat("%s, in use %.1f%% of the time", routes.NameOf(load.busiest_link),
                         Percent(static_cast<double>(load.busiest_ps), forecast.time_ps)));
  }
  if (row.exact) {
    line("gain", absl::StrFormat("%.2f times as fast as the exact call, which takes %s by %s",
                                 GainOf(row, forecast), FormatLatency(row.exact->time_ps),
                                 row.exact->algorithm->name));
    line("casts", absl::StrFormat("at most %d of a value", CastsOf(report, row, forecast)));
    line("codec", absl::StrCat(FormatLatency(forecast.codec_ps), ", ", CodecAssumption(report)));
    line("stops paying", WhenItStopsPaying(report, row, forecast));
  }
  text += routes.fabric().grid() ? "bytes on all links of each axis\n" : "bytes across each tier\n";
  for (int tier = 0; tier < routes.classes(); ++tier) {
    line("  " + routes.NameOfClass(tier), FormatBytes(static_cast<uint64_t>(load.bytes[tier])));
  }
  return text;
}

std::string FieldsOf(const SimReport& report, const SimRow& row, const Forecast& forecast) {
  const Routes& routes = report.network.profile.links->routes();
  const Load& load = forecast.load;
  std::vector<std::string> tiers(routes.classes());
  for (int tier = 0; tier < routes.classes(); ++tier) {
    tiers[tier] =
        absl::StrFormat("%s: %.0f", JsonString(routes.NameOfClass(tier)), load.bytes[tier]);
  }
  const std::string busiest = load.busiest_link < 0
                                  ? "null"
                                  : absl::StrFormat(R"({"name": %s, "busy_us": %.9g})",
                                                    JsonString(routes.NameOf(load.busiest_link)),
                                                    static_cast<double>(load.busiest_ps) / 1e6);
  return absl::StrFormat(
      R"("bytes": %d, "algorithm": "%s", "chosen": %s, "method": "%s", "time_us": %.9g, )"
      R"("busbw_gbps": %.6g, "bound_us": %.9g, "bytes_per_tier": {%s}, "busiest_link": %s%s)",
      row.bytes, forecast.algorithm->name, forecast.algorithm == row.chosen ? "true" : "false",
      MethodName(forecast), forecast.time_ps / 1e6, report.BusBandwidth(row, forecast.time_ps),
      row.bound_ps / 1e6, absl::StrJoin(tiers, ", "), busiest,
      row.exact ? WireFieldsOf(report, row, forecast) : "");
}

}  // namespace

std::string SimReport::Title() const {
  const std::string& name = network.description.name;
  const Collective& call = rows[0].call;
  std::string what = Name(call.kind);
  if (Encodes(call)) absl::StrAppend(&what, " in ", Name(call.options.wire));
  if (const int tier = call.options.wire_tier; tier > 0) {
    absl::StrAppend(&what, " from tier ", network.profile.links->fabric().tiers()[tier].name);
  }
  return absl::StrFormat("Simulation of %s on %s, %d ranks", what,
                         name.empty() ? "assumed links" : name, network.profile.ranks);
}

double SimReport::BusBandwidth(const SimRow& row, double time_ps) const {
  return time_ps > 0 ? BusBytes(row.call, network.profile.ranks) * 1e3 / time_ps : 0;
}

std::string SimAsText(const SimReport& report) {
  std::string text = Printable(report.Title()) + "\n\n";
  if (IsSingle(report)) return text + InFull(report, report.rows[0], report.rows[0].forecasts[0]);
  const SimRow& last = report.rows.back();
  absl::StrAppendFormat(&text, "%10s    %-19s %10s %11s %9s%s  %s\n", "size", "algorithm", "time",
                        "busbw GB/s", "of bound", last.exact ? "    gain  casts" : "", "method");
  for (const SimRow& row : report.rows) {
    for (const Forecast& forecast : row.forecasts) {
      const std::string wire = row.exact ? absl::StrFormat(" %7.2f %6d", GainOf(row, forecast),
                                                           CastsOf(report, row, forecast))
                                         : "";
      absl::StrAppendFormat(&text, "%10s  %c %-19s %10s %11.4g %8.1f%%%s  %s\n",
                            &forecast == row.forecasts.data() ? FormatBytes(row.bytes) : "",
                            forecast.algorithm == row.chosen ? '*' : ' ', forecast.algorithm->name,
                            FormatLatency(forecast.time_ps),
                            report.BusBandwidth(row, forecast.time_ps),
                            Percent(row.bound_ps, forecast.time_ps), wire, MethodName(forecast));
    }
  }
  text += "\n* the library's choice\n";
  if (!last.exact) return text;
  return text + absl::StrFormat(
                    "The gain is over the exact call, %s.\nAt %s, the format stops paying %s.\n",
                    CodecAssumption(report), FormatBytes(last.bytes),
                    Printable(WhenItStopsPaying(report, last, last.forecasts[0])));
}

std::string SimAsJson(const SimReport& report) {
  const std::string head = absl::StrFormat(
      R"({"version": %d, "simulated": true, "collective": "%s", "topology": %s, "ranks": %d,)",
      kSimFormatVersion, Name(report.rows[0].call.kind),
      JsonString(report.network.description.name), report.network.profile.ranks);
  std::vector<std::string> results;
  for (const SimRow& row : report.rows) {
    for (const Forecast& forecast : row.forecasts)
      results.push_back(FieldsOf(report, row, forecast));
  }
  return absl::StrCat(head, IsSingle(report) ? absl::StrCat("\n ", results[0], ",") : "",
                      "\n \"results\": [\n  {", absl::StrJoin(results, "},\n  {"), "}\n]}\n");
}

}  // namespace hccl
