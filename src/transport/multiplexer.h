// Carries any number of routes to one peer over two lanes of its link.
//
// Frames are read in place for as long as receives want them in arrival order. A frame that would
// block the head of the line is copied to its route's queue of unexpected frames, like MPI's
// unexpected messages. Each route has its own credits, and all share a budget of bytes. A sender
// that has spent the budget sends only on routes where the receiver reports a posted receive. So
// every frame can be buffered, and no route ever blocks another.
#pragma once

#include <memory>
#include <vector>

#include "base/hash_map.h"
#include "transport/link.h"
#include "transport/route.h"

namespace hccl {

class Multiplexer {
 public:
  // While this much has been sent and not received, a further send waits for its own receive.
  static constexpr size_t kBudgetBytes = size_t{256} << 20;

  Multiplexer(Lane& frames, Lane& credits, int slots);
  ~Multiplexer();

  // Each direction of a route serves one run at a time, and both ends see the same runs.
  Lane& Open(Route route, bool sends, bool receives);
  void Close(Lane& lane, bool sends, bool receives);
  // Whether a frame waits on the route. It makes no system call.
  bool HasFrame(Route route);
  // Returns the label of each route's oldest unread frame, with its `route` field set.
  std::vector<Label> Unread();
  // Moves all frames that have arrived to the unexpected queues, and returns whether there were
  // any.
  bool BufferAllUnexpected();

  // Flush, Poll and PrepareToSleep work like Transport's, and are needed only while in_use().
  bool in_use() const { return open_ > 0 || credits_are_due_; }
  void Flush() {
    if (credits_are_due_) SendCredits();
  }
  bool Poll();
  bool PrepareToSleep() { return !BufferAllUnexpected() && !TakeCredits(); }

 private:
  class VirtualLane;
  struct Credit {
    Route route;
    uint32_t bytes;
    uint16_t frames;
    uint16_t recv_posted;  // Nonzero if the route is exempt from the budget from now on.
  };

  VirtualLane& LaneOf(Route route);
  void ForgetIdleLanes();

  const Frame* HeadFor(const VirtualLane& lane, PeekMode mode);
  bool BufferUnexpected(const Frame& frame);

  void AddCredit(VirtualLane& lane, size_t bytes);
  void SetRecvPosted(VirtualLane& lane, bool recv_posted);
  void QueueCredit(VirtualLane& lane);
  void SendCredits();
  bool TakeCredits();

  Lane& frames_;
  Lane& credits_;
  const int slots_;
  HashMap<Route, std::unique_ptr<VirtualLane>> lanes_;
  size_t forget_at_;  // The number of lanes at which idle ones are forgotten.
  int open_ = 0;

  bool head_blocked_ = false;  // A lane has found another route's frame at the head.
  int idle_polls_ = 0;
  size_t unexpected_bytes_ = 0;
  bool under_pressure_ = false;  // So much is buffered that the peer may have spent its budget.
  std::vector<std::vector<std::byte>> spare_buffers_;

  size_t outstanding_bytes_ = 0;  // Sent, and not yet credited.

  std::vector<VirtualLane*> owing_;
  size_t owed_bytes_ = 0;
  bool credits_are_due_ = false;
};

}  // namespace hccl
