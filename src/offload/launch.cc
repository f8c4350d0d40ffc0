#include "offload/launch.h"

#include <algorithm>

#include "offload/graph.h"

namespace hccl {

bool Launch::UsesMemory(absl::FunctionRef<bool(const void*)> matches) const {
  const auto any = [&](std::initializer_list<const void*> addresses) {
    return std::ranges::any_of(addresses,
                               [&](const void* each) { return each != nullptr && matches(each); });
  };
  const auto any_node = [&](const Graph& graph) {
    return std::ranges::any_of(
        graph.nodes(), [&](const Graph::Node& node) { return node.launch.UsesMemory(matches); });
  };
  if (const auto* wait = std::get_if<ValueWait>(&operation)) return any({wait->word});
  if (const auto* write = std::get_if<ValueWrite>(&operation)) return any({write->word});
  if (const auto* run = std::get_if<GraphRun>(&operation)) return any_node(*run->graph);
  if (const auto* trigger = std::get_if<Trigger>(&operation)) {
    return any({trigger->trigger, trigger->done}) ||
           (trigger->graph->HasPendingRun() && any_node(*trigger->graph));
  }
  if (gate != nullptr && gate->on_device) return false;
  if (const auto* access = std::get_if<Access>(&operation)) {
    return access->bytes > 0 && any({input, output});
  }
  const auto* message = std::get_if<PointToPoint>(&operation);
  const auto* scalar = std::get_if<Scalar>(&operation);
  if (message == nullptr && scalar == nullptr) return false;
  if (any({message != nullptr ? message->source : scalar->address})) return true;
  if (blocks != nullptr && blocks->dynamic) {
    const BlockLayout::Dynamic& dynamic = *blocks->dynamic;
    return any({input, output, dynamic.send_counts, dynamic.send_offsets, dynamic.receive_counts});
  }
  // A buffer that the call does not use may be any pointer.
  const BlockCounts used = BlocksOf(plan->call, plan->rank, plan->ranks);
  return (blocks != nullptr ? blocks->longest : count) > 0 &&
         any({used.input > 0 ? input : nullptr, used.output > 0 ? output : nullptr});
}

}  // namespace hccl
