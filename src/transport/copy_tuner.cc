#include "transport/copy_tuner.h"

#include <algorithm>

namespace hccl {

static_assert(CopyTuner::Requests::value_type::is_always_lock_free);

// The fence waits for the stores, which would otherwise finish after the clock is read.
float CopyTuner::NsSince(Clock::time_point start) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return std::chrono::duration<float, std::nano>(Clock::now() - start).count();
}

CopyMethod CopyTuner::BeginWrite(size_t size) {
  stamp_ = {.request = peers_[ClassOf(size)].load(std::memory_order_relaxed), .is_copy = true};
  if (stamp_.request.is_timed) write_start_ = Clock::now();
  return stamp_.request.method;
}

void CopyTuner::EndWrite() {
  if (stamp_.request.is_timed) stamp_.ns = NsSince(write_start_);
}

void CopyTuner::BeginRead(const Stamp& stamp) {
  if (stamp.request.is_timed) read_start_ = Clock::now();
}

void CopyTuner::EndRead(const Stamp& stamp, size_t size) {
  if (!stamp.is_copy) return;
  CountFrame(stamp.request, size, stamp.request.is_timed ? stamp.ns + NsSince(read_start_) : 0);
}

CopyMethod CopyTuner::ReadMethod(size_t size) const {
  const CopyMethod method = classes_[ClassOf(size)].request.method;
  return method == CopyMethod::kStreaming ? CopyMethod::kVector : method;
}

void CopyTuner::CountFrame(const Request& request, size_t size, float ns) {
  SizeClass& sizes = classes_[ClassOf(size)];
  if (request != sizes.request) return;  // It was sent before the sender saw the request.
  const int frame = sizes.frames++;
  if (request.is_timed && frame >= kWarmUpFrames) {
    sizes.samples[frame - kWarmUpFrames] = ns / static_cast<float>(size);
  }
  if (sizes.frames < (request.is_timed ? kWarmUpFrames + kCountedFrames : kFramesBetweenTrials)) {
    return;
  }
  sizes.frames = 0;
  sizes.request = NextRequest(sizes);
  own_[ClassOf(size)].store(sizes.request, std::memory_order_relaxed);
}

CopyTuner::Request CopyTuner::NextRequest(SizeClass& sizes) {
  if (!sizes.request.is_timed) return {.method = CopyMethod{0}, .is_timed = true};
  // The median ignores the frames during which either end lost its core.
  const auto tried = static_cast<size_t>(sizes.request.method);
  std::ranges::sort(sizes.samples);
  sizes.medians[tried] = sizes.samples[kCountedFrames / 2];
  if (tried + 1 < kCopyMethods) return {static_cast<CopyMethod>(tried + 1), /*is_timed=*/true};
  return {static_cast<CopyMethod>(std::ranges::min_element(sizes.medians) - sizes.medians.begin())};
}

}  // namespace hccl
