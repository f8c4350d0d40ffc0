// Where a provider cannot wake a rank, its peers do so by a note on the side channel. This keeps
// track of whether each end of a link may be asleep, so that an end that is awake costs its peer no
// system call.
//
// An end is taken to be asleep until it sends a message, and again once it has sent a sleep notice.
// A message may cross a notice, and three rules keep that from losing a wake-up:
// - After it posts without a wake-up, the sender reads its completion queue, to see any notice.
// - A notice counts the messages received, and the sender wakes a peer that lacks some.
// - If the notice came later than that reading, the message was already under way. So the sleeper
//   polls on a timer for a while after its notice has completed, as it does after a wake-up.
#pragma once

#include <cstdint>
#include <utility>

namespace hccl::ofi {

// A phase counts an end's changes of state, because messages may be reordered. It is odd while the
// end is awake.
class SleepPhases {
 public:
  uint32_t own() const { return own_; }
  uint32_t own_once_awake() const { return own_ | 1; }
  bool has_announced_sleep() const { return own_ > 0 && own_ % 2 == 0; }
  bool peer_may_sleep() const { return peer_ % 2 == 0; }

  // These two return whether the state has changed.
  bool Wake() { return Enter(own_once_awake()); }
  bool Sleep() { return Enter(own_ + own_ % 2); }
  void HearOfPeer(uint32_t phase) {
    if (static_cast<int32_t>(phase - peer_) > 0) peer_ = phase;
  }

 private:
  bool Enter(uint32_t phase) { return std::exchange(own_, phase) != phase; }

  uint32_t own_ = 0;
  uint32_t peer_ = 0;
};

}  // namespace hccl::ofi
