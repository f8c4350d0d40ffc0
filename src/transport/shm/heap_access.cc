#include "transport/shm/heap_access.h"

#include <array>
#include <bit>

#include "base/log.h"
#include "base/shared_heap.h"

namespace hccl {
namespace {

constexpr size_t kShortestView = size_t{1} << 30;

}  // namespace

std::optional<uint64_t> HeapAccess::Export(std::span<const std::byte> data) {
  SharedHeap& heap = SharedHeap::Get();
  if (!heap.in_use() || peer_refuses_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::optional<uint64_t> offset = heap.OffsetOf(data);
  if (offset && !sent_) sent_ = SendWithFd(socket_, {"", 1}, heap.file()) == 1;
  return sent_ ? offset : std::nullopt;
}

ssize_t HeapAccess::ReadSocket() {
  std::array<char, 256> dropped;
  return ReceiveWithFd(socket_, dropped, peer_file_);
}

const std::byte* HeapAccess::Import(uint64_t offset, size_t bytes) {
  if (!views_.empty() && offset + bytes <= views_.back().size()) [[likely]] {
    return views_.back().data() + offset;
  }
  if (refuses_.load(std::memory_order_relaxed)) return nullptr;
  while (!peer_file_.valid() && ReadSocket() > 0) {
  }
  StatusOr<Mapping> view =
      peer_file_.valid()
          ? Mapping::ReadOnly(peer_file_.get(),
                              std::bit_ceil(std::max(offset + bytes, kShortestView)))
          : Error(hcclSystemError, "its file did not arrive (is `ulimit -n` too low?)");
  if (!view.ok()) {
    Log(LogLevel::kWarn, "a peer's hcclMemAlloc memory will be copied, not read in place: %s",
        view.status().message());
    refuses_.store(true, std::memory_order_relaxed);
    return nullptr;
  }
  return views_.emplace_back(*std::move(view)).data() + offset;
}

}  // namespace hccl
