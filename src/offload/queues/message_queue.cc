#include "offload/queues/message_queue.h"

#include <algorithm>

namespace hccl {

// The wait is hopeless only when every peer's link is broken, and a peer with no link has to be
// asked for one to find that out. One live peer is enough, so the number asked starts at one, and
// doubles for as long as they turn out to be gone.
std::vector<int> AnyPeerQueue::AwaitedPeers(const Task& task) const {
  const Plan& plan = *task.launch.plan;
  const auto is_live = [&](int peer) { return peer != plan.rank && links_.Health(peer).ok(); };
  if (plan.ranks == 1 || std::ranges::any_of(links_.linked(), is_live)) return {};
  int gone = 0;
  int asked = 0;
  for (int step = 1; step < plan.ranks && asked <= gone; ++step) {
    const int peer = (plan.rank + step) % plan.ranks;
    ++(is_live(peer) ? asked : gone);
    links_.Want(peer);
  }
  return asked > 0 ? std::vector<int>() : std::vector{(plan.rank + 1) % plan.ranks};
}

}  // namespace hccl
