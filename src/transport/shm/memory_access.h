// Lets the two ends of a shared-memory link read each other's SharedHeap and MulticastPool.
//
// Each end passes a memfd over the link's socket (SCM_RIGHTS) before the first frame that lies in
// it.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "base/fd.h"
#include "base/mapping.h"

namespace hccl {

class MemoryAccess {
 public:
  // The flags are shared. An end sets its own if it cannot read the other's heap.
  MemoryAccess(int socket, std::atomic<bool>& refuses, const std::atomic<bool>& peer_refuses)
      : socket_(socket), refuses_(refuses), peer_refuses_(peer_refuses) {}

  // Returns the heap offset at which the peer can read `data`, if it can.
  std::optional<uint64_t> ExportHeap(std::span<const std::byte> data);
  // Maps a range that the peer has exported. Returns null if that fails.
  const std::byte* ImportHeap(uint64_t offset, size_t bytes);

  // Returns whether the peer has been sent the pool's file.
  bool ExportPool(int file) { return SendOnce(kPool, file); }
  // Returns the start of the peer's pool, or null and sets `error`.
  const std::byte* ImportPool(size_t bytes);
  // Why frames that the peer has sent cannot be read.
  const Status& error() const { return error_; }

  // Works like recv on the link's socket. It keeps the peer's descriptors, and drops the bytes.
  ssize_t ReadSocket();

 private:
  // This is the byte that a file is sent with. Wake-ups are zeros.
  enum File : char { kHeap = 1, kPool = 2 };

  bool SendOnce(File which, int file);
  StatusOr<Mapping> Map(File which, size_t bytes);

  const int socket_;
  std::atomic<bool>& refuses_;
  const std::atomic<bool>& peer_refuses_;
  std::array<bool, kPool + 1> sent_{};
  std::array<Fd, kPool + 1> peer_files_;
  // Each mapping covers a longer prefix of the peer's heap. Frames may still point into the older
  // ones.
  std::vector<Mapping> heap_views_;
  Mapping pool_;
  Status error_;
};

}  // namespace hccl
