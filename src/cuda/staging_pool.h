// The staging memory that the streams of a CUDA context share. A block serves any stream once the
// last one has finished with it, so pinned memory grows with the streams that are busy at one time,
// and not with all that have ever had a call.
#pragma once

#include <cstdint>

#include "cuda/pinned.h"

namespace hccl::cuda {

// A stream, as the word to which it writes each group's number once that group has ended.
using ProgressWord = const uint64_t*;

// At least `bytes` for that group of the stream, whose context is current. It pins a block of
// `bytes` if none is free.
StatusOr<std::byte*> BorrowStaging(ProgressWord stream, uint64_t group, size_t bytes,
                                   HostHeap heap);
// The stream's word does not show when its blocks are free, so no other stream gets them.
void ReserveStaging(ProgressWord stream);
// For a stream that has ended. The blocks that it was the last to use become spare pinned memory.
void ReturnStaging(ProgressWord stream);

}  // namespace hccl::cuda
