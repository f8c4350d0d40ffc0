// The work that a CUDA stream does for one launch, before and after each of the gate's segments.
//
// The base class has one segment, and stages each argument that is on a GPU as a whole.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "cuda/driver/driver.h"
#include "cuda/failure_tracker.h"
#include "scheduler/device_stream.h"

namespace hccl::cuda {

class StreamOp {
 public:
  // The staging strategy. Each needs less memory than the one before it, and is slower.
  enum class Strategy : uint8_t { kFastest, kReuseSlots, kSmallSlots, kOneSlot };

  // Chooses the path. The stream's context is current.
  static StatusOr<std::unique_ptr<StreamOp>> For(const StreamRequest& request, bool captured);

  explicit StreamOp(const Launch& launch);
  virtual ~StreamOp() = default;

  // Cuts the launch into segments, and returns the staging bytes that they need. With `whole` it
  // prefers a slot for each segment, so that the launch never waits for the stream once it has
  // started.
  virtual size_t PlanSegments(Strategy strategy, bool whole);
  // Points the launch to the staging memory, and to the gate.
  virtual void Place(std::byte* staging, Launch& launch);

  virtual Status Before(uint64_t segment, CUstream stream);
  virtual Status After(uint64_t segment, CUstream stream);
  // How far the call is once the segment has run, in a unit that all of its ranks share.
  virtual uint64_t ProgressAfter(uint64_t segment) const { return segment; }

  StreamGate gate;
  std::optional<FailureTracker> tracker;
  CUdeviceptr words_on_device = 0;

 protected:
  StreamOp() = default;  // This form stages no arguments.

  static size_t Aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }
  static Status Copy(void* to, const void* from, size_t bytes, CUstream stream);

 private:
  struct StagedArgument {
    std::byte* on_gpu;
    size_t bytes;
    bool read;
    bool written;
    std::byte* staged = nullptr;
  };

  void StageIfOnGpu(const void* pointer, size_t bytes, bool read, bool written);
  template <typename T>
  void Redirect(T*& pointer) const;

  absl::InlinedVector<StagedArgument, 1> arguments_;
};

}  // namespace hccl::cuda
