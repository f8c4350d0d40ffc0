#include "nccl/streams.h"

#include <algorithm>
#include <vector>

#include "nccl/entry.h"

namespace hccl::nccl {

StatusOr<StreamCache::Stream> StreamCache::For(const Gpu& gpu, CUstream stream) {
  const cuda::Scope scope(gpu.context);
  HCCL_ASSIGN_OR_RETURN(const uint64_t context_id, cuda::IdOf(gpu.context));
  Key key = {context_id, stream};
  if (stream == CU_STREAM_PER_THREAD) key.thread = std::this_thread::get_id();
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  HCCL_RETURN_IF_ERROR(
      HCCL_CUDA(cuStreamCaptureInfo, stream, &capture, nullptr, nullptr, nullptr, nullptr));
  const bool capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
  if (unsigned long long id = 0; !capturing) {
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamGetId, stream, &id));
    key.id = id;
  }

  std::vector<Stream> evicted;  // Destroyed after the lock is gone.
  const std::lock_guard lock(mutex_);
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    while (entries_.size() >= kCapacity && !capturing) evicted.push_back(TakeOldest());
    hcclStream_t made = nullptr;
    HCCL_RETURN_IF_ERROR(
        Outcome(hcclStreamFromCudaWithFlags(&made, stream, HCCL_STREAM_HOLD_ON_FAILURE)));
    found = entries_.emplace(key, Entry{Stream(made, hcclStreamDestroy)}).first;
  }
  found->second.last_use = ++uses_;
  return found->second.stream;
}

StreamCache::Stream StreamCache::TakeOldest() {
  const auto oldest = std::min_element(
      entries_.begin(), entries_.end(),
      [](const auto& a, const auto& b) { return a.second.last_use < b.second.last_use; });
  return std::move(entries_.extract(oldest).mapped().stream);
}

StatusOr<StreamCache::Stream> StreamCache::ForStartUp(const Gpu& gpu) {
  const cuda::Scope scope(gpu.context);
  HCCL_ASSIGN_OR_RETURN(const uint64_t context_id, cuda::IdOf(gpu.context));
  const std::lock_guard lock(mutex_);
  for (auto [each, end] = for_start_up_.equal_range(context_id); each != end; ++each) {
    if (each->second.use_count() == 1) return each->second;
  }
  CUstream own = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamCreate, &own, CU_STREAM_NON_BLOCKING));
  hcclStream_t made = nullptr;
  const Status status = Outcome(hcclStreamFromCuda(&made, own));
  const Stream stream(made, [own](hcclStream_t wrapper) {
    if (wrapper != nullptr) hcclStreamDestroy(wrapper);
    cuda::driver().cuStreamDestroy(own);
  });
  HCCL_RETURN_IF_ERROR(status);
  return for_start_up_.emplace(context_id, stream)->second;
}

void StreamCache::Clear() {
  decltype(entries_) entries;
  decltype(for_start_up_) for_start_up;
  const std::lock_guard lock(mutex_);
  entries.swap(entries_);
  for_start_up.swap(for_start_up_);
}

}  // namespace hccl::nccl
