// Which rails `hccl doctor` compares, and in what order it measures them.
#pragma once

#include <span>
#include <vector>

#include "cli/doctor/facts.h"

namespace hccl::doctor {

// Returns the index in `b` of each of `a`'s rails' counterpart, or -1. That is the rail in the same
// subnet, or else the one of the same name, or else the next that is left.
std::vector<int> Counterparts(const Facts& a, const Facts& b);

// Returns the first rank of each host, or of each set of rails if a host's ranks have several.
std::vector<int> Representatives(std::span<const Facts> ranks);

// Plans the measurements in rounds. No rank takes part twice in a round. Without
// `all_pairs`, each representative is paired with its two neighbours, which is enough to tell which
// end of a bad pair is at fault.
using Round = std::vector<Measurement>;
std::vector<Round> PlanRounds(std::span<const Facts> ranks, bool all_pairs);

}  // namespace hccl::doctor
