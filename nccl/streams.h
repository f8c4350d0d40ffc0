// hccl's streams for the application's CUDA streams. Each holds CUDA resources, so they are kept,
// and all communicators share them. A program for NCCL may never ask for errors, so they hold on
// failure.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "hccl/cuda.h"
#include "nccl/gpu.h"

namespace hccl::nccl {

class StreamCache {
 public:
  using Stream = std::shared_ptr<hcclStream>;

  // The limit is generous, because freeing a stream may synchronize the whole device.
  static constexpr size_t kCapacity = 64;

  // A default stream is that of `gpu`, whichever is current.
  StatusOr<Stream> For(const Gpu& gpu, CUstream stream);
  // A stream of `gpu` that no other thread has, for the copies that start-up tries.
  StatusOr<Stream> ForStartUp(const Gpu& gpu);
  void Clear();

 private:
  // The key includes ids, because CUDA reuses the handles of destroyed contexts and streams. Asking
  // for a stream's id would end its capture, so all captures of one handle share a key.
  struct Key {
    uint64_t context;
    CUstream stream;
    std::optional<uint64_t> id;
    // It is set for cudaStreamPerThread, which is a different stream on each thread.
    std::thread::id thread;

    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    Stream stream;
    uint64_t last_use;
  };

  Stream TakeOldest();

  std::mutex mutex_;
  // The rest is guarded by mutex_.
  std::map<Key, Entry> entries_;
  std::multimap<uint64_t, Stream> for_start_up_;  // By context.
  uint64_t uses_ = 0;
};

}  // namespace hccl::nccl
