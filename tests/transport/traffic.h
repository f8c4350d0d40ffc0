// Checked traffic in both directions of a link, for tests that break its paths meanwhile.
#pragma once

#include <random>
#include <vector>

#include "transport/link_pair.h"

namespace hccl {

// Frames are small and large, copied and zero-copy, with and without a posted receive. A send's
// buffer is overwritten as soon as the send completes.
class CheckedTraffic {
 public:
  CheckedTraffic(const LinkPair& pair, const LinkShape& shape, uint32_t seed);

  // Sends this many more frames each way on every lane, and calls `meanwhile` after each pass.
  testing::AssertionResult Run(
      int frames, absl::FunctionRef<void()> meanwhile = [] {});

 private:
  struct Flow {
    Lane* lane;
    std::span<std::byte> sources;  // A slot for each of twice the lane's.
    std::span<std::byte> destination;
    uint64_t sent = 0;
    uint64_t received = 0;
    std::vector<uint64_t> marks;  // By source.
  };

  size_t SizeOf(uint64_t number) const;
  bool Send(Flow& flow);

  const LinkPair& pair_;
  const LinkShape shape_;
  std::mt19937 random_;
  std::vector<std::byte> memory_;
  std::vector<Flow> flows_;
  uint64_t goal_ = 0;
};

}  // namespace hccl
