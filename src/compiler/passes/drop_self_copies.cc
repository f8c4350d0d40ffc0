#include "compiler/passes/passes.h"

namespace hccl {

void DropSelfCopies(Draft& draft) {
  const Collective& call = draft.plan.call;
  // A rank's own block must become what the others have received.
  const bool quantizes =
      Encodes(call) && (call.kind == Kind::kAllGather || call.kind == Kind::kBroadcast);
  if (!call.in_place || IsScaled(call, Space::kInput) || quantizes) return;
  const Aliasing aliasing = AliasingOf(draft.plan);
  std::erase_if(draft.schedule.steps(), [&](const Step& step) {
    const Chunks& from = step.sources[0];
    const Chunks& into = step.destinations[0];
    return step.sources.size() == 1 && from.space == Space::kInput &&
           into.space == Space::kOutput &&
           from.block + aliasing.input_block == into.block + aliasing.output_block;
  });
}

}  // namespace hccl
