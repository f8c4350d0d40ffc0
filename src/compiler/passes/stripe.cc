#include "compiler/passes/passes.h"

namespace hccl {

int StripesFor(const Collective& call, const Division& division, const Target& target) {
  // Sends and receives have one lane, and alltoallv's counts are not known yet.
  if (target.stripes == 1 || call.kind == Kind::kSendRecv || call.kind == Kind::kAllToAllV)
    return 1;
  const Slicing slicing = SlicingFor(call, division, target).For(SizeClassOf(call.count));
  const uint64_t batches = (slicing.iterations - 1) / (target.slots / 2) + 1;
  return static_cast<int>(
      std::min<uint64_t>(batches, std::min(target.stripes, kChannels / division.channels)));
}

void Stripe(Draft& draft) {
  draft.schedule.Replicate(StripesFor(draft.plan.call, draft.schedule.division(), draft.target));
}

}  // namespace hccl
