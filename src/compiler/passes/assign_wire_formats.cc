// Every format is idempotent, so a value that has been quantized once crosses any further hop
// unchanged. Ranks therefore agree on a value if it is quantized where it arises, whichever hops
// then take it to them. That needs no knowledge of other ranks' plans.
#include "compiler/passes/passes.h"

namespace hccl {
namespace {

// Whether the entry makes or reads a value for the first time that ends up in all outputs.
bool IsOrigin(const Draft& draft, const Wqe& entry) {
  const Plan& plan = draft.plan;
  if (!AllRanksGetTheSame(plan.call.kind)) return false;
  if (Reduces(plan.call.kind)) return entry.completes && draft.schedule.division().sends_results;
  return plan.Sources(entry)[0].space == Space::kInput;
}

}  // namespace

bool IsEncodedBetween(const Collective& call, const Fabric* fabric, int rank, int peer) {
  if (!Encodes(call) || peer == rank || peer == kThisRank) return false;
  if (fabric == nullptr || call.options.wire_tier == 0) return true;
  const Interval inside = fabric->GroupAround(call.options.wire_tier - 1, fabric->PositionOf(rank));
  return !inside.Has(fabric->PositionOf(peer));
}

void AssignWireFormats(Draft& draft) {
  Plan& plan = draft.plan;
  if (!Encodes(plan.call)) return;
  const Division& division = draft.schedule.division();
  bool continues_sum = false;
  for (Wqe& entry : plan.entries) {
    const std::span operands(&plan.operands[entry.first_operand],
                             size_t{entry.sources} + entry.destinations);
    for (Operand& operand : operands) {
      operand.encoded = IsLane(operand) && IsEncodedBetween(plan.call, draft.fabric, plan.rank,
                                                            static_cast<int>(operand.index));
    }
    // Another rank adds the same terms, and has the quantized form of some that are exact here.
    if (division.repeats_reductions && entry.sources > 1) {
      for (Operand& term : operands.first(entry.sources).subspan(continues_sum ? 1 : 0)) {
        term.quantized = !term.encoded;
      }
    }
    // The running sum of a reduction that was split is the next entry's first term. No rank sends
    // it.
    continues_sum = !division.sends_partials && entry.sources > 1 && !entry.completes;
    const auto is_encoded = [](const Operand& operand) { return operand.encoded; };
    entry.quantizes =
        IsOrigin(draft, entry) && !std::ranges::all_of(plan.Destinations(entry), is_encoded);
    entry.computes |= plan.UsesCodec(entry);
    entry.opcode = OpcodeOf(plan, entry);
  }
}

}  // namespace hccl
