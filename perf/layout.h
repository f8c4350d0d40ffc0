// Chooses the sizes of alltoallv's blocks.
#pragma once

#include "call.h"

namespace hccl::perf {

// Describes the blocks of all ranks in one call.
class UnevenBlocks {
 public:
  UnevenBlocks(const Case& c, bool in_place, int ranks);

  Layout SentBy(int rank) const;
  Layout ReceivedBy(int rank) const;

 private:
  size_t Count(int from, int to) const;
  Layout LayoutOf(int rank, bool sending) const;

  size_t count_;
  bool in_place_;
  int ranks_;
  std::vector<size_t> skewed_;  // With a skew, it holds the count for each receiver.
};

// Returns the most bytes that a rank sends or receives. Only a skew makes it more than Bytes.
size_t BusiestBytes(const Case& c, int ranks);

}  // namespace hccl::perf
