#include "offload/queues/any_peer_queue.h"

#include <algorithm>

namespace hccl {
namespace {

// Whether the queue's first receive is running or could be, and so has a claim to the next message.
bool HasReadyTask(const Queue* queue) {
  const Task* next = queue != nullptr ? queue->head : nullptr;
  if (next == nullptr || queue->running) return next != nullptr;
  return next->IsDue() && (next->gate == nullptr || next->gate->Reached(0));
}

}  // namespace

Progress AnyPeerQueue::Advance(Task& task) {
  const std::vector<int>& peers = links_.linked();
  OpDescriptor receive = task.op;
  for (size_t tried = 0; tried < peers.size(); ++tried) {
    receive.peer = peers[next_++ % peers.size()];
    if (!links_.HasFrame(receive.peer, receive.route) || HasReadyTask(queue_of_(receive))) continue;
    task.op = receive;
    if (int* source = std::get<SourceRank>(task.extra).address) *source = receive.peer;
    return Progress::kRequeue;
  }
  return Progress::kBlocked;
}

// The wait is hopeless only when every peer's link is broken, and a peer with no link has to be
// asked for one to find that out. One live peer is enough, so the number asked starts at one, and
// doubles for as long as they turn out to be gone.
std::vector<int> AnyPeerQueue::AwaitedPeers() const {
  const int rank = links_.rank();
  const int ranks = links_.ranks();
  const auto is_live = [&](int peer) { return peer != rank && links_.Health(peer).ok(); };
  if (ranks == 1 || std::ranges::any_of(links_.linked(), is_live)) return {};
  int gone = 0;
  int asked = 0;
  for (int step = 1; step < ranks && asked <= gone; ++step) {
    const int peer = (rank + step) % ranks;
    ++(is_live(peer) ? asked : gone);
    links_.Want(peer);
  }
  return asked > 0 ? std::vector<int>() : std::vector{(rank + 1) % ranks};
}

}  // namespace hccl
