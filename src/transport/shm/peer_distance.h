// Tells whether the peer of a shared-memory link runs on a core that shares no cache with this one.
//
// It is measured, because threads migrate and a virtual machine's topology is often made up. The
// peer is far if a cache line that it has written takes nearly as long to load as one from memory.
// The answer only ever chooses how bytes are moved, and never changes them.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace hccl {

// A page that both ends have mapped. It holds nothing else, so that no prefetcher fetches its
// lines.
struct alignas(4096) DistancePage {
  struct alignas(2048) Line {
    std::atomic<uint64_t> writes;  // It publishes nothing, so no access needs an ordering.
  };
  std::array<Line, 2> lines;
};

class PeerDistance {
 public:
  PeerDistance(DistancePage& page, int side)
      : own_(page.lines[side].writes), peers_(page.lines[1 - side].writes) {}

  // Each end calls this after it has read a large frame, which gives the other a line to time.
  void WriteLine() { own_.store(++writes_, std::memory_order_relaxed); }
  // Now and then it takes a sample, which costs one cache miss.
  bool IsFar() {
    if (--calls_until_sample_ < 0) Sample();
    return is_far_;
  }

  // A load that takes longer than this is from a far core. Tests may change it.
  static std::atomic<int64_t>& FarAboveNs();

 private:
  void Sample();

  std::atomic<uint64_t>& own_;
  const std::atomic<uint64_t>& peers_;
  uint64_t writes_ = 0;
  uint64_t peers_writes_ = 0;
  int calls_until_sample_ = 0;
  int dissenting_samples_ = 0;
  bool is_far_ = false;
};

}  // namespace hccl
