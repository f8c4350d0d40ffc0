// The staging memory that the streams of a CUDA context share. A block serves any stream once the
// last one has finished with it, so pinned memory grows with the streams that are busy at one time,
// and not with all that have ever had a call.
#pragma once

#include <cstdint>

#include "cuda/pinned.h"

namespace hccl::cuda {

// The pool identifies a stream by the word to which it writes each group's number once that group
// has ended.
using ProgressWord = const uint64_t*;

// Returns at least `bytes` for that group of the stream, whose context must be current. It pins a
// new block if none is free.
StatusOr<std::byte*> AcquireStaging(ProgressWord stream, uint64_t group, size_t bytes,
                                    HostHeap heap);
// Keeps the stream's blocks from other streams, because after a failure its progress word no longer
// shows when they are free.
void ReserveStaging(ProgressWord stream);
// Moves the blocks that an ended stream was the last to use to the cache of pinned memory.
void ReleaseStaging(ProgressWord stream);

}  // namespace hccl::cuda
