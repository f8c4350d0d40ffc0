#include "nccl/streams.h"

#include "nccl/entry.h"

namespace hccl::nccl {

StatusOr<SharedStream> Streams::For(const Gpu& gpu, CUstream stream) {
  const cuda::Scope scope(gpu.context);
  HCCL_ASSIGN_OR_RETURN(const uint64_t context_id, cuda::IdOf(gpu.context));
  StreamCache::Key key = {context_id, stream};
  if (stream == CU_STREAM_PER_THREAD) key.thread = std::this_thread::get_id();
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  HCCL_RETURN_IF_ERROR(
      HCCL_CUDA(cuStreamCaptureInfo, stream, &capture, nullptr, nullptr, nullptr, nullptr));
  if (unsigned long long id = 0; capture == CU_STREAM_CAPTURE_STATUS_NONE) {
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamGetId, stream, &id));
    key.id = id;
  }
  SharedStream wrapper;
  HCCL_RETURN_IF_ERROR(Outcome(cache_.Find(key, HCCL_STREAM_HOLD_ON_FAILURE, wrapper)));
  return wrapper;
}

StatusOr<SharedStream> Streams::ForStartUp(const Gpu& gpu) {
  const cuda::Scope scope(gpu.context);
  HCCL_ASSIGN_OR_RETURN(const uint64_t context_id, cuda::IdOf(gpu.context));
  const MutexLock lock(mutex_);
  for (auto [each, end] = for_start_up_.equal_range(context_id); each != end; ++each) {
    if (each->second.use_count() == 1) return each->second;
  }
  CUstream own = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamCreate, &own, CU_STREAM_NON_BLOCKING));
  hcclStream_t made = nullptr;
  const Status status = Outcome(hcclStreamFromCuda(&made, own));
  const SharedStream stream(made, [own](hcclStream_t wrapper) {
    if (wrapper != nullptr) hcclStreamDestroy(wrapper);
    cuda::driver().cuStreamDestroy(own);
  });
  HCCL_RETURN_IF_ERROR(status);
  return for_start_up_.emplace(context_id, stream)->second;
}

void Streams::Clear() {
  cache_.Clear();
  decltype(for_start_up_) for_start_up;
  const MutexLock lock(mutex_);
  for_start_up.swap(for_start_up_);
}

}  // namespace hccl::nccl
