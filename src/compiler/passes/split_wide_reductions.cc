#include "compiler/passes/passes.h"

namespace hccl {

namespace {

// The steps that must come before the last of its chain.
size_t ExtraSteps(const Step& step) {
  return step.sources.size() <= kMaxOperands ? 0 : (step.sources.size() - 2) / (kMaxOperands - 1);
}

void WriteChain(const Step& wide, Schedule& schedule, Step* into) {
  const std::span<const Chunks> terms(wide.sources.data(), wide.sources.size());
  Step link = {{terms[0]}, {}, wide.subgraph, wide.era};
  for (const Chunks& term : terms.subspan(1)) {
    if (link.sources.size() == kMaxOperands) {
      const Chunks so_far = schedule.Partial(term);
      link.destinations = {so_far};
      *into++ = link;
      link.sources = {so_far};
    }
    link.sources.push_back(term);
  }
  link.destinations = wide.destinations;
  *into = std::move(link);
}

}  // namespace

// It works in place, from the end, so the steps before the first wide one stay where they are.
void SplitWideReductions(Draft& draft) {
  std::vector<Step>& steps = draft.schedule.steps();
  size_t room = 0;
  for (const Step& step : steps) room += ExtraSteps(step);
  size_t index = steps.size();
  steps.resize(index + room);
  while (room > 0) {
    Step step = std::move(steps[--index]);
    const size_t extra = ExtraSteps(step);
    room -= extra;
    if (extra > 0) {
      WriteChain(step, draft.schedule, &steps[index + room]);
    } else {
      steps[index + room] = std::move(step);
    }
  }
}

}  // namespace hccl
