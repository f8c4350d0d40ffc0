#include <algorithm>
#include <tuple>

#include "compiler/passes/passes.h"

namespace hccl {
namespace {

// Encoded frames are for networks, and differ from the entry's other destinations.
int64_t PeersOf(const Plan& plan, const Wqe& entry) {
  if (plan.SendsEncoded(entry)) return 0;
  return std::ranges::count_if(plan.Destinations(entry), [&](const Operand& operand) {
    return IsLane(operand) && !plan.IsLocal(operand);
  });
}

// Whether `entry` sends the memory that `previous` has sent, or has stored as it sent it.
bool Repeats(const Plan& plan, const Wqe& previous, const Wqe& entry) {
  if (entry.opcode != Opcode::kSend || PeersOf(plan, entry) == 0 || PeersOf(plan, previous) == 0) {
    return false;
  }
  const Operand& sent =
      previous.opcode == Opcode::kSend ? plan.Sources(previous)[0] : plan.Destinations(previous)[0];
  const Operand& source = plan.Sources(entry)[0];
  return std::tie(sent.space, sent.index, sent.stride, previous.part, previous.parts,
                  previous.blocks) ==
         std::tie(source.space, source.index, source.stride, entry.part, entry.parts, entry.blocks);
}

}  // namespace

void MarkMulticasts(Draft& draft) {
  Plan& plan = draft.plan;
  for (const Subgraph& subgraph : plan.subgraphs) {
    for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
      Wqe& entry = plan.entries[index];
      entry.repeats = index > subgraph.begin && Repeats(plan, plan.entries[index - 1], entry);
      entry.multicast = entry.repeats || (entry.destinations > 1 && PeersOf(plan, entry) > 1);
      if (entry.repeats) plan.entries[index - 1].multicast = true;
    }
  }
}

}  // namespace hccl
