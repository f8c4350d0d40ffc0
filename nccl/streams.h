// hccl's streams for the application's CUDA streams, which all communicators share.
#pragma once

#include <map>

#include "base/mutex.h"
#include "nccl/gpu.h"
#include "nccl/stream_cache.h"

namespace hccl::nccl {

class Streams {
 public:
  // A default stream is that of `gpu`, whichever GPU is current. A program for NCCL may never ask
  // for errors, so the stream is held if a call on it fails.
  StatusOr<SharedStream> For(const Gpu& gpu, CUstream stream);
  // Returns a stream of `gpu` that no other thread uses, for the trial copies of start-up.
  StatusOr<SharedStream> ForStartUp(const Gpu& gpu);
  void Clear();

 private:
  StreamCache cache_;
  Mutex mutex_;
  // The key is the id of the stream's context.
  std::multimap<uint64_t, SharedStream> for_start_up_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl::nccl
