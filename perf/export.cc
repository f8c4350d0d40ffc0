#include "export.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_replace.h"
#include "record.h"

namespace hccl::perf {
namespace {

using Json = nlohmann::ordered_json;

void AddWire(const Wire& wire, Json& fields) {
  if (!wire.is_lossy()) return;
  fields["wire"] = Name(wire.format);
  if (!wire.tier.empty()) fields["wire_tier"] = wire.tier;
  fields["values"] = kDistributionNames[static_cast<size_t>(wire.values)];
}

// All rows of a run have the same fields, as CSV needs.
Json FieldsOf(const Options& options, const Section& section, const Row& row) {
  Json fields = {{"collective", Name(row.collective)},
                 {"size_bytes", row.bytes},
                 {"count", row.count},
                 {"type", row.type.name},
                 {"redop", row.op.name},
                 {"root", row.root}};
  if (!section.algorithm.empty()) fields["algorithm"] = section.algorithm;
  if (options.skew) fields["skew"] = row.skew ? Json(*row.skew) : Json();
  AddWire(row.wire, fields);
  return fields;
}

// A distance that no pair was at has the same fields, with no figures.
void AddDistances(const Comparison& comparison, Json& fields) {
  for (const bool far : {false, true}) {
    const std::string prefix = std::string(kDistanceNames[far]) + '_';
    const std::optional<PairMedians>& medians = comparison.by_distance[far];
    fields[prefix + "pairs"] = medians ? medians->pairs : 0;
    for (const auto& [name, figure] : {std::pair{"time_us", &PairMedians::our_us},
                                       {"mpi_time_us", &PairMedians::their_us},
                                       {"ratio", &PairMedians::ratio},
                                       {"round_trip_ns", &PairMedians::round_trip_ns}}) {
      fields[prefix + name] = medians ? Json((*medians).*figure) : Json();
    }
  }
}

Json FieldsOf(const Measurement& m) {
  Json fields = {{"time_us", m.time_us},
                 {"algbw_gbps", m.algbw_gbps},
                 {"busbw_gbps", m.busbw_gbps},
                 {"wrong", m.wrong ? Json(*m.wrong) : Json()}};
  if (m.comparison) {
    fields["mpi_time_us"] = m.comparison->all.their_us;
    fields["mpi_wrong"] = m.comparison->their_wrong;
    fields["ratio"] = m.comparison->all.ratio;
    fields["step_ratio"] = m.comparison->all.step_ratio;
    fields["pairs"] = m.comparison->all.pairs;
    AddDistances(*m.comparison, fields);
  }
  if (m.latency) {
    fields["samples"] = m.latency->samples;
    fields["min_us"] = m.latency->min_us;
    fields["median_us"] = m.latency->median_us;
    fields["p99_us"] = m.latency->p99_us;
    fields["max_us"] = m.latency->max_us;
    fields["cv_percent"] = m.latency->cv_percent;
    fields["slowest_rank"] = m.latency->slowest_rank;
    fields["slowest_rank_us"] = m.latency->slowest_rank_us;
  }
  if (m.loss) {
    fields["l2_error"] = m.loss->l2_error;
    fields["byte_share"] = m.loss->byte_share ? Json(*m.loss->byte_share) : Json();
  }
  if (m.cpu_time_us) fields["cpu_time_us"] = *m.cpu_time_us;
  if (m.messages_per_s) fields["messages_per_s"] = *m.messages_per_s;
  return fields;
}

Json FieldsOf(const Summary::Ratios& ratios) {
  return {{"geomean_ratio", ratios.geometric_mean},
          {"geomean_step_ratio", ratios.step_geometric_mean},
          {"worst_ratio", ratios.worst},
          {"worst_size_bytes", ratios.worst_bytes},
          {"rows", ratios.rows}};
}

Json FieldsOf(const Summary& summary) {
  Json fields = {{"wrong", summary.wrong()}, {"avg_busbw_gbps", summary.average_busbw_gbps()}};
  for (const bool in_place : {false, true}) {
    if (const std::optional<Summary::Ratios> ratios = summary.ratios(in_place)) {
      fields[kPlacementNames[in_place]] = FieldsOf(*ratios);
    }
    for (const bool far : {false, true}) {
      if (const std::optional<Summary::Ratios> ratios = summary.ratios(in_place, far)) {
        fields[kPlacementNames[in_place]][kDistanceNames[far]] = FieldsOf(*ratios);
      }
    }
  }
  return fields;
}

// Only a tier's name comes from the user, and may need quoting.
std::string CsvText(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  return '"' + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + '"';
}

std::string CsvLine(const Json& fields, bool header) {
  std::string line;
  for (const auto& field : fields.items()) {
    const Json value = header ? Json(field.key()) : field.value();
    line += value.is_string() ? CsvText(value.get<std::string>())
            : value.is_null() ? ""
                              : value.dump();
    line += ',';
  }
  line.back() = '\n';
  return line;
}

}  // namespace

std::string ToJson(const Options& options, const Results& results) {
  Json json = {{"version", kResultsVersion},
               {"hccl_version", results.hccl_version},
               {"command", options.command},
               {"blocking", options.blocking},
               {"launch", kLaunchNames[static_cast<size_t>(options.launch)]},
               {"registered", options.memory != Memory::kHeap},
               {"ranks", results.processes.size()}};
  AddWire(options.wire, json);
  if (options.barriers) json["barriers"] = true;
  if (options.aggregated > 1) json["agg_iters"] = options.aggregated;
  if (options.graph_launches > 0) json["graph_launches"] = options.graph_launches;
  if (options.average != RankStatistic::kAverage)
    json["average"] = static_cast<int>(options.average);
  if (options.split) json["groups"] = results.groups();
  if (options.soak_s > 0) json["soak_s"] = options.soak_s;
  if (results.memory) {
    json["resident_bytes"] = {{"started", results.memory->started},
                              {"allocated", results.memory->allocated},
                              {"finished", results.memory->finished}};
  }
  if (options.via != Via::kSend) json["via"] = kViaNames[static_cast<size_t>(options.via)];
  if (options.baseline) json["mpi_version"] = results.baseline;
  if (options.baseline && options.baseline != Baseline::kMpi) {
    json["compare"] = kBaselineNames[static_cast<size_t>(*options.baseline)];
  }
  if (results.memory_load_ns) {
    json["memory_load_ns"] = *results.memory_load_ns;
    json["far_above_ns"] = kMostLoadsInNearRoundTrip * *results.memory_load_ns;
  }
  for (const Process& process : results.processes) json["hosts"].push_back(process.host);
  if (options.device.cuda) {
    json["device"] = "cuda";
    for (const Process& process : results.processes) json["gpus"].push_back(process.gpu);
  }
  for (const Section& section : results.sections) {
    for (const Row& row : section.rows) {
      Json fields = FieldsOf(options, section, row);
      for (const bool in_place : {false, true}) {
        const std::optional<Measurement>& measurement = row.placements[in_place];
        fields[kPlacementNames[in_place]] = measurement ? FieldsOf(*measurement) : Json();
      }
      json["results"].push_back(std::move(fields));
    }
    json["summary"][section.Title()] = FieldsOf(section.summary);
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string ToCsv(const Options& options, const Results& results) {
  std::string csv;
  for (const Section& section : results.sections) {
    for (const Row& row : section.rows) {
      for (const bool in_place : {false, true}) {
        const std::optional<Measurement>& measurement = row.placements[in_place];
        if (!measurement) continue;
        Json fields = FieldsOf(options, section, row);
        fields["placement"] = kPlacementNames[in_place];
        fields.update(FieldsOf(*measurement));
        if (csv.empty()) csv = CsvLine(fields, /*header=*/true);
        csv += CsvLine(fields, /*header=*/false);
      }
    }
  }
  return csv;
}

}  // namespace hccl::perf
