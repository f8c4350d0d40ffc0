// Sums up the pairs of batches of a comparison, overall and by the distance of the cores.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace hccl::perf {

// The figures for each distance are indexed by whether it is far.
inline constexpr std::array kDistanceNames = {"near", "far"};

// A line's round trip through a shared cache takes about as long as one load from memory. Without
// one it takes three or four.
inline constexpr double kMostLoadsInNearRoundTrip = 2;

// The times of one call on the slowest rank. A step is a call with its rewriting and reading.
struct BatchTimes {
  double call_us;
  double step_us;
};

struct BatchPair {
  BatchTimes ours;
  BatchTimes theirs;
  // A cache line's round trips before and after the pair. They are empty if they are not known.
  std::optional<double> before_ns;
  std::optional<double> after_ns;
};

// Ratios are the other side's time over hccl's, so above 1 hccl is faster.
struct PairMedians {
  size_t pairs;
  double our_us;
  double their_us;
  double ratio;
  // This ratio also counts rewriting the input and reading the result, to show costs left to those.
  double step_ratio;
  double round_trip_ns;  // It is 0 for the medians of all pairs.
};

struct Comparison {
  PairMedians all;
  std::array<std::optional<PairMedians>, 2> by_distance;
  uint64_t their_wrong = 0;
};

// `pairs` must not be empty. A pair counts for a distance only if it began and ended at it.
Comparison SumUpPairs(std::span<const BatchPair> pairs, double memory_load_ns);

}  // namespace hccl::perf
