// What has been captured on one communicator.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "scheduler/graph_commands.h"

namespace hccl {

class CaptureLedger {
 public:
  // Gives a captured collective or message a route of its own. Peers come to the same.
  Status AssignRoute(OpDescriptor& op) {
    const MutexLock lock(mutex_);
    uint64_t& earlier = captured_[{op.type, op.peer, op.index}];
    if (earlier == kMostCaptures) {
      return Error(hcclInvalidUsage, "a communicator can capture such a call at most %d times",
                   kMostCaptures);
    }
    op.route = op.IsMessage() ? CapturedMessageRoute(op.index, earlier++)
                              : CapturedCollectiveRoute(earlier++);
    op.captured = 1;
    return OkStatus();
  }

  void Add(const std::shared_ptr<GraphCommands>& graph) {
    const MutexLock lock(mutex_);
    std::erase_if(graphs_, [](const auto& each) { return each.expired(); });
    graphs_.push_back(graph);
  }

  bool HasPendingLaunch() {
    const MutexLock lock(mutex_);
    return std::ranges::any_of(graphs_, [](const std::weak_ptr<GraphCommands>& each) {
      const std::shared_ptr<GraphCommands> graph = each.lock();
      return graph != nullptr && graph->HasPendingRun();
    });
  }

 private:
  Mutex mutex_;
  // How many calls have been captured, by type, peer and tag.
  std::map<std::tuple<OpDescriptor::Type, int, int>, uint64_t> captured_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<GraphCommands>> graphs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
