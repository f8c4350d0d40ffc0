// The library's streams for PyTorch's. Each pins memory, so they are kept, and groups share them.
#pragma once

#include <c10/core/Stream.h>

#include "stream_cache.h"  // python/CMakeLists.txt copies it here from nccl/.

namespace hccl::pytorch {

// Says what becomes of work on a GPU when its group fails. The host has gone on by then, and may
// have enqueued an optimizer's step or a checkpoint's copy behind it.
enum class OnFailure {
  kEndProcess,  // The streams are held, and the process is ended.
  kHold,        // They are held until the group is aborted, shrunk or destroyed.
  kRelease,     // They go on, with undefined outputs.
};
// Follows TORCH_NCCL_ASYNC_ERROR_HANDLING, as it is when the process first uses a GPU.
OnFailure FailurePolicy();

struct LibraryStream {
  SharedStream handle;
  bool capturing;
};

// For these two, the stream's device is the current one.
bool IsCapturing(const c10::Stream& stream);
LibraryStream LibraryStreamFor(const c10::Stream& stream);

}  // namespace hccl::pytorch
