#include "offload/program.h"

#include <map>
#include <set>

#include "transport/link.h"

namespace hccl {
namespace {

Program::Port PortOf(const Plan& plan, const Operand& operand) {
  const auto size = static_cast<uint8_t>(ElementBytes(plan.call, operand));
  Program::Port port = {.index = operand.index, .element_bytes = size, .space = operand.space};
  if (operand.space == Space::kScratch) {
    port.place = operand.index * plan.slicing.slice;
  } else if (operand.space != Space::kLane) {
    port.place = operand.index * plan.call.count * size;
  }
  return port;
}

Reduction ReductionOf(const Plan& plan, const Wqe& entry, bool streams_output) {
  const auto sources = plan.Sources(entry);
  const auto destinations = plan.Destinations(entry);
  Reduction reduction = {
      .num_inputs = entry.sources,
      .num_outputs = entry.computes ? std::min<int>(entry.destinations, 2) : 0,
      .ranks = static_cast<uint32_t>(plan.ranks),
      .partial_outputs = !destinations.empty() && destinations[0].partial,
      .stream = streams_output && !destinations.empty() && destinations[0].last_use};
  if (plan.call.op == ReduceOp::kAvg && entry.completes) reduction.divisor = plan.ranks;
  for (int i = 0; i < reduction.num_inputs; ++i) {
    if (sources[i].partial) reduction.partial_inputs |= 1U << i;
    if (IsScaled(plan.call, sources[i].space)) reduction.scaled_inputs |= 1U << i;
  }
  return reduction;
}

void NumberLanes(Program& program) {
  const Plan& plan = program.plan;
  std::map<std::pair<int, int>, size_t> numbers;
  std::set<int> peers;
  for (const Wqe& entry : plan.entries) {
    for (uint32_t i = 0; i < entry.sources + entry.destinations; ++i) {
      const Operand& operand = plan.operands[entry.first_operand + i];
      if (!IsLane(operand) || plan.IsLocal(operand)) continue;
      const auto peer = static_cast<int>(operand.index);
      // A message has one route, whose neighbours belong to other tags.
      const int channel = plan.call.kind == Kind::kSendRecv ? 0 : operand.channel;
      const auto [number, added] = numbers.try_emplace({peer, channel}, program.lanes.size());
      if (added)
        program.lanes.push_back(
            {.peer = peer, .channel = channel, .operations = peers.insert(peer).second});
      Program::LaneUse& use = program.lanes[number->second];
      (i < entry.sources ? use.receives : use.sends) = true;
      Program::Port& port = program.ports[entry.first_operand + i];
      port.place = number->second;
      (i < entry.sources ? use.bytes_received : use.bytes_sent) +=
          program.BytesThrough(port, entry, plan.call.count);
      program.has_large_frames |=
          plan.slicing.slice * entry.parts * port.element_bytes >= kLeastSharedBytes;
    }
  }
}

// After the lanes to peers.
void NumberLocalLanes(Program& program) {
  const Plan& plan = program.plan;
  std::map<int, size_t> numbers;
  for (const Wqe& entry : plan.entries) {
    for (uint32_t i = 0; i < entry.sources + entry.destinations; ++i) {
      const Operand& operand = plan.operands[entry.first_operand + i];
      if (!plan.IsLocal(operand)) continue;
      const auto [number, added] = numbers.try_emplace(operand.channel, program.local_lanes.size());
      if (added) program.local_lanes.emplace_back();
      Program::Port& port = program.ports[entry.first_operand + i];
      port.place = program.lanes.size() + number->second;
      if (i < entry.sources) continue;
      auto& [slots, slot_bytes] = program.local_lanes[number->second];
      slots = std::min<uint64_t>(slots + plan.slicing.iterations, plan.local_slots);
      slot_bytes = std::max<size_t>(
          slot_bytes, plan.slicing.slice * entry.parts * entry.blocks * port.element_bytes);
    }
  }
}

// An entry that waits for a SEND with no receive between them would have its peer do the same, and
// neither would get to read the other's memory.
void MarkSharedSends(Program& program, const Subgraph& subgraph) {
  const Plan& plan = program.plan;
  uint32_t after_receive = subgraph.begin;  // The entry after the last that received.
  for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
    const Wqe& entry = plan.entries[index];
    const bool waits_at_once = entry.sync || entry.wqe_sync >= static_cast<int32_t>(after_receive);
    for (uint32_t send = after_receive; waits_at_once && send < index; ++send) {
      if (entry.sync || static_cast<int32_t>(send) <= entry.wqe_sync) {
        program.instructions[send].shares = false;
      }
    }
    program.instructions[index].shares = entry.opcode == Opcode::kSend && !entry.fence;
    if (std::ranges::any_of(plan.Sources(entry), IsLane)) after_receive = index + 1;
  }
}

// An entry that stores a result and also sends it can leave the peer to read the stored copy, if no
// entry writes there again.
void MarkSharedResults(Program& program) {
  const Plan& plan = program.plan;
  struct Writers {
    uint32_t last;
    uint32_t subgraph;
    bool in_several_subgraphs;
  };
  std::map<uint64_t, Writers> writers;  // By chunk of the output.
  const auto for_each_chunk = [&](uint32_t index, auto visit) {
    const Wqe& entry = plan.entries[index];
    if (entry.destinations == 0 || plan.Destinations(entry)[0].space != Space::kOutput) return;
    const Operand& output = plan.Destinations(entry)[0];
    for (uint64_t block = 0; block < ReachOf(entry, output); block += output.stride) {
      const uint64_t first = (output.index + block) * plan.slicing.parts + entry.part;
      for (uint32_t part = 0; part < entry.parts; ++part) visit(first + part);
    }
  };
  for (const Subgraph& subgraph : plan.subgraphs) {
    for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
      for_each_chunk(index, [&](uint64_t chunk) {
        Writers& seen = writers.try_emplace(chunk, Writers{index, subgraph.begin}).first->second;
        seen.last = index;
        seen.in_several_subgraphs |= seen.subgraph != subgraph.begin;
      });
    }
  }
  for (uint32_t index = 0; index < plan.entries.size(); ++index) {
    const auto destinations = plan.Destinations(plan.entries[index]);
    if (destinations.size() < 2 || destinations[0].space != Space::kOutput) continue;
    bool shares = plan.entries[index].blocks == 1;
    for_each_chunk(index, [&](uint64_t chunk) {
      shares &= writers[chunk].last == index && !writers[chunk].in_several_subgraphs;
    });
    program.instructions[index].shares = shares;
  }
}

}  // namespace

Program::Program(Plan compiled, bool streams_output)
    : plan(std::move(compiled)), kernel(FindReduceKernel(plan.call.type, plan.call.op)) {
  ports.reserve(plan.operands.size());
  for (const Operand& operand : plan.operands) ports.push_back(PortOf(plan, operand));
  instructions.reserve(plan.entries.size());
  for (const Wqe& entry : plan.entries) {
    instructions.push_back(
        {entry, ports.data() + entry.first_operand, ReductionOf(plan, entry, streams_output)});
  }
  NumberLanes(*this);
  NumberLocalLanes(*this);
  has_state = plan.scratch_units + plan.signals + local_lanes.size() > 0;
  if (!has_large_frames) return;
  for (const Subgraph& subgraph : plan.subgraphs) MarkSharedSends(*this, subgraph);
  MarkSharedResults(*this);
}

uint64_t Program::BytesThrough(const Port& port, const Wqe& entry, uint64_t count) const {
  const Slicing& slicing = plan.slicing;
  const uint64_t last = slicing.IterationsFor(count) - 1;
  const uint64_t elements =
      last * entry.parts * slicing.slice + slicing.ExtentOf(entry, last, count).length;
  return elements * entry.blocks * port.element_bytes;
}

}  // namespace hccl
