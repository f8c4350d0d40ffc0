#include "transport/shm/memory_access.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "base/shared_heap.h"

namespace hccl {
namespace {

constexpr size_t kShortestView = size_t{1} << 30;

}  // namespace

bool MemoryAccess::SendOnce(File which, int file) {
  const char byte = which;
  if (!sent_[which]) sent_[which] = SendWithFd(socket_, {&byte, 1}, file) == 1;
  return sent_[which];
}

// One read never returns two files, because it ends with the byte that has one.
ssize_t MemoryAccess::ReadSocket() {
  std::array<char, 256> bytes{};
  Fd file;
  const ssize_t got = ReceiveWithFd(socket_, bytes, file);
  for (const File which : {kHeap, kPool}) {
    if (std::ranges::count(bytes, which) > 0) peer_files_[which] = std::exchange(file, {});
  }
  return got;
}

StatusOr<Mapping> MemoryAccess::Map(File which, size_t bytes) {
  while (!peer_files_[which].valid() && ReadSocket() > 0) {
  }
  if (peer_files_[which].valid()) return Mapping::ReadOnly(peer_files_[which].get(), bytes);
  return Error(hcclSystemError, "its file did not arrive (is `ulimit -n` too low?)");
}

std::optional<uint64_t> MemoryAccess::ExportHeap(std::span<const std::byte> data) {
  SharedHeap& heap = SharedHeap::Get();
  if (!heap.in_use() || peer_refuses_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::optional<uint64_t> offset = heap.OffsetOf(data);
  return offset && SendOnce(kHeap, heap.file()) ? offset : std::nullopt;
}

const std::byte* MemoryAccess::ImportHeap(uint64_t offset, size_t bytes) {
  if (!heap_views_.empty() && offset + bytes <= heap_views_.back().size()) [[likely]] {
    return heap_views_.back().data() + offset;
  }
  if (refuses_.load(std::memory_order_relaxed)) return nullptr;
  StatusOr<Mapping> view = Map(kHeap, std::bit_ceil(std::max(offset + bytes, kShortestView)));
  if (!view.ok()) {
    Log(LogLevel::kWarn, "a peer's hcclMemAlloc memory will be copied, not read in place: %s",
        view.status().message());
    refuses_.store(true, std::memory_order_relaxed);
    return nullptr;
  }
  return heap_views_.emplace_back(*std::move(view)).data() + offset;
}

const std::byte* MemoryAccess::ImportPool(size_t bytes) {
  if (pool_.data() != nullptr || !error_.ok()) return pool_.data();
  StatusOr<Mapping> pool = Map(kPool, bytes);
  if (pool.ok()) {
    pool_ = *std::move(pool);
    peer_files_[kPool].Close();
  } else {
    error_ = WithContext(pool.status(), "cannot map the peer's shared memory");
  }
  return pool_.data();
}

}  // namespace hccl
