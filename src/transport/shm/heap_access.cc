#include "transport/shm/heap_access.h"

#include <sys/socket.h>

#include <array>
#include <bit>
#include <cstring>

#include "base/log.h"
#include "base/shared_heap.h"

namespace hccl {
namespace {

constexpr size_t kShortestView = size_t{1} << 30;

// A message with room for one descriptor.
struct FdMessage {
  std::array<char, 256> bytes{};
  iovec piece = {bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = {.msg_iov = &piece,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
};

}  // namespace

std::optional<uint64_t> HeapAccess::Export(std::span<const std::byte> data) {
  SharedHeap& heap = SharedHeap::Get();
  if (!heap.in_use() || peer_refuses_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::optional<uint64_t> offset = heap.OffsetOf(data);
  if (offset && !sent_) sent_ = SendFile(heap.file());
  return sent_ ? offset : std::nullopt;
}

bool HeapAccess::SendFile(int file) const {
  FdMessage fd_message;
  fd_message.piece.iov_len = 1;
  cmsghdr* control = CMSG_FIRSTHDR(&fd_message.message);
  control->cmsg_len = CMSG_LEN(sizeof file);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &file, sizeof file);
  return sendmsg(socket_, &fd_message.message, MSG_NOSIGNAL | MSG_DONTWAIT) == 1;
}

ssize_t HeapAccess::ReadSocket() {
  FdMessage fd_message;
  ssize_t got = 0;
  int error_number = 0;
  Fd passed = Fd::Receive([&] {
    got = recvmsg(socket_, &fd_message.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    error_number = errno;
    const cmsghdr* control = got > 0 ? CMSG_FIRSTHDR(&fd_message.message) : nullptr;
    int file = -1;
    if (control != nullptr) std::memcpy(&file, CMSG_DATA(control), sizeof file);
    return file;
  });
  if (passed.valid()) peer_file_ = std::move(passed);
  errno = error_number;
  return got;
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
