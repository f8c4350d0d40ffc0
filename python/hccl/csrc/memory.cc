#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <hccl/hccl.h>

#include <bit>
#include <map>
#include <mutex>

#include "per_process.h"

namespace hccl::pytorch {
namespace {

// Smaller buffers are copied whatever their memory.
constexpr size_t kSmallestShared = 64 << 10;
constexpr std::chrono::seconds kLongestIdle{10};

// A forked child has its own, and so never reuses a block that its parent writes to.
struct Pool {
  struct Idle {
    void* memory;
    Clock::time_point since;
  };

  std::mutex mutex;
  // The rest is guarded by mutex.
  std::multimap<size_t, Idle> idle;  // By size.
  std::map<void*, size_t> in_use;
  bool keeps = false;
};

void ReturnToPool(void* memory) {
  Pool& pool = PerProcess<Pool>();
  {
    const std::lock_guard lock(pool.mutex);
    const auto block = pool.in_use.extract(memory);
    if (block.empty()) return;  // It is the parent's.
    if (pool.keeps) return void(pool.idle.insert({block.mapped(), {memory, Clock::now()}}));
  }
  hcclMemFree(memory);
}

class LibraryAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = nullptr;
    const hcclResult_t result = hcclMemAlloc(&memory, bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, result == hcclSuccess, hcclGetLastError(nullptr));
    return {memory, memory, [](void* freed) { hcclMemFree(freed); }, at::kCPU};
  }

  void copy_data(void* into, const void* from, size_t bytes) const override {
    default_copy_data(into, from, bytes);
  }
};

class PoolAllocator final : public LibraryAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kSmallestShared) return c10::GetCPUAllocator()->allocate(bytes);
    // Pages that are never touched cost nothing, so sizes are rounded up to four to an octave.
    const size_t step = std::bit_floor(bytes) / 4;
    const size_t size = (bytes + step - 1) / step * step;
    Pool& pool = PerProcess<Pool>();
    std::unique_lock lock(pool.mutex);
    void* memory = nullptr;
    if (const auto [first, end] = pool.idle.equal_range(size); first != end) {
      // The latest is the likeliest to be in the cache, and lets the others expire.
      memory = pool.idle.extract(std::prev(end)).mapped().memory;
    } else {
      lock.unlock();
      // Nobody asked for this memory, so a limit on it must not fail the job.
      if (hcclMemAlloc(&memory, size) != hcclSuccess)
        return c10::GetCPUAllocator()->allocate(bytes);
      lock.lock();
    }
    pool.in_use.emplace(memory, size);
    return {memory, memory, ReturnToPool, at::kCPU};
  }
};

at::Tensor EmptyFrom(c10::Allocator& allocator, at::IntArrayRef shape, at::ScalarType type) {
  return at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

}  // namespace

// The allocators are never freed, because tensors may outlive static objects.
at::Tensor Empty(at::IntArrayRef shape, at::ScalarType type) {
  static auto* const allocator = new LibraryAllocator;
  return EmptyFrom(*allocator, shape, type);
}

c10::Allocator& BufferAllocator() {
  static auto* const allocator = new PoolAllocator;
  return *allocator;
}

at::Tensor Buffer(int64_t elements, at::ScalarType type) {
  return EmptyFrom(BufferAllocator(), {elements}, type);
}

void TrimBuffers(bool keep) {
  Pool& pool = PerProcess<Pool>();
  std::vector<void*> expired;
  {
    const std::lock_guard lock(pool.mutex);
    pool.keeps = keep;
    std::erase_if(pool.idle, [&](const auto& each) {
      if (keep && Clock::now() - each.second.since < kLongestIdle) return false;
      expired.push_back(each.second.memory);
      return true;
    });
  }
  for (void* memory : expired) hcclMemFree(memory);
}

}  // namespace hccl::pytorch
