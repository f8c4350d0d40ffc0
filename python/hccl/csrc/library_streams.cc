#include "library_streams.h"

#include <c10/core/Event.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <vector>

#include "driver.h"
#include "error.h"

namespace hccl::pytorch {
namespace {

// To free one may wait for the whole device. PyTorch's pool has 32 streams of each priority.
constexpr size_t kMostKeptStreams = 64;

struct KeptStreams {
  // A stream in a capture has no id to ask for.
  using Key = std::tuple<c10::DeviceIndex, CUstream_st*, std::optional<uint64_t>>;
  struct Entry {
    std::shared_ptr<hcclStream> handle;
    uint64_t last_use;
  };

  std::shared_ptr<hcclStream> TakeOldest() {
    const auto oldest = std::min_element(entries.begin(), entries.end(), [](auto& a, auto& b) {
      return a.second.last_use < b.second.last_use;
    });
    return std::move(entries.extract(oldest).mapped().handle);
  }

  std::mutex mutex;
  // The rest is guarded by mutex.
  std::map<Key, Entry> entries;
  uint64_t uses = 0;
};

// Never freed: CUDA may have ended before static objects do.
KeptStreams& kept_streams = *new KeptStreams;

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
  const bool capturing = IsCapturing(stream);
  const KeptStreams::Key key(stream.device_index(), native,
                             capturing ? std::nullopt : std::optional(StreamId(native)));
  // Freed after the lock is gone, since that may wait for another thread's call.
  std::vector<std::shared_ptr<hcclStream>> evicted;
  const std::lock_guard lock(kept_streams.mutex);
  auto& entries = kept_streams.entries;
  auto found = entries.find(key);
  if (found == entries.end()) {
    while (entries.size() >= kMostKeptStreams && !capturing) {
      evicted.push_back(kept_streams.TakeOldest());
    }
    hcclStream_t made = nullptr;
    const unsigned flags = FailurePolicy() == OnFailure::kRelease ? 0 : HCCL_STREAM_HOLD_ON_FAILURE;
    if (hcclStreamFromCudaWithFlags(&made, native, flags) != hcclSuccess) {
      HCCL_FAIL(hcclGetLastError(nullptr));
    }
    found = entries.emplace(key, KeptStreams::Entry{{made, hcclStreamDestroy}}).first;
  }
  found->second.last_use = ++kept_streams.uses;
  return {found->second.handle, capturing};
}

}  // namespace hccl::pytorch
