// What has been captured on one communicator.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "offload/graph.h"

namespace hccl {

class CaptureLedger {
 public:
  // The route of the next captured collective or message. Peers come to the same.
  StatusOr<Route> NextRoute(const Launch& launch) {
    const auto* message = std::get_if<PointToPoint>(&launch.operation);
    const int tag = TagOf(launch.route);
    const bool sends = launch.plan->call.to != kNoRank;
    const MutexLock lock(mutex_);
    uint64_t& captured = message != nullptr ? messages_[{message->peer, sends, tag}] : collectives_;
    if (captured == kMostCaptures) {
      return Error(hcclInvalidUsage, "a communicator can capture such a call at most %d times",
                   kMostCaptures);
    }
    return message != nullptr ? CapturedMessageRoute(tag, captured++)
                              : CapturedCollectiveRoute(captured++);
  }

  void Add(const std::shared_ptr<Graph>& graph) {
    const MutexLock lock(mutex_);
    std::erase_if(graphs_, [](const std::weak_ptr<Graph>& each) { return each.expired(); });
    graphs_.push_back(graph);
  }

  bool HasPendingLaunch() {
    const MutexLock lock(mutex_);
    return std::ranges::any_of(graphs_, [](const std::weak_ptr<Graph>& each) {
      const std::shared_ptr<Graph> graph = each.lock();
      return graph != nullptr && graph->HasPendingRun();
    });
  }

 private:
  Mutex mutex_;
  uint64_t collectives_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::tuple<int, bool, int>, uint64_t> messages_
      ABSL_GUARDED_BY(mutex_);  // By peer, direction and tag.
  std::vector<std::weak_ptr<Graph>> graphs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
