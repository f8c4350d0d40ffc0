// Decides, by measurement, from what size a link sends the user's memory without a copy.
//
// A zero-copy send completes a round trip later than a copied one. So it pays from the size that
// this core could copy in a round trip. The link times a ping now and then. The answer only ever
// chooses how bytes are moved, and the two ends need not agree.
#pragma once

#include <array>
#include <cstdint>

namespace hccl::network {

class ZeroCopyThreshold {
 public:
  // Blocks above `most_bytes` are pipelined, which hides all round trips but the last.
  ZeroCopyThreshold(double copied_bytes_per_ns, uint64_t most_bytes);

  // It is 0 until a ping has come back.
  uint64_t bytes() const { return bytes_; }

  // Counts a use of the threshold, and returns whether it is time for another ping.
  bool WantsPing();
  void OnPingSent(int64_t now_ns) { ping_sent_ns_ = now_ns; }
  void OnPong(int64_t now_ns);
  void OnPingLost() { is_pinging_ = false; }

  // How fast memcpy is within the caches. It is measured once in a process.
  static double CopiedBytesPerNs();

 private:
  const double copied_bytes_per_ns_;
  const uint64_t most_bytes_;
  uint64_t bytes_ = 0;
  // The least of these counts, since a peer that is late or a queue of frames only adds time.
  std::array<int64_t, 8> round_trips_ns_;
  uint64_t pongs_ = 0;
  uint64_t uses_since_ping_ = 0;
  bool is_pinging_ = false;
  int64_t ping_sent_ns_ = 0;
};

}  // namespace hccl::network
