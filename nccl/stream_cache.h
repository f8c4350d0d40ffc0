// Keeps the hcclStream_t that wraps each of an application's CUDA streams, because a wrapper pins
// memory, and freeing one may synchronize the whole device. It is thread-safe.
//
// The PyTorch package carries a copy of this header, so it includes only public headers.
#pragma once

#include <hccl/cuda.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace hccl {

using SharedStream = std::shared_ptr<hcclStream>;

class StreamCache {
 public:
  // PyTorch's pool has 32 streams for each priority.
  static constexpr size_t kCapacity = 64;

  // CUDA reuses the handles of destroyed streams, so a handle alone does not identify one.
  struct Key {
    uint64_t context;  // It tells the default streams of different devices apart.
    CUstream_st* stream;
    // It is empty during a capture, which asking for the id would end.
    std::optional<uint64_t> id;
    // It is set for cudaStreamPerThread, which is a different stream on each thread.
    std::thread::id thread = {};

    auto operator<=>(const Key&) const = default;
  };

  // Gives the wrapper of `key.stream`, which is made with `flags` if there is none yet. That evicts
  // the least recently used, except during a capture, in which nothing may be freed.
  hcclResult_t Find(const Key& key, unsigned flags, SharedStream& wrapper) {
    // These outlive the lock, because freeing one may wait for another thread's call.
    std::vector<SharedStream> evicted;
    const std::lock_guard lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      hcclStream_t made = nullptr;
      const hcclResult_t result = hcclStreamFromCudaWithFlags(&made, key.stream, flags);
      if (result != hcclSuccess) return result;
      const SharedStream owned(made, hcclStreamDestroy);
      while (key.id && entries_.size() >= kCapacity) evicted.push_back(TakeOldest());
      found = entries_.emplace(key, Entry{owned}).first;
    }
    found->second.last_use = ++uses_;
    wrapper = found->second.wrapper;
    return hcclSuccess;
  }

  void Clear() {
    std::map<Key, Entry> evicted;
    const std::lock_guard lock(mutex_);
    evicted.swap(entries_);
  }

 private:
  struct Entry {
    SharedStream wrapper;
    uint64_t last_use = 0;
  };

  SharedStream TakeOldest() {
    const auto oldest = std::ranges::min_element(
        entries_, {}, [](const auto& each) { return each.second.last_use; });
    return std::move(entries_.extract(oldest).mapped().wrapper);
  }

  std::mutex mutex_;
  // The rest is guarded by mutex_.
  std::map<Key, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace hccl
