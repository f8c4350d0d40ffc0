// Carries any number of routes to one peer over two lanes of its link.
//
// Frames are read where they arrive for as long as they are wanted in that order. One that stands
// in the way is parked in this process's memory. Each route has its own credits, and all share a
// budget of bytes. A sender that has spent the budget sends only on the routes for which the
// receiver says that it waits. So every frame can be parked, and no route ever holds up another.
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
  // The label of each route's oldest unread frame, with that route.
  std::vector<Label> Unread();
  // Parks the frames that have arrived, and returns whether there were any.
  bool ParkAll();

  // These three are as Transport's, and are needed only while the multiplexer is in use.
  bool in_use() const { return open_ > 0 || credits_are_due_; }
  void Flush() {
    if (credits_are_due_) SendCredits();
  }
  bool Poll();
  bool PrepareToSleep() { return !ParkAll() && !TakeCredits(); }

 private:
  class VirtualLane;
  struct Credit {
    Route route;
    uint32_t bytes;
    uint16_t frames;
    uint16_t awaited;  // From now on, whether the route is exempt from the budget.
  };

  VirtualLane& LaneOf(Route route);
  void ForgetIdleLanes();

  const Frame* HeadFor(const VirtualLane& lane, bool may_read_link);
  bool Park(const Frame& frame);

  void Owe(VirtualLane& lane, size_t bytes);
  void SetAwaited(VirtualLane& lane, bool awaited);
  void QueueCredit(VirtualLane& lane);
  void SendCredits();
  bool TakeCredits();

  Lane& frames_;
  Lane& credits_;
  const int slots_;
  HashMap<Route, std::unique_ptr<VirtualLane>> lanes_;
  size_t forget_at_;  // The number of lanes at which idle ones are forgotten.
  int open_ = 0;

  bool starved_ = false;  // A lane has found another's frame at the head.
  int idle_polls_ = 0;
  size_t parked_bytes_ = 0;
  bool crowded_ = false;  // So much is parked that the peer may have spent its budget.
  std::vector<std::vector<std::byte>> spare_buffers_;

  size_t outstanding_bytes_ = 0;  // Sent, and not yet credited.

  std::vector<VirtualLane*> owing_;
  size_t owed_bytes_ = 0;
  bool credits_are_due_ = false;
};

}  // namespace hccl
