// The rules for where a wire format is used. What it does to values is for CheckData.
#include "compiler/verify/checks.h"

namespace hccl {
namespace {

// Returns the rule that is broken, or null.
const char* WireFault(const Job& job, const Plan& plan, const Wqe& entry) {
  if (!Encodes(plan.call)) return plan.UsesCodec(entry) ? "quantizes in an exact call" : nullptr;
  for (const auto operands : {plan.Sources(entry), plan.Destinations(entry)}) {
    for (const Operand& operand : operands) {
      const bool is_encoded_hop =
          IsLane(operand) && job.exact_group_of[operand.index] != job.exact_group_of[plan.rank];
      if (operand.encoded == is_encoded_hop) continue;
      return is_encoded_hop ? "is exact on a hop of the wire tier"
                            : "encodes what is no hop of the wire tier";
    }
  }
  if (!plan.SendsEncoded(entry)) return nullptr;
  if (entry.zero_copy) return "lets a peer that expects encoded bytes read exact ones in place";
  return entry.multicast ? "shares one buffer with a peer that expects encoded bytes" : nullptr;
}

}  // namespace

Status CheckWire(const Job& job) {
  for (const Plan& plan : job.plans) {
    // The other counts of a size class get slices that are multiples of the grain, or the largest.
    const Slicing& slicing = plan.slicing;
    for (const uint64_t elements :
         {slicing.slice, uint64_t{slicing.grain}, uint64_t{slicing.largest}}) {
      if (!Encodes(plan.call) || elements % kWireGroup == 0) continue;
      return Counterexample(
          "bad encoding: rank %d may cut slices of %d values, which splits a group of %d",
          plan.rank, elements, kWireGroup);
    }
    for (uint32_t index = 0; index < plan.entries.size(); ++index) {
      if (const char* fault = WireFault(job, plan, plan.entries[index])) {
        return Counterexample("bad encoding: an entry %s\n  %s", fault,
                              job.Show({plan.rank, index}));
      }
    }
  }
  return OkStatus();
}

}  // namespace hccl
