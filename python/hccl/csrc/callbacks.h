// What the backend knows of Python's callbacks, which _futures.py reports as they are attached and
// run.
//
// A callback is *ordered* if its future is that of a collective which the application started, or
// comes from one by `then`. It then has a position in that group's Sequencer. Any other callback,
// such as that of a receive, runs at a time that may differ between the ranks. Holding calls back
// for it could deadlock, as could holding back those of another group. So in those cases the order
// is only checked, not enforced.
#pragma once

#include "sequencer.h"

namespace hccl::pytorch {

// Names the Sequencer entry that completes a future. `sequencer` is null for an unordered future.
struct Origin {
  std::shared_ptr<Sequencer> sequencer;
  Position position = 0;
};

// Makes a future of a list of tensors, which OriginOf knows for as long as it lives.
Future MakeOrderedFuture(const Origin& origin);
Origin OriginOf(const Future& future);

// Describes a callback that is running. It has a sequencer only if it is ordered.
struct RunningCallback : Origin {
  // It is the same on all ranks that attach the same code equally often.
  uint64_t identity = 0;
  // Whether one that was attached earlier has not returned, and is not sure to come first.
  bool may_overtake = false;
};

// These two surround each callback. One with no position is a part of the current one.
void EnterCallback(RunningCallback callback);
void LeaveCallback();
// Returns the innermost callback that runs on this thread, or null.
const RunningCallback* CurrentCallback();

// This thread is about to block until `awaited` has ended, and may be needed for that.
void PrepareToWait(const Origin& awaited);

// Puts a collective that no application makes before the operation's own. If another rank is at a
// call of the application's, the library then reports a mismatch, however alike the two calls are.
// If any rank's callback is `out_of_order`, the operation also fails unless all ranks give the same
// `identity`.
void PrependOrderCheck(Operation& operation, uint64_t identity, bool out_of_order,
                       std::shared_ptr<Communicator> communicator);

// Breaks the group, and throws.
[[noreturn]] void FailOutOfOrder(Communicator& communicator, const std::string& reason);

// Finds the calls of one group that come after others which they were to precede.
class OrderChecker {
 public:
  // It is called for a collective in a callback that the group does not order. It returns false if
  // a callback that was attached later has already started one.
  bool AdmitCollective(Position callback);
  // It is called for each send and receive. It returns false for that of an ordered callback, if a
  // later one with the same peer and tag has been made.
  bool AdmitMessage(const Operation& operation);

 private:
  std::mutex mutex_;
  // The rest is guarded by mutex_.
  Position last_callback_ = 0;
  std::map<std::tuple<c10d::OpType, int, int>, Position> last_messages_;
};

}  // namespace hccl::pytorch
