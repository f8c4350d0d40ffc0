#include "base/shared_heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <array>

#include "base/parse.h"

namespace hccl {
namespace {

constexpr size_t kArenaBytes = 64 << 20;

size_t PageBytes() { return static_cast<size_t>(getpagesize()); }

// The kernel does not check a file's size against its memory, and would kill the process later.
Status CheckAgainstMemory(size_t bytes) {
  struct sysinfo machine {};
  sysinfo(&machine);
  const uint64_t most = (uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
  if (bytes <= most) return OkStatus();
  return Error(hcclSystemError, "cannot map %s of memory on a machine with %s", FormatBytes(bytes),
               FormatBytes(most));
}

}  // namespace

SharedHeap::SharedHeap(size_t most_blocks) : most_blocks_(most_blocks) {
  unmapped_.Give(0, uint64_t{1} << 62);
}

StatusOr<std::span<std::byte>> SharedHeap::Allocate(size_t bytes) {
  HCCL_RETURN_IF_ERROR(CheckAgainstMemory(bytes));
  bytes = (bytes + PageBytes() - 1) / PageBytes() * PageBytes();

  const WriterLock lock(mutex_);
  ReleaseSomeInherited();
  if (blocks_.size() >= most_blocks_) {
    return Error(hcclSystemError,
                 "this process has %d blocks from hcclMemAlloc, which is the limit; free some, or "
                 "put several buffers in one block",
                 most_blocks_);
  }
  std::optional<uint64_t> offset = vacant_.Take(bytes);
  if (!offset) {
    // Under `ulimit -v` or `ulimit -f` there may be room for the block alone.
    if (bytes >= kArenaBytes || !AddArena(kArenaBytes).ok()) HCCL_RETURN_IF_ERROR(AddArena(bytes));
    offset = vacant_.Take(bytes);
  }
  HCCL_CHECK(offset.has_value());
  const auto& [start, arena] = *ArenaOf(*offset);
  const std::span memory(arena.data() + (*offset - start), bytes);
  blocks_.emplace(memory.data(), Block{*offset, bytes, forks_});
  in_use_.store(true);
  return memory;
}

// A spare page follows each arena in the file, so that no vacant range spans two.
Status SharedHeap::AddArena(size_t bytes) {
  const std::optional<uint64_t> offset = unmapped_.Take(bytes + PageBytes());
  if (!offset) return Error(hcclSystemError, "the file of shared memory is full");
  const Status grown = GrowFile(*offset + bytes);
  StatusOr<Mapping> arena = grown.ok() ? Mapping::Inherited(file_.get(), bytes, *offset) : grown;
  if (!arena.ok()) {
    unmapped_.Give(*offset, bytes + PageBytes());
    return arena.status();
  }
  arenas_.emplace(*offset, *std::move(arena));
  vacant_.Give(*offset, bytes);
  return OkStatus();
}

Status SharedHeap::GrowFile(uint64_t bytes) {
  if (!file_.valid()) {
    HCCL_ASSIGN_OR_RETURN(file_, Fd::Open("cannot create shared memory",
                                          [] { return memfd_create("hccl-heap", MFD_CLOEXEC); }));
    WatchForks();
  }
  if (bytes <= file_bytes_) return OkStatus();
  // Past this limit, ftruncate raises a signal that ends the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    return Error(hcclSystemError, "%s of shared memory exceeds `ulimit -f`", FormatBytes(bytes));
  }
  if (ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0) {
    return SystemError("cannot size shared memory");
  }
  file_bytes_ = bytes;
  return OkStatus();
}

std::map<uint64_t, Mapping>::iterator SharedHeap::ArenaOf(uint64_t offset) {
  return std::prev(arenas_.upper_bound(offset));
}

std::span<std::byte> SharedHeap::Find(const void* start) {
  const ReaderLock lock(mutex_);
  const auto found = blocks_.find(start);
  if (found == blocks_.end()) return {};
  return {found->first, found->second.bytes};
}

void SharedHeap::Free(const void* start) {
  const WriterLock lock(mutex_);
  const auto found = blocks_.find(start);
  if (found == blocks_.end()) return;
  const Block block = blocks_.extract(found).mapped();
  in_use_.store(!blocks_.empty());
  if (const Forks forks = {block.first_fork, forks_ - block.first_fork}; AnyChildLives(forks)) {
    inherited_[forks].push_back(block);
  } else {
    Release(block);
  }
  ReleaseSomeInherited();
}

void SharedHeap::Release(const Block& block) {
  // Giving pages back is slow, and transfers look other allocations up meanwhile.
  mutex_.Unlock();
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(block.offset), static_cast<off_t>(block.bytes));
  mutex_.Lock();
  vacant_.Give(block.offset, block.bytes);
  const auto arena = ArenaOf(block.offset);
  if (!vacant_.TakeExactly(arena->first, arena->second.size())) return;
  unmapped_.Give(arena->first, arena->second.size() + PageBytes());
  arenas_.erase(arena);
}

