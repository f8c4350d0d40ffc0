// A CUDA stream's part in one launch: what it does before and after each of the gate's segments.
//
// This base has one segment, and copies whole the launch's arguments that lie on a GPU.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "comm/device_stream.h"
#include "cuda/driver/driver.h"
#include "cuda/failure_tracker.h"

namespace hccl::cuda {

class Passage {
 public:
  // How little staging memory to take. Each is slower than the one before.
  enum class Thrift : uint8_t { kNone, kReuseSlots, kSmallSlots, kOneSlot };

  // Chooses the path. The stream's context is current.
  static StatusOr<std::unique_ptr<Passage>> For(const StreamRequest& request, bool captured);

  explicit Passage(const Launch& launch);
  virtual ~Passage() = default;

  // Cuts the launch into segments, and gives the staging bytes that they need. With `whole`, it
  // would rather use no slot twice, so that it never waits for the stream once it has started.
  virtual size_t Fit(Thrift thrift, bool whole);
  // Points the launch to the staging memory, and to the gate.
  virtual void Place(std::byte* staging, Launch& launch);

  virtual Status Before(uint64_t segment, CUstream stream);
  virtual Status After(uint64_t segment, CUstream stream);
  // How far the call is once the segment has run, in a unit that all of its ranks share.
  virtual uint64_t Reach(uint64_t segment) const { return segment; }

  Gate gate;
  std::optional<FailureTracker> tracker;
  CUdeviceptr words_on_device = 0;

 protected:
  Passage() = default;  // With nothing to copy.

  static size_t Aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }
  static Status Copy(void* to, const void* from, size_t bytes, CUstream stream);

 private:
  struct Mirror {
    std::byte* on_gpu;
    size_t bytes;
    bool read;
    bool written;
    std::byte* staged = nullptr;
  };

  void Reflect(const void* pointer, size_t bytes, bool read, bool written);
  template <typename T>
  void Redirect(T*& pointer) const;

  absl::InlinedVector<Mirror, 1> mirrors_;
};

}  // namespace hccl::cuda
