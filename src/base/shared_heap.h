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
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <vector>

#include "base/fd.h"
#include "base/free_ranges.h"
#include "base/mapping.h"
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

  Status AddArena(size_t bytes);
  Status GrowFile(uint64_t bytes);
  std::map<uint64_t, Mapping>::iterator ArenaOf(uint64_t offset);
  // These two unlock the mutex for a while.
  void Release(const Block& block, std::unique_lock<std::shared_mutex>& lock);
  void ReleaseSomeInherited(std::unique_lock<std::shared_mutex>& lock);

  static void WatchForks();
  void BeforeFork();
  void AfterForkInChild();
  bool AnyChildLives(Forks forks) const;

  const size_t most_blocks_;
  std::atomic<bool> in_use_{false};
  std::shared_mutex mutex_;  // It is held across fork().
  // The rest is guarded by mutex_.
  Fd file_;
  uint64_t file_bytes_ = 0;
  FreeRanges unmapped_;                 // Of the file, outside the arenas.
  FreeRanges vacant_;                   // Of the file, inside them.
  std::map<uint64_t, Mapping> arenas_;  // By offset.
  std::map<std::byte*, Block, std::less<>> blocks_;

  uint64_t forks_ = 0;
  int file_for_child_ = -1;
  std::map<Forks, std::vector<Block>> inherited_;  // Freed, but children may still read them.
  Forks last_checked_;
};

}  // namespace hccl
