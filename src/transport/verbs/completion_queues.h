// A device's completion queues, which share one channel.
//
// A queue must hold a completion for every request that its queue pairs can have outstanding. It is
// never resized, because some versions of bnxt_re hang or corrupt memory in ibv_resize_cq. When the
// queues are full, a larger one is added.
#pragma once

#include <vector>

#include "transport/verbs/port.h"

namespace hccl::verbs {

class CompletionQueues {
 public:
  struct Demand {
    size_t shared = 0;          // Entries for the shared receive queue, which any queue may get.
    size_t per_queue_pair = 0;  // The two together must not exceed the port's max_cqe.
  };

  // `library` and the port's context must outlive this.
  Status Open(const Library& library, const Port& port, const Demand& demand);

  // Returns a queue that has room for one more queue pair.
  StatusOr<ibv_cq*> FindRoom();
  void CountUser(const ibv_cq* queue, int change);

  size_t size() const { return queues_.size(); }
  ibv_cq* operator[](size_t index) const { return queues_[index].queue.get(); }
  ibv_comp_channel* channel() const { return channel_.get(); }

 private:
  struct Entry {
    Owned<ibv_cq> queue;
    size_t users = 0;
  };

  const Library* library_ = nullptr;
  size_t most_entries_ = 0;
  Demand demand_;
  Owned<ibv_comp_channel> channel_;
  std::vector<Entry> queues_;
};

}  // namespace hccl::verbs
