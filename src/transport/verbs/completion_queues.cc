#include "transport/verbs/completion_queues.h"

#include <algorithm>

namespace hccl::verbs {
namespace {

// Providers add one and round up to a power of two.
constexpr size_t kFirstEntries = 4095;
// Each poll looks at every queue, so they grow quickly. Four serve three thousand peers.
constexpr size_t kGrowth = 4;

}  // namespace

Status CompletionQueues::Open(const Library& library, const Port& port, const Demand& demand) {
  library_ = &library;
  most_entries_ = port.limits.max_cqe;
  demand_ = demand;
  HCCL_ASSIGN_OR_RETURN(
      channel_, Own(library.create_comp_channel(port.context.get()), library.destroy_comp_channel,
                    "cannot create a completion channel"));
  return FindRoom().status();
}

StatusOr<ibv_cq*> CompletionQueues::FindRoom() {
  const auto entries_for = [&](size_t users) {
    return demand_.shared + users * demand_.per_queue_pair;
  };
  for (const auto& [queue, users] : queues_) {
    if (entries_for(users + 1) <= static_cast<size_t>(queue->cqe)) return queue.get();
  }
  const size_t next =
      queues_.empty() ? kFirstEntries : (queues_.back().queue->cqe + 1) * kGrowth - 1;
  const auto entries = static_cast<int>(std::clamp(next, entries_for(1), most_entries_));
  HCCL_ASSIGN_OR_RETURN(Owned<ibv_cq> queue,
                        Own(library_->create_cq(channel_->context, entries, nullptr, channel(), 0),
                            library_->destroy_cq, "cannot create a completion queue"));
  queues_.push_back({std::move(queue)});
  return queues_.back().queue.get();
}

void CompletionQueues::CountUser(const ibv_cq* queue, int change) {
  for (Entry& each : queues_) {
    if (each.queue.get() == queue) each.users += change;
  }
}

}  // namespace hccl::verbs
