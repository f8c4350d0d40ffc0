// What an algorithm asks of a network, in a form that does not depend on the size of the call. The
// cost model turns it into a time. It is all integers, so that every rank gets the same.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/schedule.h"
#include "topology/routes.h"

namespace hccl {

using Wide = __int128;

// A cost is the picoseconds that something takes if each chunk has this many bytes.
inline constexpr int64_t kCostBytes = 1 << 20;

// In what proportions the messages of a reduction hold inputs, partial results and final ones.
struct Contents {
  int64_t inputs = 1;
  int64_t partials = 0;
  int64_t results = 0;

  int64_t total() const { return inputs + partials + results; }
  // For `total()` elements.
  Wide Bytes(const Collective& call) const;
};
inline constexpr Contents kAllPartials = {0, 1, 0};
inline constexpr Contents kAllResults = {0, 0, 1};

// Steps that follow one another, and that are all alike. Figures are for one iteration.
struct Phase {
  // One message's way, or several in a row.
  struct Hop {
    Wide latency_ps = 0;
    Wide cost = 0;
    Wide message_ps = 0;

    Hop& operator+=(const Hop& other);
    Hop operator*(int64_t times) const;
  };

  int64_t steps = 1;
  int64_t fan = 1;          // The most messages that a rank sends, or receives, in a step.
  int64_t lane_frames = 1;  // The most on one lane, in all steps.
  bool unfused = false;     // No iteration of a batch goes on before all have arrived.
  bool ends_era = false;    // Strands align after it, as in Schedule::Align.
  Contents contents;

  // For one step, on the path that takes longest.
  Wide latency_ps = 0;
  Wide step_cost = 0;
  Wide step_message_ps = 0;

  // For all steps.
  int64_t longest_ps = 0;  // The latency of the longest route.
  Wide busy_ps = 0;        // What the busiest rank spends on messages.
  // By class of link: the cost on the busiest one, which that is, and the chunks on all.
  std::array<Wide, kMaxTiers> busiest{};
  std::array<int, kMaxTiers> busiest_link{};
  std::array<Wide, kMaxTiers> chunks{};

  // One step, taken many times.
  Phase Repeated(int64_t times) const;
  // With messages that are wider by a fraction.
  Phase Widened(int64_t numerator, int64_t denominator = 1) const;
  // With messages of these contents.
  Phase Of(const Contents& other) const;
  // The same load, where a chunk meets no others on its `path` of `hops` messages.
  Phase AlongPath(int64_t hops, const Hop& path) const;
};

// The phases that bring an allreduce's results back, the way that its sums have come.
std::vector<Phase> ResultsBack(std::span<const Phase> phases);

enum class Flow : uint8_t {
  kInStep,           // A batch starts when the one before has been through all phases.
  kFirstPhaseAhead,  // The same, except for the first phase.
  kForward,          // Each phase goes on to the next slice as soon as its lanes have room.
};

struct Traffic {
  Division division;
  // Strands run side by side, and the phases of each in turn.
  std::vector<std::vector<Phase>> strands;
  Flow flow = Flow::kInStep;
  // For kForward: a phase starts on an iteration once the one before has done one of these pieces.
  int pieces = 1;
  // If not 0, one in so many of a later phase's messages need nothing from the first phase.
  int one_local_in = 0;
};

// Adds up messages on the links that they cross.
class Meter {
 public:
  using Hop = Phase::Hop;

  explicit Meter(const Routes& routes);

  const Fabric& fabric() const { return routes_.fabric(); }
  int ranks() const { return fabric().ranks(); }
  std::span<const int> order() const { return fabric().order(); }

  // `chunks` in all, in so many `messages`.
  Hop Add(int from, int to, int64_t chunks = 1, int64_t messages = 1);
  // The same for messages that leave `from` as one to `to` does, but go to many ranks. Only their
  // way out counts, since the way in is loaded alike.
  void AddAlike(int from, int to, int64_t chunks, int64_t messages);

  // What has been added, as one step.
  Phase Read() const;
  Hop MeanHop() const;
  // Read, and start again.
  Phase Take();
  // A step in which every rank sends a chunk to every other. It takes linear time.
  Phase AllPairs();
  // For a step in which the first rank, or every rank, sends to all the others, the farthest tier
  // first. The messages that leave while those are under way then cost nothing.
  Phase FarthestFirst(Phase phase, bool all_send) const;

 private:
  struct Work {
    int64_t messages = 0;
    Wide ps = 0;
  };

  Hop Count(const Path& route, int64_t chunks, int64_t messages, bool both_ends);
  Phase AllPairsInGrid() const;

  const Routes& routes_;
  std::vector<int64_t> load_;  // By link.
  std::vector<Work> sent_;     // By rank.
  std::vector<Work> received_;
  Hop total_;
  int64_t routes_added_ = 0;
  int64_t longest_ps_ = 0;
};

// Of an algorithm that is one such step.
Traffic AllPairsTraffic(Meter& meter);

}  // namespace hccl
