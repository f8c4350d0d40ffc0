#include "offload/prepared_plan.h"

#include "base/hash_map.h"

namespace hccl {
namespace {

// Calls visit(entry, the operand's number, whether it is a destination) for each lane operand.
template <typename Visit>
void ForEachLane(const Plan& plan, const Visit& visit) {
  for (const Wqe& entry : plan.entries) {
    for (uint32_t i = 0; i < entry.sources + entry.destinations; ++i) {
      const uint32_t number = entry.first_operand + i;
      if (IsLane(plan.operands[number])) visit(entry, number, i >= entry.sources);
    }
  }
}

void NumberLanes(PreparedPlan& plan) {
  HashMap<std::pair<int, int>, uint32_t> places;
  HashSet<int> peers;
  ForEachLane(plan, [&](const Wqe& /*entry*/, uint32_t number, bool sends) {
    const Operand& operand = plan.operands[number];
    if (plan.IsLocal(operand)) return;
    const auto peer = static_cast<int>(operand.index);
    // A message has one route, whose neighbours belong to other tags.
    const int channel = plan.call.kind == Kind::kSendRecv ? 0 : operand.channel;
    const auto [place, added] = places.try_emplace({peer, channel}, plan.lanes.size());
    if (added) plan.lanes.push_back({peer, channel, false, false, peers.insert(peer).second});
    PreparedPlan::LaneUse& use = plan.lanes[plan.lane_of[number] = place->second];
    (sends ? use.sends : use.receives) = true;
  });
}

void NumberLocalLanes(PreparedPlan& plan) {
  ForEachLane(plan, [&](const Wqe& entry, uint32_t number, bool sends) {
    const Operand& operand = plan.operands[number];
    if (!plan.IsLocal(operand)) return;
    plan.lane_of[number] = static_cast<uint32_t>(plan.lanes.size() + operand.channel);
    if (!sends) return;
    plan.local_lanes.resize(std::max<size_t>(plan.local_lanes.size(), operand.channel + 1));
    auto& [frames, unit_bytes] = plan.local_lanes[operand.channel];
    ++frames;
    unit_bytes =
        std::max(unit_bytes, ElementBytes(plan.call, operand) * entry.parts * entry.blocks);
  });
}

}  // namespace

PreparedPlan::PreparedPlan(Plan compiled, bool streams)
    : Plan(std::move(compiled)),
      signature(LabelOf(call, 0).signature),
      streams_output(streams),
      lane_of(operands.size()) {
  NumberLanes(*this);
  NumberLocalLanes(*this);
  has_state = scratch_units + signals + local_lanes.size() > 0;
  for (const Wqe& entry : entries) has_multicast |= entry.multicast;
}

WireReduction PreparedPlan::ReductionOf(const Wqe& entry) const {
  const auto sources = Sources(entry);
  const auto destinations = Destinations(entry);
  WireReduction reduction = {
      {.num_inputs = entry.sources,
       .num_outputs = entry.computes ? std::min<int>(entry.destinations, 2) : 0,
       .ranks = static_cast<uint32_t>(ranks),
       .partial_outputs = !destinations.empty() && destinations[0].partial,
       .stream = streams_output && !destinations.empty() && destinations[0].last_use}};
  if (call.op == ReduceOp::kAvg && entry.completes) reduction.divisor = ranks;
  for (int i = 0; i < reduction.num_inputs; ++i) {
    if (sources[i].partial) reduction.partial_inputs |= 1U << i;
    if (IsScaled(call, sources[i].space)) reduction.scaled_inputs |= 1U << i;
    if (sources[i].encoded) reduction.encoded_inputs |= 1U << i;
    if (sources[i].quantized) reduction.quantized_inputs |= 1U << i;
  }
  if (!UsesCodec(entry)) return reduction;
  // The destinations may differ in their bytes, so none is left to be copied from another.
  reduction.num_outputs = entry.destinations;
  reduction.quantize_outputs = entry.quantizes;
  for (int i = 0; i < reduction.num_outputs; ++i) {
    if (destinations[i].encoded) reduction.encoded_outputs |= 1U << i;
  }
  return reduction;
}

ReduceKernel PreparedPlan::KernelOf(const Wqe& entry, const Reduction& reduction) const {
  if (UsesCodec(entry)) return FindWireKernel(call.options.wire, call.type);
  return entry.computes ? FindReduceKernel(call.type, call.op, reduction) : nullptr;
}

}  // namespace hccl
