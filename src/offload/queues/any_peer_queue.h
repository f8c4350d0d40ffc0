// The receives from any peer with one tag. Each becomes a receive from a peer whose message has
// begun to arrive.
#pragma once

#include <functional>

#include "offload/queue.h"
#include "transport/link_set.h"

namespace hccl {

class AnyPeerQueue final : public Queue {
 public:
  // `queue_of` gives the queue of a receive from one peer, or null if there is none.
  AnyPeerQueue(LinkSet& links, std::function<const Queue*(const OpDescriptor&)> queue_of)
      : links_(links), queue_of_(std::move(queue_of)) {}

  Progress Advance(Task& task) override;
  // It names no peer until all have gone.
  std::vector<int> AwaitedPeers() const override;

 private:
  LinkSet& links_;
  const std::function<const Queue*(const OpDescriptor&)> queue_of_;
  size_t next_ = 0;  // Peers take turns, so that a busy one cannot starve the rest.
};

}  // namespace hccl
