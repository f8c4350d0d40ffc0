#include "cuda/staging_pool.h"

#include <vector>

#include "base/mutex.h"
#include "base/process.h"

namespace hccl::cuda {
namespace {

struct StagingBlock {
  Pinned memory;
  ProgressWord user;
  uint64_t group;  // The last group of `user` that needs the block.
  bool reserved = false;

  // A stream's own groups run one after another, so it need not wait for them.
  bool IsFreeFor(ProgressWord stream) const {
    return user == stream || (!reserved && __atomic_load_n(user, __ATOMIC_ACQUIRE) >= group);
  }
};

struct StagingPool {
  Mutex mutex;
  std::vector<StagingBlock> blocks ABSL_GUARDED_BY(mutex);
};

}  // namespace

StatusOr<std::byte*> AcquireStaging(ProgressWord stream, uint64_t group, size_t bytes,
                                    HostHeap heap) {
  HCCL_ASSIGN_OR_RETURN(const ContextRef owner, ContextRef::Current());
  StagingPool& pool = PerProcess<StagingPool>();
  MutexLock lock(pool.mutex);
  const auto cost = [&](const StagingBlock& block) {
    return std::pair(block.user != stream, block.memory->bytes.size());
  };
  StagingBlock* best = nullptr;
  for (StagingBlock& block : pool.blocks) {
    if (block.memory->owner != owner || block.memory->bytes.size() < bytes) continue;
    if (block.IsFreeFor(stream) && (best == nullptr || cost(block) < cost(*best))) best = &block;
  }
  if (best == nullptr) {
    lock.Unlock();
    HCCL_ASSIGN_OR_RETURN(Pinned added, Pin(bytes, heap));
    lock.Lock();
    best = &pool.blocks.emplace_back(StagingBlock{std::move(added), stream, group});
  }
  best->user = stream;
  best->group = group;
  return best->memory->bytes.data();
}

void ReserveStaging(ProgressWord stream) {
  StagingPool& pool = PerProcess<StagingPool>();
  const MutexLock lock(pool.mutex);
  for (StagingBlock& block : pool.blocks) block.reserved |= block.user == stream;
}

void ReleaseStaging(ProgressWord stream) {
  StagingPool& pool = PerProcess<StagingPool>();
  const MutexLock lock(pool.mutex);
  std::erase_if(pool.blocks, [&](const StagingBlock& block) { return block.user == stream; });
}

}  // namespace hccl::cuda
