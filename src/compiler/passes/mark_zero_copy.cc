#include "base/hash_map.h"
#include "compiler/passes/passes.h"
#include "ir/relations.h"

namespace hccl {
namespace {

// If an entry waited for a SEND with no receive between them, its peer would do the same. Neither
// would get to read the other's memory, and both would copy after all, having lost time.
void MarkSends(Plan& plan, const Subgraph& subgraph) {
  uint32_t after_receive = subgraph.begin;  // The entry after the last that received.
  for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
    Wqe& entry = plan.entries[index];
    const bool waits_at_once = entry.sync || entry.wqe_sync >= static_cast<int32_t>(after_receive);
    for (uint32_t send = after_receive; waits_at_once && send < index; ++send) {
      if (entry.sync || static_cast<int32_t>(send) <= entry.wqe_sync) {
        plan.entries[send].zero_copy = false;
      }
    }
    entry.zero_copy = entry.opcode == Opcode::kSend && !entry.fence;
    if (AnyLane(plan.Sources(entry))) after_receive = index + 1;
  }
}

bool StoresAndSends(const Plan& plan, const Wqe& entry) {
  return entry.destinations > 1 && entry.blocks == 1 && !plan.SendsEncoded(entry) &&
         plan.Destinations(entry)[0].space == Space::kOutput;
}

// An entry that stores a result and also sends it can leave the peer to read the stored copy, if no
// entry writes there again.
void MarkResults(Plan& plan) {
  struct Writers {
    uint32_t last;
    uint32_t subgraph;
    bool in_several_subgraphs;
  };
  HashMap<uint64_t, Writers> writers;  // By chunk of the output.
  const auto for_each_chunk = [&](const Wqe& entry, auto visit) {
    if (entry.destinations == 0 || plan.Destinations(entry)[0].space != Space::kOutput) return;
    const Operand& output = plan.Destinations(entry)[0];
    for (uint64_t block = 0; block < ReachOf(entry, output); block += output.stride) {
      const uint64_t first = (output.index + block) * plan.slicing.parts + entry.part;
      for (uint32_t part = 0; part < entry.parts; ++part) visit(first + part);
    }
  };
  for (const Subgraph& subgraph : plan.subgraphs) {
    for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
      for_each_chunk(plan.entries[index], [&](uint64_t chunk) {
        Writers& seen = writers.try_emplace(chunk, Writers{index, subgraph.begin}).first->second;
        seen.last = index;
        seen.in_several_subgraphs |= seen.subgraph != subgraph.begin;
      });
    }
  }
  for (uint32_t index = 0; index < plan.entries.size(); ++index) {
    Wqe& entry = plan.entries[index];
    if (!StoresAndSends(plan, entry)) continue;
    entry.zero_copy = true;
    for_each_chunk(entry, [&](uint64_t chunk) {
      const Writers& seen = writers[chunk];
      if (seen.last != index || seen.in_several_subgraphs) entry.zero_copy = false;
    });
  }
}

}  // namespace

void MarkZeroCopy(Draft& draft) {
  Plan& plan = draft.plan;
  for (const Subgraph& subgraph : plan.subgraphs) MarkSends(plan, subgraph);
  const auto qualifies = [&](const Wqe& entry) { return StoresAndSends(plan, entry); };
  if (std::ranges::any_of(plan.entries, qualifies)) MarkResults(plan);
}

}  // namespace hccl
