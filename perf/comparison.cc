#include "comparison.h"

#include <vector>

#include "timing.h"

namespace hccl::perf {
namespace {

double MedianOver(std::span<const BatchPair> pairs, double (*figure)(const BatchPair&)) {
  std::vector<double> values;
  values.reserve(pairs.size());
  for (const BatchPair& pair : pairs) values.push_back(figure(pair));
  return Median(values);
}

PairMedians MediansOf(std::span<const BatchPair> pairs) {
  using P = const BatchPair&;
  return {pairs.size(), MedianOver(pairs, [](P p) { return p.ours.call_us; }),
          MedianOver(pairs, [](P p) { return p.theirs.call_us; }),
          MedianOver(pairs, [](P p) { return p.theirs.call_us / p.ours.call_us; }),
          MedianOver(pairs, [](P p) { return p.theirs.step_us / p.ours.step_us; })};
}

}  // namespace

Comparison SumUpPairs(std::span<const BatchPair> pairs, double memory_load_ns) {
  Comparison comparison = {MediansOf(pairs)};
  for (const bool far : {false, true}) {
    const auto is_at_distance = [&](std::optional<double> ns) {
      return ns && (*ns > kMostLoadsInNearRoundTrip * memory_load_ns) == far;
    };
    std::vector<BatchPair> steady;
    for (const BatchPair& pair : pairs) {
      if (is_at_distance(pair.before_ns) && is_at_distance(pair.after_ns)) steady.push_back(pair);
    }
    if (steady.empty()) continue;
    comparison.by_distance[far].emplace(MediansOf(steady)).round_trip_ns =
        MedianOver(steady, [](const BatchPair& p) { return (*p.before_ns + *p.after_ns) / 2; });
  }
  return comparison;
}

}  // namespace hccl::perf
