// Chooses, by timing real frames, how the frames of a shared-memory lane are copied.
//
// Now and then the receiver asks for each method in turn. Both ends time their part of those
// frames, and the receiver then asks for the method with the least sum. It has to be repeated,
// because threads migrate and hypervisors move cores. The method never changes the bytes.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <utility>

#include "base/copy_method.h"

namespace hccl {

class CopyTuner {
 public:
  // Frames below 8 KiB, those below 32 KiB and larger ones are tuned apart.
  static constexpr size_t kSizeClasses = 3;
  // A trial's first frames are not counted, since their buffers were last written by another
  // method.
  static constexpr int kWarmUpFrames = 16;
  static constexpr int kCountedFrames = 15;
  // Trials then take about 2% of the frames.
  static constexpr int kFramesBetweenTrials = 4096;

  struct alignas(2) Request {
    CopyMethod method = CopyMethod::kVector;
    bool is_timed = false;

    bool operator==(const Request&) const = default;
  };
  // They lie in shared memory, and are only advice, so no access needs an ordering.
  using Requests = std::array<std::atomic<Request>, kSizeClasses>;

  // It travels with a frame, and says how the sender filled it.
  struct Stamp {
    Request request;
    bool is_copy = false;  // False for a frame that was filled otherwise, such as by a reduction.
    float ns = 0;
  };

  CopyTuner(const Requests& peers, Requests& own) : peers_(peers), own_(own) {}

  // The sender calls these around its copy into the reserved buffer, and then sends the stamp.
  CopyMethod BeginWrite(size_t size);
  void EndWrite();
  Stamp TakeStamp() { return std::exchange(stamp_, {}); }

  // The receiver calls these when it finds a frame, and when it has finished with it.
  void BeginRead(const Stamp& stamp);
  void EndRead(const Stamp& stamp, size_t size);
  // For the receiver's own copy out of a frame. It is never kStreaming, since the caller is about
  // to use the bytes.
  CopyMethod ReadMethod(size_t size) const;

  // What EndRead does once it knows the sum of both ends' times.
  void CountFrame(const Request& request, size_t size, float ns);

 private:
  using Clock = std::chrono::steady_clock;

  struct SizeClass {
    Request request;
    int frames = kFramesBetweenTrials - kWarmUpFrames;  // Under this request.
    std::array<float, kCountedFrames> samples{};        // In nanoseconds for each byte.
    std::array<float, kCopyMethods> medians{};
  };

  static size_t ClassOf(size_t size) { return size < (8 << 10) ? 0 : size < (32 << 10) ? 1 : 2; }
  static float NsSince(Clock::time_point start);
  static Request NextRequest(SizeClass& sizes);

  const Requests& peers_;
  Requests& own_;
  Stamp stamp_;
  Clock::time_point write_start_;
  Clock::time_point read_start_;
  std::array<SizeClass, kSizeClasses> classes_;
};

}  // namespace hccl
