// Lets the two ends of a shared-memory link read each other's SharedHeap.
//
// Each end passes its heap's memfd over the link's socket (SCM_RIGHTS) before its first zero-copy
// send.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "base/fd.h"
#include "base/mapping.h"

namespace hccl {

class HeapAccess {
 public:
  // The flags are shared. An end sets its own if it cannot read the other's heap.
  HeapAccess(int socket, std::atomic<bool>& refuses, const std::atomic<bool>& peer_refuses)
      : socket_(socket), refuses_(refuses), peer_refuses_(peer_refuses) {}

  // Returns the heap offset at which the peer can read `data`, if it can.
  std::optional<uint64_t> Export(std::span<const std::byte> data);
  // Maps a range that the peer has exported. Returns null if that fails.
  const std::byte* Import(uint64_t offset, size_t bytes);

  // Works like recv on the link's socket. It keeps the peer's descriptor, and drops the bytes.
  ssize_t ReadSocket();

 private:
  const int socket_;
  std::atomic<bool>& refuses_;
  const std::atomic<bool>& peer_refuses_;
  bool sent_ = false;
  Fd peer_file_;
  // Each mapping covers a longer prefix of the peer's file. Frames may still point into the older
  // ones.
  std::vector<Mapping> views_;
};

}  // namespace hccl
