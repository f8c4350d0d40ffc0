// Ties a launch to a device's stream. The launch waits until the stream has reached it, and the
// stream waits until the launch has ended. Only the thread that holds the launch's runner calls a
// gate, and no call may block.
#pragma once

#include <cstdint>

#include "base/status.h"
#include "offload/sleep.h"

namespace hccl {

class Gate {
 public:
  // The stream and the launch take turns, a segment at a time.
  struct Segments {
    uint64_t count = 1;
    // Each runs this many of the plan's iterations, in whole batches. With 0, it runs all of them
    // on the launch's buffers as they are, and the rest has no meaning.
    uint64_t iterations = 0;
    // The launch's buffers then lie in the first of `slots` slots, which segments use in turn. A
    // slot holds only its segment's part of each block, `pitch` elements apart.
    uint64_t pitch = 0;
    uint64_t slots = 1;
    uint64_t slot_bytes = 0;
  };

  // These are set before the launch is submitted.
  Segments segments;
  bool on_device = false;  // The launch's buffers are the device's own.
  bool captured = false;   // Each replay of a device's graph submits the launch anew.

  virtual bool Reached(uint64_t segment) const = 0;
  // Returns an unread error of work that may have written the launch's input.
  virtual Status EarlierFailure() const = 0;
  // Returns an error if the stream will never reach the launch, or has not within the timeout.
  virtual Status Check(bool started) = 0;
  // The stream wakes nobody, so a thread that waits for it has to poll.
  virtual void LimitSleep(Sleeper& sleeper) = 0;

  // Tells the stream that a segment other than the last has run.
  virtual void EndSegment() = 0;
  // The gate may be destroyed as soon as one of these two has released the stream.
  virtual void End() = 0;
  virtual void Fail() = 0;

 protected:
  ~Gate() = default;
};

}  // namespace hccl
