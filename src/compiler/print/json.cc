#include <nlohmann/json.hpp>

#include "compiler/print/entry.h"
#include "compiler/print/print.h"
#include "ir/relations.h"

namespace hccl {
namespace {

using Json = nlohmann::ordered_json;

// Raised when a field goes or changes its meaning.
constexpr int kFormatVersion = 1;

Json CallAsJson(const Collective& call) {
  Json json = {{"collective", Name(call.kind)},
               {"count", call.count},
               {"type", Name(call.type)},
               {"in_place", call.in_place}};
  if (Reduces(call.kind)) json["op"] = Name(call.op);
  if (HasRoot(call.kind)) json["root"] = call.root;
  if (Encodes(call)) {
    json["wire"] = Name(call.options.wire);
    json["exact_tiers"] = call.options.wire_tier;
  }
  if (call.to != kNoRank) json["to"] = call.to;
  if (call.from != kNoRank) json["from"] = call.from;
  return json;
}

Json OperandAsJson(const Plan& plan, const Wqe& entry, const Operand& operand) {
  static constexpr std::array kSpaceNames = {"input", "output", "scratch", "lane"};
  Json json = {{"space", kSpaceNames[static_cast<size_t>(operand.space)]},
               {"type", TypeName(plan.call, operand)}};
  if (operand.partial) json["partial"] = true;
  if (operand.quantized) json["quantized"] = true;
  if (operand.space == Space::kLane) {
    json["peer"] = operand.index;
    json["channel"] = operand.channel;
    if (operand.encoded) json["wire"] = Name(plan.call.options.wire);
    const std::optional<uint64_t> bytes = FrameBytesOf(plan, entry, operand);
    if (bytes && Encodes(plan.call)) json["frame_bytes"] = *bytes;
    return json;
  }
  json[operand.space == Space::kScratch ? "unit" : "block"] = operand.index;
  if (operand.stride > 1) json["stride"] = operand.stride;
  if (const std::optional<ByteRange> range = RangeOf(plan, entry, operand)) {
    json["offset_bytes"] = range->offset;
    json["length_bytes"] = range->length;
    if (range->rows > 1) json["stride_bytes"] = range->stride;
  }
  if (operand.last_use) json["last_use"] = true;
  return json;
}

Json EntryAsJson(const Plan& plan, uint32_t index) {
  const Wqe& entry = plan.entries[index];
  Json json = {{"index", index},
               {"opcode", Name(entry.opcode)},
               {"wqe_sync", entry.wqe_sync == kNoEntry ? Json() : Json(entry.wqe_sync)},
               {"rx_sync", entry.rx_sync},
               {"sync", entry.sync},
               {"fence", entry.fence}};
  if (IsSignal(entry)) {
    json["signal"] = entry.signal;
    return json;
  }
  json["part"] = entry.part;
  json["parts"] = entry.parts;
  json["blocks"] = entry.blocks;
  json["completes"] = bool{entry.completes};
  json["computes"] = bool{entry.computes};
  json["zero_copy"] = bool{entry.zero_copy};
  json["multicast"] = bool{entry.multicast};
  json["repeats"] = bool{entry.repeats};
  if (entry.quantizes) json["quantizes"] = true;
  for (const Operand& source : plan.Sources(entry)) {
    json["sources"].push_back(OperandAsJson(plan, entry, source));
  }
  for (const Operand& destination : plan.Destinations(entry)) {
    json["destinations"].push_back(OperandAsJson(plan, entry, destination));
  }
  return json;
}

Json WholePlan(const Plan& plan, std::optional<int64_t> predicted_ns) {
  const Slicing& slicing = plan.slicing;
  Json json = {
      {"version", kFormatVersion},
      {"call", CallAsJson(plan.call)},
      {"algorithm", plan.algorithm},
      {"rank", plan.rank},
      {"ranks", plan.ranks},
      {"predicted_us", predicted_ns ? Json(static_cast<double>(*predicted_ns) / 1e3) : Json()},
      {"slicing",
       {{"slice_bytes", slicing.slice * SizeOf(plan.call.type)},
        {"parts", slicing.parts},
        {"window", slicing.window},
        {"iterations", plan.call.kind == Kind::kAllToAllV ? Json() : Json(slicing.iterations)}}},
      {"scratch_bytes", plan.ScratchBytes()},
      {"signals", plan.signals},
      {"subgraphs", Json::array()}};
  for (const Subgraph& subgraph : plan.subgraphs) {
    Json entries = Json::array();
    for (uint32_t i = subgraph.begin; i < subgraph.end; ++i)
      entries.push_back(EntryAsJson(plan, i));
    json["subgraphs"].push_back(Json::object({{"entries", entries}}));
  }
  return json;
}

}  // namespace

std::string PlanAsJson(const Plan& plan, std::optional<int64_t> predicted_ns) {
  return WholePlan(plan, predicted_ns).dump(2) + "\n";
}

std::string ChosenPlanAsJson(std::span<const Plan> plans, std::optional<int64_t> predicted_ns,
                             const Choice& choice) {
  Json json = WholePlan(plans[0], predicted_ns);
  if (plans.size() > 1) json["receive"] = WholePlan(plans[1], predicted_ns);
  json["why"] = choice.reason;
  for (const auto& [algorithm, ns, objection] : choice.candidates) {
    Json& candidate = json["candidates"].emplace_back(Json::object({{"algorithm", algorithm}}));
    if (objection != nullptr) {
      candidate["passed_over"] = objection;
    } else {
      candidate["predicted_us"] = static_cast<double>(ns) / 1e3;
    }
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace hccl
