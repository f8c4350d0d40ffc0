#include "library_streams.h"

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "driver.h"
#include "error.h"

namespace hccl::pytorch {
namespace {

// It is never freed, because CUDA may have ended before static objects do.
StreamCache& stream_cache = *new StreamCache;

}  // namespace

OnFailure FailurePolicy() {
  static const OnFailure policy = [] {
    switch (c10d::getCvarInt({"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"}, 3)) {
      case 0:
        return OnFailure::kHold;
      case 2:
        return OnFailure::kRelease;
      default:
        return OnFailure::kEndProcess;
    }
  }();
  return policy;
}

bool IsCapturing(const c10::Stream& stream) {
  auto* const native = static_cast<CUstream_st*>(stream.native_handle());
  // CUDA's runtime gives a new thread its context only with the first call that needs one.
  if (native == nullptr) c10::Event(stream.device_type()).record(stream);
  return IsCapturing(native);
}

LibraryStream LibraryStreamFor(const c10::Stream& stream) {
  auto* const native = static_cast<CUstream_st*>(stream.native_handle());
  LibraryStream found = {.capturing = IsCapturing(stream)};
  StreamCache::Key key = {static_cast<uint64_t>(stream.device_index()), native};
  if (!found.capturing) key.id = StreamId(native);
  const unsigned flags = FailurePolicy() == OnFailure::kRelease ? 0 : HCCL_STREAM_HOLD_ON_FAILURE;
  if (stream_cache.Find(key, flags, found.handle) != hcclSuccess) {
    HCCL_FAIL(hcclGetLastError(nullptr));
  }
  return found;
}

}  // namespace hccl::pytorch
