// Finds out whether a new link carries frames, before anything depends on it.
//
// This is a three-way handshake: the dialer sends a frame, the answerer sends one back, and the
// dialer confirms with a third. Only the dialer decides, so if it abandons the link, the answerer
// cannot have begun to use it.
#pragma once

#include <optional>

#include "base/running_clock.h"
#include "transport/link.h"

namespace hccl {

class LinkProbe {
 public:
  // The link has started, and nobody else uses `lane` meanwhile.
  LinkProbe(Link& link, Lane& lane, size_t slot_bytes, bool dialer, RunningClock::duration timeout);

  // Returns true once the link may be used, or why it is of no use. The caller polls and flushes
  // the transport in between.
  StatusOr<bool> Advance();

 private:
  bool Step();

  Link& link_;
  Lane& lane_;
  const size_t frame_bytes_;
  const bool dialer_;
  const RunningClock::duration timeout_;
  int frames_ = 0;  // Counts the frames sent and received.
  std::optional<RunningClock::time_point> deadline_;
};

}  // namespace hccl
