// Puts the clocks of all hosts on one axis, by the collectives that they took part in together.
#pragma once

#include <vector>

#include "cli/trace_set.h"

namespace hccl {

class AlignedClock {
 public:
  enum class Source : uint8_t { kNone, kReference, kCollectives, kWallClock };

  // Converts to nanoseconds on the common axis, on which the first communicator starts at 0.
  int64_t operator()(int64_t time) const;

  Source source = Source::kNone;
  const RankTrace* sample = nullptr;  // One of the traces that use this clock.
  // Each pair is a time on this clock and its offset. Offsets between them are interpolated.
  std::vector<std::pair<int64_t, int64_t>> offsets;
};

// Returns an entry for each of the set's clocks.
std::vector<AlignedClock> AlignClocks(const TraceSet& set);

}  // namespace hccl
