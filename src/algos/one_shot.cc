// One-shot allreduce: everyone sends everything to everyone, and reduces it all. One round, for
// small messages. A barrier is an allreduce of nothing.
#include "algos/catalog.h"
#include "algos/phases.h"

namespace hccl {
namespace one_shot {
namespace {

void AllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide({.repeats_reductions = true, .sends_results = false});
  const auto all_of_it = [&](int /*rank*/) { return s.Input(); };
  DirectReduceScatter(s, group, all_of_it, s.Output());
}

}  // namespace
}  // namespace one_shot

std::vector<Algorithm> OneShotAlgorithms() {
  using namespace one_shot;
  return {{"oneshot", Kind::kAllReduce, AllReduce, kFoldsInRankOrder},
          {"oneshot", Kind::kBarrier, AllReduce}};
}

}  // namespace hccl
