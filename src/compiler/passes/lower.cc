#include <algorithm>

#include "compiler/passes/passes.h"
#include "compiler/passes/scratch.h"
#include "ir/relations.h"

namespace hccl {
namespace {

bool Computes(const Plan& plan, const Wqe& entry) {
  const Operand& source = plan.Sources(entry)[0];
  const auto destinations = plan.Destinations(entry);
  return entry.sources > 1 || IsScaled(plan.call, source.space) ||
         std::any_of(destinations.begin(), destinations.end(), [&](const Operand& destination) {
           return destination.partial != source.partial;
         });
}

}  // namespace

Opcode OpcodeOf(const Plan& plan, const Wqe& entry) {
  const auto sources = plan.Sources(entry);
  const auto destinations = plan.Destinations(entry);
  const bool receives = AnyLane(sources);
  const bool sends = IsLane(destinations.back());
  if (sources.size() > 1) {
    if (receives) return sends ? Opcode::kRecvReduceSend : Opcode::kRecvReduce;
    return sends ? Opcode::kReduceSend : Opcode::kReduce;
  }
  if (receives && sends) return Opcode::kRecvSend;
  if (receives) return entry.computes ? Opcode::kRecvCopy : Opcode::kRecv;
  if (!sends) return Opcode::kCopy;
  return entry.computes || destinations.size() > 1 ? Opcode::kCopySend : Opcode::kSend;
}

Status Lower(Draft& draft) {
  Plan& plan = draft.plan;
  const ScratchLayout scratch(draft.schedule, plan.call);
  if (scratch.units() > UINT32_MAX) {
    return Error(hcclInvalidUsage, "its scratch would take 4 GiB or more on %d ranks", plan.ranks);
  }
  plan.scratch_units = static_cast<uint32_t>(scratch.units());
  plan.local_slots = draft.target.slots;
  plan.slicing.parts = draft.schedule.parts();

  plan.entries.reserve(draft.schedule.steps().size());
  plan.operands.reserve(2 * draft.schedule.steps().size() + draft.schedule.temporaries().size());
  int subgraph = -1;
  for (const Step& step : draft.schedule.steps()) {
    const auto operand_of = [&](const Chunks& chunks) -> Operand {
      if (chunks.space == Space::kScratch) return scratch.OperandOf(chunks);
      if (chunks.space == Space::kLane) {
        const int peer = chunks.id == kThisRank ? plan.rank : chunks.id;
        return {static_cast<uint32_t>(peer), Space::kLane, IsPartial(plan.call, chunks.content),
                static_cast<uint8_t>(chunks.channel)};
      }
      return {.index = static_cast<uint32_t>(chunks.block),
              .space = chunks.space,
              .stride = static_cast<uint32_t>(chunks.stride)};
    };
    const Chunks& into = step.destinations[0];
    Wqe entry = {.part = static_cast<uint32_t>(into.part),
                 .parts = static_cast<uint32_t>(into.parts),
                 .blocks = static_cast<uint32_t>(into.blocks),
                 .first_operand = static_cast<uint32_t>(plan.operands.size()),
                 .sources = static_cast<uint8_t>(step.sources.size()),
                 .destinations = static_cast<uint8_t>(step.destinations.size()),
                 .completes = step.sources.size() > 1 && into.space == Space::kOutput};
    for (const Chunks& chunks : step.sources) plan.operands.push_back(operand_of(chunks));
    for (const Chunks& chunks : step.destinations) plan.operands.push_back(operand_of(chunks));
    entry.computes = Computes(plan, entry);
    entry.opcode = OpcodeOf(plan, entry);

    const auto index = static_cast<uint32_t>(plan.entries.size());
    if (std::exchange(subgraph, step.subgraph) != step.subgraph) plan.subgraphs.push_back({index});
    plan.entries.push_back(entry);
    plan.subgraphs.back().end = index + 1;
  }
  return OkStatus();
}

}  // namespace hccl
