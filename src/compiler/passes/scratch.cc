#include "compiler/passes/scratch.h"

#include <algorithm>
#include <map>

#include "base/status.h"

namespace hccl {

ScratchLayout::ScratchLayout(const Schedule& schedule, const Collective& call) {
  temporaries_.reserve(schedule.temporaries().size());
  for (const Chunks& whole : schedule.temporaries()) {
    temporaries_.push_back(
        {whole, IsPartial(call, whole.content), ElementBytes(call, whole.content)});
  }
  if (!temporaries_.empty()) Place(schedule);
}

// A temporary takes the place of a dead one of its size in its subgraph. Sharing between subgraphs
// would make them wait for each other.
void ScratchLayout::Place(const Schedule& schedule) {
  const std::vector<Step>& steps = schedule.steps();
  const auto each_temporary = [&](const Step& step, const auto& visit) {
    for (const auto* side : {&step.sources, &step.destinations}) {
      for (const Chunks& chunks : *side) {
        if (chunks.space == Space::kScratch) visit(temporaries_[chunks.id]);
      }
    }
  };
  for (int i = 0; i < std::ssize(steps); ++i) {
    each_temporary(steps[i], [&](Temporary& temporary) { temporary.last_step = i; });
  }

  std::multimap<std::pair<int, uint64_t>, uint64_t> vacant;  // Offsets by subgraph and size.
  for (int i = 0; i < std::ssize(steps); ++i) {
    const int subgraph = steps[i].subgraph;
    each_temporary(steps[i], [&](Temporary& temporary) {
      if (temporary.subgraph == subgraph) return;
      HCCL_CHECK(temporary.subgraph < 0);
      temporary.subgraph = subgraph;
      const auto place = vacant.extract({subgraph, temporary.units()});
      temporary.offset = place ? place.mapped() : std::exchange(units_, units_ + temporary.units());
    });
    each_temporary(steps[i], [&](Temporary& temporary) {
      if (temporary.last_step != i) return;
      temporary.last_step = -1;
      vacant.insert({{subgraph, temporary.units()}, temporary.offset});
    });
  }
}

Operand ScratchLayout::OperandOf(const Chunks& chunks) const {
  const Temporary& temporary = temporaries_[chunks.id];
  const int chunks_before = chunks.block + chunks.part - temporary.whole.part;
  return {
      .index = static_cast<uint32_t>(temporary.offset + chunks_before * temporary.element_bytes),
      .space = Space::kScratch,
      .partial = temporary.partial,
      .stride = static_cast<uint32_t>(chunks.stride)};
}

}  // namespace hccl
