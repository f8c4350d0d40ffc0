// What a failed call on a CUDA stream does to the work behind it. The call's output is undefined,
// and a program that waits with CUDA's own calls cannot see that. So until the program has read the
// error, later calls fail too, and a stream that holds on failure does not even go on.
//
// hccl never learns on which stream a graph is launched. Wherever a replay is the failed call or
// the later one, all streams of the CUDA context therefore count as one.
#pragma once

#include <list>
#include <memory>

#include "cuda/stream_gate.h"
#include "scheduler/device_stream.h"

namespace hccl::cuda {

struct CommunicatorFailures;
struct ContextFailures;
struct Failure;

// One stream's view of the failures. It lives as long as the stream, or a graph captured on it.
class StreamFailures {
 public:
  StreamFailures(uint64_t context_id, bool holds);

  // Whether a call on this stream, other than a replay, has an error that has not been read.
  bool HasUnread() const;
  // Marks the errors of a drained stream as read. Returns the error of a failed replay, because the
  // stream's completion counter does not record those.
  Status MarkRead();

 private:
  friend class FailureTracker;

  ContextFailures& context_;
  const bool holds_;
  uint64_t read_at_ = 0;  // Guarded by the mutex in the source file.
};

// Applies those rules to one launch. It must be destroyed before its gate.
class FailureTracker {
 public:
  FailureTracker(StreamGate& gate, const StreamRequest& request,
                 std::shared_ptr<StreamFailures> stream, bool captured,
                 std::chrono::milliseconds stream_timeout);
  FailureTracker(const FailureTracker&) = delete;
  ~FailureTracker();

  // Logs, once for each communicator, that a graph was launched after its failure or its end.
  void WarnOfReplay(const Status& cause);

  // The gate calls these.

  void NoLongerPending();
  // It opens the gate, now or once the stream is released.
  void OnFailure();
  // An unread error of work that may have written this launch's input.
  Status EarlierFailure() const;
  // How long the stream may take to reach the launch.
  std::chrono::milliseconds timeout() const;

 private:
  StreamGate& gate_;
  // These are read only when the launch fails, and outlive that. A replay has another counter, and
  // never reads this one.
  const Runner& runner_;
  const CompletionCounter& completions_;
  const std::shared_ptr<StreamFailures> stream_;
  // It applies to a launch without a communicator.
  const std::chrono::milliseconds stream_timeout_;
  // It is null for a stream wait, write or callback.
  std::shared_ptr<CommunicatorFailures> communicator_;
  uint64_t made_at_ = 0;
  bool pending_ = false;       // The context counts this launch as pending.
  std::list<Failure> record_;  // Allocated now, so that a failure needs no memory.
};

// Whether a stream of the context is held, or has a pending call other than a replay. To wait for
// the whole device could then deadlock, since that stream may depend on the program's next call.
bool HasBlockedStream(uint64_t context_id);

}  // namespace hccl::cuda
