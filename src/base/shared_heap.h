// The memory behind hcclMemAlloc: ranges of one file, which the other ranks of this host can map.
//
// Peers name bytes by their place in the file, and a range that is freed leaves the file. So a
// peer's mapping never shows an earlier allocation's bytes, and nobody has to be told of a change.
//
// The kernel allows a process about 65,000 mappings, so small blocks share one, called an arena.
//
// A forked child maps the arenas privately, so its writes stay its own. That is no snapshot: until
// it writes to a page, it sees the parent's later changes there. A block that the parent frees
// stays in the file for as long as such a child lives.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/fd.h"
#include "base/free_ranges.h"
#include "base/mapping.h"
#include "base/mutex.h"
#include "base/process.h"

namespace hccl {

class SharedHeap {
 public:
  static constexpr size_t kMostBlocks = size_t{1} << 20;

  static SharedHeap& Get() { return PerProcess<SharedHeap>(); }
  // Only the process's own heap is passed on to a forked child.
  explicit SharedHeap(size_t most_blocks = kMostBlocks);

  // Zeroed, and whole pages.
  StatusOr<std::span<std::byte>> Allocate(size_t bytes);
  // The allocation that starts here. Empty if there is none.
  std::span<std::byte> Find(const void* start);
  void Free(const void* start);
  std::vector<std::span<std::byte>> Allocations();

  bool in_use() const { return in_use_.load(std::memory_order_relaxed); }
  // Where `data` lies in the file, if it is all in one allocation.
  std::optional<uint64_t> OffsetOf(std::span<const std::byte> data);
  // Valid once OffsetOf has found anything.
  int file() const { return file_.get(); }

 private:
  struct Block {
    uint64_t offset;
    uint64_t bytes;
    uint64_t first_fork;  // The number of the first fork that passes it on.
  };
  using Forks = std::pair<uint64_t, uint64_t>;  // The first one's number, and how many.

  Status AddArena(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status GrowFile(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::map<uint64_t, Mapping>::iterator ArenaOf(uint64_t offset)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two unlock the mutex for a while.
  void Release(const Block& block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseSomeInherited() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  static void WatchForks();
  // The mutex is held from the first of these until one of the others.
  void BeforeFork() ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex_);
  void AfterForkInParent() ABSL_UNLOCK_FUNCTION(mutex_);
  void AfterForkInChild() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AnyChildLives(Forks forks) const;

  const size_t most_blocks_;
  std::atomic<bool> in_use_{false};
  Fd file_;  // It is opened before the first block is handed out, and never changes.

  SharedMutex mutex_;
  uint64_t file_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The free ranges of the file: outside the arenas, and inside them.
  FreeRanges unmapped_ ABSL_GUARDED_BY(mutex_);
  FreeRanges vacant_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Mapping> arenas_ ABSL_GUARDED_BY(mutex_);  // By offset.
  std::map<std::byte*, Block, std::less<>> blocks_ ABSL_GUARDED_BY(mutex_);

  uint64_t forks_ ABSL_GUARDED_BY(mutex_) = 0;
  int file_for_child_ ABSL_GUARDED_BY(mutex_) = -1;
  // Blocks that have been freed, but that children may still read.
  std::map<Forks, std::vector<Block>> inherited_ ABSL_GUARDED_BY(mutex_);
  Forks last_checked_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