// Each call checks only the next two sets of blocks, so that its cost does not grow with their
// number.
void SharedHeap::ReleaseSomeInherited() {
  for (int turn = 0; turn < 2 && !inherited_.empty(); ++turn) {
    auto next = inherited_.upper_bound(last_checked_);
    if (next == inherited_.end()) next = inherited_.begin();
    last_checked_ = next->first;
    if (AnyChildLives(next->first)) continue;
    const auto unread = inherited_.extract(next);
    for (const Block& block : unread.mapped()) Release(block);
  }
}

std::vector<std::span<std::byte>> SharedHeap::Allocations() {
  const ReaderLock lock(mutex_);
  std::vector<std::span<std::byte>> all;
  all.reserve(blocks_.size());
  for (const auto& [start, block] : blocks_) all.emplace_back(start, block.bytes);
  return all;
}

std::optional<uint64_t> SharedHeap::OffsetOf(std::span<const std::byte> data) {
  const ReaderLock lock(mutex_);
  const auto after = blocks_.upper_bound(data.data());
  if (after == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  const uintptr_t inside =
      reinterpret_cast<uintptr_t>(data.data()) - reinterpret_cast<uintptr_t>(start);
  if (inside + data.size() > block.bytes) return std::nullopt;
  return block.offset + inside;
}

// This comes after the first descriptor is opened. Handlers that prepare for a fork run last to
// first, so the heap's mutex is taken before that of the descriptors, as everywhere else.
void SharedHeap::WatchForks() {
  // In the child, Get would give a new heap.
  static thread_local SharedHeap* forking = nullptr;
  [[maybe_unused]] static const int registered =
      pthread_atfork([]() ABSL_NO_THREAD_SAFETY_ANALYSIS { (forking = &Get())->BeforeFork(); },
                     []() ABSL_NO_THREAD_SAFETY_ANALYSIS { forking->AfterForkInParent(); },
                     []() ABSL_NO_THREAD_SAFETY_ANALYSIS { forking->AfterForkInChild(); });
}

// The file is opened anew for each child, with a lock on the byte of that fork's number. The
// child's mappings keep it open, so the lock lasts until it and its own children have ended or
// called exec.
void SharedHeap::BeforeFork() {
  mutex_.Lock();
  if (blocks_.empty()) return;
  std::array<char, 32> path{};
  absl::SNPrintF(path.data(), path.size(), "/proc/self/fd/%d", file_.get());
  file_for_child_ = open(path.data(), O_RDONLY | O_CLOEXEC);
  struct flock mark = {.l_type = F_RDLCK, .l_start = static_cast<off_t>(forks_++), .l_len = 1};
  if (file_for_child_ >= 0) {
    fcntl(file_for_child_, F_OFD_SETLK, &mark);
  } else {
    file_for_child_ = fcntl(file_.get(), F_DUPFD_CLOEXEC, 0);
  }
}

void SharedHeap::AfterForkInParent() {
  if (file_for_child_ >= 0) close(std::exchange(file_for_child_, -1));
  mutex_.Unlock();
}

void SharedHeap::AfterForkInChild() {
  for (const auto& [offset, arena] : arenas_) {
    if (mmap(arena.data(), arena.size(), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_for_child_,
             static_cast<off_t>(offset)) == MAP_FAILED) {
      // The mapping is still the parent's own, which must not change.
      mprotect(arena.data(), arena.size(), PROT_READ);
    }
  }
  if (file_for_child_ >= 0) close(file_for_child_);
}

bool SharedHeap::AnyChildLives(Forks forks) const {
  struct flock mark = {.l_type = F_WRLCK,
                       .l_start = static_cast<off_t>(forks.first),
                       .l_len = static_cast<off_t>(forks.second)};
  return forks.second > 0 && fcntl(file_.get(), F_OFD_GETLK, &mark) == 0 && mark.l_type != F_UNLCK;
}

}  // namespace hccl
