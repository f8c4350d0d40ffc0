// Owns a group's side streams, and submits its operations to a GPU's streams. It
// knows CUDA only through c10's device-generic interfaces, so it also builds for a PyTorch without
// it.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <map>
#include <span>
#include <unordered_map>

#include "operation.h"

namespace hccl::pytorch {

constexpr std::chrono::microseconds kGpuPollPeriod{100};

c10::Stream CurrentStream(c10::Device device);
// Makes the later work of `follower` wait for the earlier work of `leader`.
void Order(const c10::Stream& leader, const c10::Stream& follower);

class GpuQueue : public std::enable_shared_from_this<GpuQueue> {
 public:
  explicit GpuQueue(std::shared_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  Communicator& communicator() const { return *communicator_; }

  // Returns the stream for asynchronous collectives and batches.
  c10::Stream SideStream(c10::Device device);
  // A lone send or receive gets a stream for its direction, peer and tag, so it holds up no other.
  c10::Stream SideStreamFor(const Operation& operation);

  // Sets up direct copies between GPUs, unless that has been done. All ranks take part.
  void Connect(c10::Device device);
  // Puts the operations on the stream side by side, and after them the copies back. Returns the
  // event of their end.
  std::shared_ptr<c10::Event> Submit(std::span<Operation> operations, const c10::Stream& stream);

  // Returns a function that blocks until the GPU has done its collectives so far, and the current
  // stream's work. That does nothing if the group has not used a GPU.
  std::function<void()> Fence();
  // Returns false at the deadline, or true once the group's work on the GPU has ended or failed.
  bool AwaitIdle(Clock::time_point deadline);

  // If the group has failed and left outputs on the GPU undefined, logs why, and by default ends
  // the process. It must be called before whatever would release the streams.
  void HandleFailure();

 private:
  using Route = std::tuple<c10d::OpType, int, int>;  // A direction, a peer and a tag.

  void HandleFailure(const std::string& reason);
  // These two need mutex_.
  bool IsIdle(const c10::Stream& stream) const;
  bool HasPendingWork() const;
  void Claim(c10::Device device);

  const std::shared_ptr<Communicator> communicator_;
  std::once_flag connected_;
  std::mutex mutex_;
  // The rest is guarded by mutex_.
  std::optional<c10::Device> device_;
  std::optional<c10::Stream> side_stream_;
  std::map<Route, c10::Stream> message_streams_;
  // The end of the last work on each stream, outside a capture.
  std::unordered_map<c10::Stream, std::shared_ptr<c10::Event>> last_ends_;
  bool has_captured_ = false;
  bool has_logged_failure_ = false;
};

}  // namespace hccl::pytorch
